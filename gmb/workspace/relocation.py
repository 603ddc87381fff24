"""Update the source paths of a catalog entry, and repair a corrupt manifest. The entry's directory is preserved."""

import json
from contextlib import suppress
from pathlib import Path

from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import BandOrderError, WorkspaceError, format_list
from gmb.geo.discovery import find_local_rasters
from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import RasterGrid
from gmb.geo.scene import Scene
from gmb.geo.upload_validation import validate_uploaded_rasters
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.atomic import write_text_atomically
from gmb.storage.locks import acquire_blocking_lock, is_locked
from gmb.storage.records import VersionedRecord
from gmb.workspace.catalog import CatalogEntry, encode_sources, parse_user_path
from gmb.workspace.dependents import check_no_active_jobs
from gmb.workspace.importers import select_zones_file, validate_scene, validate_zones
from gmb.workspace.prediction_sources import list_prediction_directories, transfer_predictions
from gmb.workspace.workspace import Workspace


def is_relocatable(workspace: Workspace, entry: CatalogEntry) -> bool:
    if entry.is_built_in or entry.directory.parent == workspace.model_catalog.directory:
        return False
    return has_missing_files(entry) or any(Path(source).is_absolute() for source in entry.manifest.sources)


def has_missing_files(entry: CatalogEntry) -> bool:
    return not all(path.exists() for path in entry.source_paths)


def relocate_entry(
    workspace: Workspace, entry: CatalogEntry, source: str, progress: ProgressCallback = ignore_progress
) -> int:
    """Make a scene, a dataset or a zones file read from the path `source`.

    Returns:
        The number of stored maps that are no longer shown, because the new files have other pixels.
    """
    check_no_active_jobs(workspace, entry.directory)
    path = parse_user_path(source)
    paths = [path]
    detached_count = 0
    if entry.directory.parent == workspace.scene_catalog.directory:
        paths = _select_by_name(find_local_rasters(path), entry)
        validate_scene(paths, entry.reader_config)
        _check_same_region(entry, paths)
        detached_count = transfer_predictions(entry, paths)
    elif entry.directory.parent == workspace.dataset_catalog.directory:
        SegmentationDataset(path, entry.manifest.labels, entry.reader_config, progress=progress)
        for old_path in entry.source_paths:
            _update_training_records(workspace, old_path, path)
    else:
        if path.is_dir():
            candidates = (path / old_path.name for old_path in entry.source_paths)
            paths = [candidate for candidate in candidates if candidate.exists()] or paths
        validate_zones(paths[0])
    entry.update_manifest(sources=encode_sources(paths, entry.directory))
    return detached_count


def repair_entry(workspace: Workspace, entry: CatalogEntry, source: str = "") -> None:
    """Rewrite the manifest of an entry from `Catalog.list_corrupt_entries`. Pass `source` if its path was lost."""
    if source.strip():
        relocate_entry(workspace, entry, source)
    elif entry.manifest.sources:
        entry.update_manifest()
    else:
        entry.update_manifest(sources=encode_sources(_find_stored_files(workspace, entry), entry.directory))


def _find_stored_files(workspace: Workspace, entry: CatalogEntry) -> list[Path]:
    if entry.directory.parent == workspace.model_catalog.directory:
        return [entry.directory / "model.safetensors"]
    uploads = sorted(entry.directory.glob("files/*"))
    if not uploads:
        raise WorkspaceError(f"The manifest of {entry.name} has no source path. Enter its path.")
    if entry.directory.parent == workspace.scene_catalog.directory:
        return validate_uploaded_rasters(uploads)
    return [select_zones_file(uploads)]


def _select_by_name(rasters: list[Path], entry: CatalogEntry) -> list[Path]:
    """Return the rasters with the entry's file names if all are there, as when a file moved in with others."""
    names = {path.name for path in entry.source_paths}
    matches = [path for path in rasters if path.name in names]
    if names and names == {path.name for path in matches}:
        return matches
    return rasters


def _check_same_region(entry: CatalogEntry, paths: list[Path]) -> None:
    map_grids = [raster.grid for _, raster in list_prediction_directories(entry) if raster.grid.is_georeferenced]
    with suppress(BandOrderError), Scene(paths, entry.reader_config) as scene:
        if map_grids and not any(_overlaps(scene.grid, grid) for grid in map_grids):
            raise WorkspaceError(
                f"{format_list(paths, 2)} does not cover the maps of {entry.name}. "
                "Select the same scene, with its world file if it has one, or add this one as a new scene."
            )


def _overlaps(scene_grid: RasterGrid, map_grid: RasterGrid) -> bool:
    with suppress(GdalError, OverflowError):  # too far apart to transform
        return (
            scene_grid.is_georeferenced
            and scene_grid.compute_footprint(map_grid).intersect(scene_grid.pixel_bounds) is not None
        )
    return False


def _update_training_records(workspace: Workspace, old_path: Path, new_path: Path) -> None:
    """Update the dataset path of runs and studies. Resuming still verifies the dataset fingerprint."""
    if old_path.exists():
        return
    patterns = ("runs/[!.]*/run.json", "studies/[!.]*/study.json", "studies/[!.]*/*/*/run.json")
    with acquire_blocking_lock(workspace.queue.directory):
        for path in (path for pattern in patterns for path in workspace.root.glob(pattern)):
            with suppress(ValueError, KeyError, TypeError):  # a corrupt record is reported where it is listed
                record = json.loads(path.read_bytes())
                is_current_format = record["format"] == VersionedRecord.VERSION
                is_affected = is_current_format and record["request"]["dataset"] == str(old_path)
                if is_affected and not is_locked(path.with_name(".lock")):
                    record["request"]["dataset"] = str(new_path)
                    write_text_atomically(path, json.dumps(record, indent=2, ensure_ascii=False))
