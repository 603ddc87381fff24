"""The service of the Areas page: cached zonal statistics and stored reference samples for one map."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.areas.config import AreaConfig
from gmb.areas.export import export_report
from gmb.areas.results import AreaReport
from gmb.areas.zonal_statistics import (
    ZonalStatistics,
    compute_zonal_statistics,
    get_area_sums_path,
    has_cached_statistics,
)
from gmb.classes import build_class_palette
from gmb.jobs.queue import Job
from gmb.progress import ProgressCallback
from gmb.rendering.choropleth import ZoneLayer
from gmb.rendering.layers import FileLayer
from gmb.rendering.tiles import Layer
from gmb.storage.disk_cache import DiskCache
from gmb.storage.hashing import compute_file_digest
from gmb.storage.locks import acquire_blocking_lock
from gmb.storage.temporary import create_temporary_directory
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import Workspace

_MAX_INLINE_PIXELS = 2**26
_PREPROCESSING_COST_FACTOR = 4
_MAX_CACHE_BYTES = 2**31
_MAX_CACHED_RESULTS = 4


class AreaService:
    """The statistics and the reference sample of one map in one set of zones. Create it with `open_area_service`."""

    def __init__(
        self, workspace: Workspace, store: PredictionStore, zonal_statistics: ZonalStatistics, cache_path: Path
    ) -> None:
        self.zonal_statistics = zonal_statistics
        self.cache_key = cache_path.name
        """Changes whenever the map, the zones or the settings do."""
        self._resources = workspace.resources
        self._scene_grid = store.predictor.scene.grid
        self._work_directory = cache_path.parent
        map_digest = zonal_statistics.create_empty_sample().map_digest
        self._manual_sample_path = store.scene_entry.directory / "checks" / f"{map_digest}.json"
        self._raster_sample_path = self._manual_sample_path.with_suffix(".reference.json")

    def load_report(self) -> AreaReport:
        """Return the report for the active sample. Raises a `GmbError` if the sample file is unreadable."""
        sample = self._read_sample(self.reference_sample_path)
        build_report = partial(AreaReport, self.zonal_statistics, sample)
        key = self.cache_key, sample
        return self._resources.get_or_create("area report", key, build_report, max_size=_MAX_CACHED_RESULTS)

    def to_cli_args(self) -> list[object]:
        """Return the arguments of the command that produces the same report."""
        statistics = self.zonal_statistics
        sample_arguments = ["--check", self.reference_sample_path] if self.reference_sample_path.exists() else []
        return [
            "area",
            statistics.source_path,
            *statistics.config.to_cli_args(),
            *sample_arguments,
            "-o",
            "report.html",
        ]

    def find_zone_at(self, row: float, column: float) -> int | None:
        """Return the index of the smallest zone that contains a point in pixel coordinates."""
        zones = self.zonal_statistics.zones
        zone_indices: list[int] = zones.locate_pixels(np.array([row - 0.5]), np.array([column - 0.5]))[1].tolist()
        return min(zone_indices, key=lambda index: zones.shapes[index].area, default=None)

    def build_layers(self, zone_values: Sequence[float | None], selected_zone_index: int | None) -> list[Layer]:
        """Build a choropleth of `zone_values`. If that is empty, build the class layer and the zone outlines."""
        grid = self._scene_grid
        shapes = self.zonal_statistics.zones.shapes
        zone_layer = ZoneLayer(grid, self.cache_key, shapes, zone_values, selected_zone_index)
        if zone_values:
            return [zone_layer]
        raster_info = self.zonal_statistics.raster_info
        class_layer = FileLayer(raster_info.path, grid, grid.pixel_bounds, build_class_palette(raster_info.classes))
        return [class_layer, zone_layer]

    @property
    def reference_sample_path(self) -> Path:
        """The active sample. One labeled from a raster takes precedence, but never overwrites the manual one."""
        return self._raster_sample_path if self.has_reference_raster else self._manual_sample_path

    @property
    def has_reference_raster(self) -> bool:
        return self._raster_sample_path.exists()

    def sample_points(self, point_count: int, progress: ProgressCallback) -> None:
        """Add `point_count` points to the manual sample, unless it still has unlabeled points."""

        def add_points(sample: ReferenceSample) -> ReferenceSample:
            return sample if sample.next_point else self.zonal_statistics.draw_points(sample, point_count, progress)

        self._update_manual_sample(add_points)

    def label_point(self, point_index: int, class_index: int | None) -> None:
        """Label the point if it is the next one, so that a repeated key press cannot label an unseen point."""

        def add_label(sample: ReferenceSample) -> ReferenceSample:
            return sample.replace_labels((*sample.labels, class_index)) if len(sample.labels) == point_index else sample

        self._update_manual_sample(add_label)

    def undo_last_label(self) -> None:
        self._update_manual_sample(lambda sample: sample.replace_labels(sample.labels[:-1]))

    def label_from_reference(
        self,
        reference_paths: tuple[Path, Path | None],
        labels: str | None,
        point_count: int,
        progress: ProgressCallback,
    ) -> None:
        """Draw a new sample, and label it from the (later, earlier) reference rasters."""
        statistics = self.zonal_statistics
        sample = statistics.draw_points(statistics.create_empty_sample(), point_count, progress)
        sample = statistics.label_from_reference(sample, reference_paths, labels, self._work_directory, progress)
        self._raster_sample_path.parent.mkdir(exist_ok=True)
        sample.to_file(self._raster_sample_path)

    def archive_corrupt_sample(self) -> None:
        """Rename an unreadable sample file, so that a new sample can be drawn."""
        path = self.reference_sample_path
        path.replace(path.with_suffix(f".{compute_file_digest(path)[:8]}.corrupt"))

    def delete_reference_labels(self) -> None:
        self._raster_sample_path.unlink(missing_ok=True)

    def _read_sample(self, path: Path) -> ReferenceSample:
        return ReferenceSample.from_file(path) if path.exists() else self.zonal_statistics.create_empty_sample()

    def _update_manual_sample(self, update: Callable[[ReferenceSample], ReferenceSample]) -> None:
        with acquire_blocking_lock(self._manual_sample_path):
            update(self._read_sample(self._manual_sample_path)).to_file(self._manual_sample_path)


def open_area_service(
    workspace: Workspace, store: PredictionStore, config: AreaConfig, progress: ProgressCallback
) -> AreaService | Job:
    """Measure the store's full-scene prediction. For a large map that is not cached, return the job that does so."""
    source = store.get_prediction(store.scene_bounds).path
    disk_cache = DiskCache(store.scene_entry.directory / "counts", _MAX_CACHE_BYTES)
    cache_path = get_area_sums_path(source, config, disk_cache.directory)
    compute_statistics = partial(compute_zonal_statistics, source, config, disk_cache.directory, progress)
    if not has_cached_statistics(source, config, disk_cache.directory):
        disk_cache.evict_entries()
        cost_factor = _PREPROCESSING_COST_FACTOR if config.earlier or config.least_patch else 1
        if math.prod(store.scene_bounds.shape) * cost_factor > _MAX_INLINE_PIXELS:
            arguments = ["area", source, *config.to_cli_args(), "--work", disk_cache.directory]
            queue = workspace.queue
            return queue.find_unfinished_job(cache_path) or queue.submit_job("display", cache_path, arguments)
    statistics = workspace.resources.get_or_create(
        "zonal statistics", cache_path, compute_statistics, max_size=_MAX_CACHED_RESULTS
    )
    if not has_cached_statistics(source, config, disk_cache.directory):  # still in memory, but evicted or corrupt
        statistics = compute_statistics()
    return AreaService(workspace, store, statistics, cache_path)


def export_report_bytes(area_report: AreaReport, suffix: str) -> bytes:
    """Return the contents of an export in the file format of `suffix`."""
    with create_temporary_directory() as directory:
        path = directory / f"areas{suffix}"
        export_report(area_report, path)
        return path.read_bytes()
