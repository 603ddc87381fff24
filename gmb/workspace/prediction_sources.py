"""Find a scene's stored maps after its files have been moved, renamed, copied or reinstalled.

A map directory is named after the files' names and modification times. Its `source.json` identifies the pixels.
"""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gmb.config import DeviceConfig, ReaderConfig
from gmb.errors import GmbError, SceneError
from gmb.geo.grid import PixelBounds
from gmb.geo.raster_io import DatasetPool, get_sample_bounds, read_bands
from gmb.geo.scene import Scene
from gmb.inference.prediction_raster import PredictionRaster
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.storage.cache import memoize
from gmb.storage.hashing import compute_short_digest
from gmb.storage.records import CorruptRecordError, VersionedRecord
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.integrity import is_intact

_RECORD_NAME = "source.json"
_MAX_HASHED_PIXELS = 2**24
_VERIFIED_SIZE = 256
_MIN_AGREEMENT = 0.99
"""Below 1, because 16-bit arithmetic differs between machines."""


class PredictionSource(VersionedRecord):
    pixel_digest: str
    fingerprint: str | None
    """Set where `pixel_digest` covers only a sample of a large scene, and so cannot show that it is unedited."""
    model_digest: str
    settings: dict[str, Any]
    is_verified: bool = True
    """False where the maps were made before any record of their scene's pixels."""


def open_prediction_directory(entry: CatalogEntry, predictor: SlidingWindowPredictor) -> Path:
    """Return the directory for the maps of `predictor`, which is created if no stored maps show the same pixels."""
    settings = entry.manifest.settings.get_overrides()
    directory = (
        entry.directory
        / "maps"
        / compute_short_digest(predictor.scene.fingerprint, predictor.backend.model_digest, settings)
    )
    with suppress(SceneError):  # the readable parts of a corrupt scene can still be predicted
        if _load_source(directory) is None:
            source = _create_source(predictor.scene, predictor.backend.model_digest, settings)
            if not directory.exists():
                directory = _find_equivalent_directory(entry, predictor, source) or directory
            directory.mkdir(parents=True, exist_ok=True)
            if _load_source(directory) != source:
                with suppress(OSError):  # a read-only workspace
                    source.save_with_backup(directory / _RECORD_NAME)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def transfer_predictions(entry: CatalogEntry, paths: list[Path]) -> int:
    """Attach the entry's maps to the files at `paths`. Return the number of maps whose pixels differ."""
    detached_count = 0
    for directory, raster in list_prediction_directories(entry):
        recorded = _load_source(directory)
        settings = recorded.settings if recorded else _infer_settings(entry, raster)
        source = None
        with suppress(GmbError), Scene(paths, ReaderConfig.from_matching_fields(settings)) as scene:
            if _has_same_grid(raster, scene):
                source = _create_source(scene, raster.metadata.model_digest or "", settings)
        if source is None or (recorded and recorded.is_verified and recorded.pixel_digest != source.pixel_digest):
            detached_count += len(list(directory.glob("[0-9]*.tif")))
            continue
        is_verified = recorded is not None and recorded.is_verified
        source.model_copy(update={"is_verified": is_verified}).save_with_backup(directory / _RECORD_NAME)
    return detached_count


def list_prediction_directories(entry: CatalogEntry) -> Iterator[tuple[Path, PredictionRaster]]:
    """Yield each directory that holds a map, with its latest map. The most recently used comes first."""
    visited_directories = set()
    for path in sorted(entry.directory.glob("maps/*/[0-9]*.tif"), key=os.path.getmtime, reverse=True):
        if path.parent not in visited_directories and is_intact(path):
            visited_directories.add(path.parent)
            with suppress(SceneError):  # a newer format version
                yield path.parent, PredictionRaster.from_file(path)


def _find_equivalent_directory(
    entry: CatalogEntry, predictor: SlidingWindowPredictor, source: PredictionSource
) -> Path | None:
    unverified_source = source.model_copy(update={"is_verified": False})
    records = {directory: _load_source(directory) for directory in entry.directory.glob("maps/[!.]*/")}
    verified = [directory for directory, recorded in records.items() if recorded == source]
    if verified:
        return max(verified, key=lambda directory: max(map(os.path.getmtime, directory.glob("[0-9]*.tif")), default=0))
    for directory, raster in list_prediction_directories(entry):
        recorded = records.get(directory)
        if recorded is None and entry.is_built_in:  # users do not edit the sample scene
            is_same_model = raster.metadata.model_digest == source.model_digest
            is_candidate = is_same_model and _infer_settings(entry, raster) == source.settings
        else:
            is_candidate = recorded == unverified_source
        if is_candidate and _has_same_grid(raster, predictor.scene) and _is_reproduced(raster, predictor):
            return directory
    return None


def _load_source(directory: Path) -> PredictionSource | None:
    with suppress(FileNotFoundError, CorruptRecordError):
        return PredictionSource.from_file(directory / _RECORD_NAME)
    return None


def _create_source(scene: Scene, model_digest: str, settings: dict[str, Any]) -> PredictionSource:
    return PredictionSource(
        pixel_digest=_compute_pixel_digest(scene),
        fingerprint=scene.fingerprint if _is_sampled(scene) else None,
        model_digest=model_digest,
        settings=settings,
    )


def _infer_settings(entry: CatalogEntry, raster: PredictionRaster) -> dict[str, Any]:
    """Return the settings in a raster's tags, plus the entry's precision and device, which the tags omit."""
    return (
        raster.metadata.settings
        | DeviceConfig.from_matching_fields(entry.manifest.settings.get_overrides()).get_overrides()
    )


def _is_sampled(scene: Scene) -> bool:
    return math.prod(scene.grid.pixel_bounds.shape) > _MAX_HASHED_PIXELS


@memoize(32, lambda scene: (tuple(scene.paths), scene.fingerprint))
def _compute_pixel_digest(scene: Scene) -> str:
    grid = scene.grid
    digest = hashlib.sha256(
        repr((grid.pixel_bounds.shape, grid.transform[:6], grid.crs and grid.crs.to_wkt())).encode()
    )
    if _is_sampled(scene):
        blocks = list(get_sample_bounds(grid.pixel_bounds, 4, 128))
    else:
        blocks = list(grid.pixel_bounds.split_into_blocks(512, 8192))
    for bounds in blocks:
        pixels = scene.read_image(bounds, spectral_index="ndvi" if scene.has_ndvi else None)
        digest.update(pixels.to_model_input().tobytes())
        digest.update(pixels.valid_mask.tobytes())
    return digest.hexdigest()


def _has_same_grid(raster: PredictionRaster, scene: Scene) -> bool:
    area = raster.area
    if area.intersect(scene.grid.pixel_bounds) != area or raster.metadata.is_full_extent != (
        area == scene.grid.pixel_bounds
    ):
        return False
    expected = scene.grid.get_subgrid(area)
    return expected.crs == raster.grid.crs and expected.transform.almost_equals(raster.grid.transform, 1e-9)


def _is_reproduced(raster: PredictionRaster, predictor: SlidingWindowPredictor) -> bool:
    """Return whether predicting the center of a stored map again gives the same classes."""
    area = raster.area
    row = (area.top + area.bottom) // 2
    column = (area.left + area.right) // 2
    patch = PixelBounds(row, column, row, column).expand(_VERIFIED_SIZE // 2).intersect(area) or area
    with DatasetPool() as files, files.acquire_dataset(raster.path) as dataset:
        stored_classes = read_bands(dataset, [0], patch.translate(-area.top, -area.left))[0]
    return bool(np.mean(predictor.predict_classes(patch) == stored_classes) >= _MIN_AGREEMENT)
