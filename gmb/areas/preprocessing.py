"""Prepare the raster to measure: the map itself, the sieved map, or the change since an earlier map."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.areas.class_raster import ClassRaster, open_class_raster
from gmb.areas.config import ClassificationConfig
from gmb.areas.raster_info import ClassRasterInfo, read_raster_info
from gmb.areas.stored_classes import count_class_pixels, find_prediction_metadata
from gmb.areas.vegetation import get_vegetation_indices
from gmb.classes import CHANGE_CLASSES, NO_DATA, build_class_palette
from gmb.errors import AreaError, Parameter, format_list
from gmb.geo.block_writer import OutputSpec, encode_block, open_block_writer
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.grid import PixelBounds
from gmb.geo.source_files import list_source_files
from gmb.inference.map_metadata import EarlierMapMetadata, MapMetadata
from gmb.inference.prediction_raster import build_prediction_tags
from gmb.progress import ProgressCallback
from gmb.storage.hashing import compute_file_digest, compute_short_digest, get_file_signature
from gmb.storage.locks import acquire_blocking_lock

_CACHE_VERSION = 3
"""Part of every cache key. Increase it when the same files would be counted differently."""


def compute_preprocessing_key(path: Path, config: ClassificationConfig) -> str:
    signatures = [
        get_file_signature(file) for raster in (path, config.earlier) if raster for file in list_source_files(raster)
    ]
    return compute_short_digest(
        _CACHE_VERSION, str(path), signatures, ClassificationConfig.from_matching_fields(dict(config)).get_overrides()
    )


def is_preprocessed(path: Path, config: ClassificationConfig, work_directory: Path) -> bool:
    """Return whether `preprocess_raster` has no raster to write."""
    return not (config.earlier or config.least_patch) or _is_intact(_get_cache_path(path, config, work_directory))


def preprocess_raster(
    path: Path, config: ClassificationConfig, work_directory: Path, progress: ProgressCallback
) -> ClassRasterInfo:
    """Return the raster to measure. A sieved map or a change map is written to `work_directory`, and reused."""
    if not (config.earlier or config.least_patch):
        return read_raster_info(path, config.labels, config.pixel_size)
    cache_path = _get_cache_path(path, config, work_directory)
    with acquire_blocking_lock(cache_path):
        if not _is_intact(cache_path):
            write_raster = _write_change if config.earlier else _write_sieved
            write_raster(cache_path, path, config, progress)
            cache_path.with_suffix(".sha256").write_text(compute_file_digest(cache_path))
    return read_raster_info(cache_path)


def _get_cache_path(path: Path, config: ClassificationConfig, work_directory: Path) -> Path:
    return work_directory / f"cover-{compute_preprocessing_key(path, config)}.tif"


def _is_intact(path: Path) -> bool:
    try:
        return path.with_suffix(".sha256").read_bytes() == _compute_digest(get_file_signature(path)).encode()
    except FileNotFoundError:
        return False


@lru_cache(maxsize=16)
def _compute_digest(signature: tuple[str, int, int]) -> str:
    return compute_file_digest(Path(signature[0]))


def _write_sieved(output: Path, path: Path, config: ClassificationConfig, progress: ProgressCallback) -> None:
    from gmb.areas.sieve import SieveFilter  # imports SciPy

    info = read_raster_info(path, config.labels, config.pixel_size)
    with open_class_raster(info) as class_raster:
        sieve = SieveFilter(class_raster, _require_vegetation_indices(info, config), config.least_patch, progress)
        write_class_raster(output, class_raster, sieve.read_block, info.classes, info.metadata, progress)


def _write_change(output: Path, later: Path, config: ClassificationConfig, progress: ProgressCallback) -> None:
    from gmb.areas.change import ChangeDetector  # imports SciPy

    assert config.earlier
    # Where only one date names its classes, `labels` is meant for the other.
    has_class_names = [find_prediction_metadata(path) is not None for path in (later, config.earlier)]
    labels = [None if has_names and not all(has_class_names) else config.labels for has_names in has_class_names]
    later_config, earlier_config = (config.model_copy(update={"earlier": None, "labels": text}) for text in labels)
    later_info = preprocess_raster(later, later_config, output.parent, progress)
    earlier_info = preprocess_raster(config.earlier, earlier_config, output.parent, progress)
    vegetation_indices = (
        _require_vegetation_indices(later_info, config),
        _require_vegetation_indices(earlier_info, config),
    )
    earlier_metadata = EarlierMapMetadata(
        scene=earlier_info.metadata.scene_names, model=earlier_info.metadata.model_name
    )
    metadata = later_info.metadata.model_copy(update={"earlier": earlier_metadata})
    with (
        limit_block_cache(later_info.cache_bytes + earlier_info.cache_bytes),
        open_class_raster(later_info) as later_raster,
        open_class_raster(earlier_info) as earlier_raster,
    ):
        detector = ChangeDetector(later_raster, earlier_raster, vegetation_indices)
        write_class_raster(output, later_raster, detector.read_block, CHANGE_CLASSES, metadata, progress)


def _require_vegetation_indices(info: ClassRasterInfo, config: ClassificationConfig) -> list[int]:
    indices = get_vegetation_indices(info.classes, config.vegetation)
    if not indices:
        raise AreaError(
            t"Set {Parameter('vegetation')} to the vegetation classes of {info.path}, "
            t"from: {format_list(info.classes, 12)}."
        )
    return indices


def write_class_raster(
    output: Path,
    template: ClassRaster,
    read_block: Callable[[PixelBounds], NDArray[np.uint8]],
    classes: Sequence[str],
    metadata: MapMetadata,
    progress: ProgressCallback,
) -> None:
    """Write a map in gmb's format on the grid of `template`. `read_block` supplies each of its data blocks."""
    with open_block_writer(output, output.stem) as writer:
        for block in template.iterate_data_blocks("Preparing the map", progress):
            if not writer.has_block(block):
                values = read_block(block)
                pixel_counts = count_class_pixels(values)[: len(classes)].tolist()
                writer.save_block(block, encode_block(values[None], pixel_counts))
        total_counts = tuple(writer.sum_counts(template.data_blocks))
        tags = build_prediction_tags(classes, metadata.model_copy(update={"class_pixel_counts": total_counts}))
        writer.write_cog(
            template.data_blocks,
            template.grid.pixel_bounds,
            template.grid,
            OutputSpec(output, {0: "class"}, tags, NO_DATA, build_class_palette(classes)),
        )
