"""Validate files and add them to a workspace. A failed import leaves no files behind."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gmb.config import PredictionConfig, ReaderConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import BandOrderError, GmbError, ModelError, VectorError, format_list
from gmb.geo.discovery import find_local_rasters
from gmb.geo.scene import Scene
from gmb.geo.upload_validation import validate_uploaded_rasters
from gmb.geo.vector_io import read_layer_fields, read_shapes
from gmb.geo.vector_sources import ARCHIVE_SUFFIXES, VECTOR_FILE_SUFFIXES
from gmb.models.hub import HUB_SCHEME, get_bundled_models
from gmb.progress import ProgressCallback, ignore_progress
from gmb.workspace.catalog import CatalogEntry, UploadedFile, parse_user_path, save_uploads, strip_quotes
from gmb.workspace.workspace import Workspace


def import_scene(workspace: Workspace, source: str | Sequence[UploadedFile]) -> CatalogEntry:
    """Add a scene from a path, which is read in place, or from uploads. Several rasters form one mosaic."""
    with (
        workspace.scene_catalog.create_staging_directory() as staging_directory,
        _report_relative_paths(staging_directory / "files"),
    ):
        if isinstance(source, str):
            source_path = parse_user_path(source)
            paths = find_local_rasters(source_path)
            name = source_path.name
        else:
            paths = validate_uploaded_rasters(save_uploads(source, staging_directory / "files"))
            name = format_list((path.name for path in paths), 1)
        validate_scene(paths)
        return workspace.scene_catalog.add_entry(staging_directory, name, paths)


def validate_scene(paths: Sequence[Path], reader_config: ReaderConfig | None = None) -> None:
    with suppress(BandOrderError), Scene(paths, reader_config) as scene:  # the page prompts for the band order
        scene.check_size(scene.grid.pixel_bounds)
        scene.describe_reader()
        scene.check_not_truncated()


def import_model(workspace: Workspace, source: str | Sequence[UploadedFile]) -> CatalogEntry:
    """Add a model, stored as a copy in the native checkpoint format."""
    from gmb.models.loading import load_model

    with (
        workspace.model_catalog.create_staging_directory() as staging_directory,
        _report_relative_paths(staging_directory / "upload"),
    ):
        if isinstance(source, str):
            path = parse_user_path(source)
            text = strip_quotes(source)
            is_name = text.startswith(HUB_SCHEME) or (text in get_bundled_models() and not path.exists())
            model = load_model(text if is_name else path)
            name = path.name
        else:
            paths = save_uploads(source, staging_directory / "upload")
            if len(paths) > 1 and not (staging_directory / "upload" / "config.json").exists():
                raise ModelError("Upload one checkpoint at a time, or the files of one transformers model directory.")
            model = load_model(paths[0] if len(paths) == 1 else paths[0].parent)
            name = max(paths, key=os.path.getsize).name
    return workspace.add_model(model, name)


def import_zones(workspace: Workspace, source: str | Sequence[UploadedFile]) -> CatalogEntry:
    """Add a polygon file, for use as zones or as an exclusion mask."""
    with (
        workspace.zone_catalog.create_staging_directory() as staging_directory,
        _report_relative_paths(staging_directory / "files"),
    ):
        if isinstance(source, str):
            path = parse_user_path(source)
        else:
            path = select_zones_file(save_uploads(source, staging_directory / "files"))
        validate_zones(path)
        return workspace.zone_catalog.add_entry(staging_directory, path.name, [path])


def select_zones_file(uploads: Sequence[Path]) -> Path:
    paths = [path for path in uploads if path.suffix.lower() in (*VECTOR_FILE_SUFFIXES, *ARCHIVE_SUFFIXES)]
    if len(paths) != 1:
        raise VectorError("Upload one GeoPackage, GeoJSON or KML, or one Shapefile with its other files or zipped.")
    return paths[0]


def validate_zones(path: Path) -> None:
    read_shapes(path, next(iter(read_layer_fields(path))))


def import_dataset(
    workspace: Workspace,
    source: str,
    labels: str | None = None,
    bands: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CatalogEntry:
    path = parse_user_path(source)
    SegmentationDataset(path, labels, ReaderConfig(bands=bands), progress=progress)
    with workspace.dataset_catalog.create_staging_directory() as staging_directory:
        return workspace.dataset_catalog.add_entry(
            staging_directory, path.name, [path], labels=labels, settings=PredictionConfig(bands=bands)
        )


@contextmanager
def _report_relative_paths(directory: Path) -> Iterator[None]:
    """Make errors refer to uploaded files by name, because the user has never seen the staging `directory`."""
    try:
        yield
    except GmbError as error:
        error.base_directory = directory
        raise
