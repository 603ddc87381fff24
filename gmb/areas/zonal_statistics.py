"""Compute the class areas of one map in one set of zones, and cache them in a work directory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.areas.area_sums import ClassAreaSums, compute_class_area_sums
from gmb.areas.class_raster import open_class_raster
from gmb.areas.config import AreaConfig
from gmb.areas.preprocessing import compute_preprocessing_key, is_preprocessed, preprocess_raster
from gmb.areas.raster_info import ClassRasterInfo
from gmb.areas.vegetation import get_vegetation_indices
from gmb.areas.zones import FULL_EXTENT_NAME, Zones, build_zones, get_extent_polygon, read_exclusions
from gmb.classes import CHANGE_CLASSES
from gmb.errors import AreaError, GmbError, OutputError, Parameter
from gmb.geo.grid import RasterGrid
from gmb.geo.vector_io import list_vector_files
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import compute_short_digest, get_file_signature

ALL_ZONES_NAME = "All zones together"
VEGETATION_COVER = "vegetation cover"
NET_CHANGE = "net change"


@dataclass(frozen=True)
class ZonalStatistics:
    """Raw class areas per zone, with the inputs that produced them."""

    source_path: Path
    config: AreaConfig
    raster_info: ClassRasterInfo
    """The measured raster: the source itself, or the result of `preprocess_raster`."""
    zones: Zones
    total_zone: Zones
    """A single zone: the full extent of the map, or the union of the zones of a file."""
    excluded_shapes: NDArray
    area_sums: ClassAreaSums
    """A row per zone, followed by a row for the total if there are several zones."""

    @cached_property
    def indicators(self) -> dict[str, NDArray]:
        """The class weights of each reported quantity. The primary indicator comes first."""
        classes = self.raster_info.classes
        class_indicators = dict(zip(classes, np.eye(len(classes)), strict=True))
        if classes == CHANGE_CLASSES:
            return {NET_CHANGE: class_indicators["gain"] - class_indicators["loss"]} | class_indicators
        vegetation_indices = get_vegetation_indices(classes, self.config.vegetation)
        if not vegetation_indices:
            return class_indicators
        return {VEGETATION_COVER: np.eye(len(classes))[vegetation_indices].sum(axis=0)} | class_indicators

    @property
    def primary_indicator(self) -> str:
        return next(iter(self.indicators))

    @property
    def is_derived_raster(self) -> bool:
        """Whether the measured raster is a sieved map or a change map, and not the source."""
        return self.raster_info.path != self.source_path

    def create_empty_sample(self, seed: int = 0) -> ReferenceSample:
        return ReferenceSample.create_empty(self.raster_info, int(self.area_sums.checksum), seed)

    def draw_points(
        self, reference_sample: ReferenceSample, point_count: int, progress: ProgressCallback = ignore_progress
    ) -> ReferenceSample:
        with open_class_raster(self.raster_info) as class_raster:
            return reference_sample.draw_points(point_count, class_raster, self.area_sums.blocks, progress)

    def label_from_reference(
        self,
        reference_sample: ReferenceSample,
        reference_paths: tuple[Path, Path | None],
        labels: str | None,
        work_directory: Path,
        progress: ProgressCallback = ignore_progress,
    ) -> ReferenceSample:
        """Label the points from (later, earlier) reference rasters, which are preprocessed like the map."""
        if bool(reference_paths[1]) != bool(self.config.earlier):
            raise AreaError("Change needs a reference for each date, and a single map needs only one.")
        reference_config = self.config.model_copy(update={"earlier": reference_paths[1], "labels": labels})
        name = " and ".join(path.name for path in reference_paths if path)
        try:
            reference_info = preprocess_raster(reference_paths[0], reference_config, work_directory, progress)
            with open_class_raster(reference_info) as reference:
                return reference_sample.label_from_raster(reference, self.raster_info, name)
        except GmbError as error:
            error.rename_parameter("labels", "reference_labels")
            raise


def list_polygon_files(config: AreaConfig) -> list[Path]:
    """List every file that the zones and the exclusions read."""
    return [file for path in (config.zones, *config.exclude) if path for file in list_vector_files(path)]


def get_area_sums_path(source: Path, config: AreaConfig, work_directory: Path) -> Path:
    # SQLite touches the -shm file, and creates an empty -wal file, whenever a GeoPackage is read.
    files = [file for file in list_polygon_files(config) if file.exists() and not file.name.endswith("-shm")]
    signatures = [get_file_signature(file) for file in files if file.stat().st_size]
    digest = compute_short_digest(compute_preprocessing_key(source, config), config.get_overrides(), signatures)
    return work_directory / f"tally-{digest}.npz"


def has_cached_statistics(source: Path, config: AreaConfig, work_directory: Path) -> bool:
    """Return whether `work_directory` has valid cache files for `compute_zonal_statistics`."""
    return (
        is_preprocessed(source, config, work_directory)
        and ClassAreaSums.from_file(get_area_sums_path(source, config, work_directory)) is not None
    )


def compute_zonal_statistics(
    source: Path, config: AreaConfig, work_directory: Path, progress: ProgressCallback = ignore_progress
) -> ZonalStatistics:
    if work_directory.exists() and not work_directory.is_dir():
        raise OutputError(t"{Parameter('work')} takes a directory, and {work_directory} is a file.")
    work_directory.mkdir(parents=True, exist_ok=True)
    # The cache key is computed first, in case the files change while they are read.
    cache_path = get_area_sums_path(source, config, work_directory)
    raster_info = preprocess_raster(source, config, work_directory, progress)
    if raster_info.classes != CHANGE_CLASSES:
        get_vegetation_indices(raster_info.classes, config.vegetation)  # fail before the slow step
    progress("Reading the zones", 0, 0)
    zones = build_zones(config, raster_info)
    exclusions = [read_exclusions(path, layer, raster_info) for path, layer in config.exclusion_sources]
    excluded_shapes = np.concatenate([np.empty(0, object), *exclusions])
    total_zone = _build_total_zone(zones, config, raster_info.grid)
    area_sums = ClassAreaSums.from_file(cache_path)
    if area_sums is None:
        shapes = zones.shapes if len(zones.shapes) == 1 else np.r_[zones.shapes, total_zone.shapes]
        with open_class_raster(raster_info) as class_raster:
            area_sums = compute_class_area_sums(class_raster, shapes, excluded_shapes, progress)
        area_sums.to_file(cache_path)
    if not area_sums.blocks.any():
        if config.earlier:
            raise AreaError(f"{source} and {config.earlier} do not overlap.")
        raise AreaError(f"{source} contains only nodata.")
    return ZonalStatistics(source, config, raster_info, zones, total_zone, excluded_shapes, area_sums)


def _build_total_zone(zones: Zones, config: AreaConfig, grid: RasterGrid) -> Zones:
    if config.grid:
        return Zones([FULL_EXTENT_NAME], np.array([get_extent_polygon(grid)]))
    shape = zones.shapes[0] if len(zones.shapes) == 1 else shapely.union_all(zones.shapes)
    return Zones([ALL_ZONES_NAME if config.zones else zones.names[0]], np.array([shape]))
