"""Store the predictions of one model on one scene, with one GeoTIFF per region."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmb.classes import build_class_palette
from gmb.geo.grid import PixelBounds
from gmb.inference.predict import write_prediction
from gmb.inference.prediction_raster import PredictionRaster
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.inference.windows import DEFAULT_WINDOW_SIZE
from gmb.jobs.queue import Job, JobQueue
from gmb.models.hub import get_bundled_models
from gmb.progress import ProgressCallback, ignore_progress
from gmb.rendering.colormaps import build_confidence_palette
from gmb.rendering.layers import FileLayer
from gmb.rendering.tiles import Layer
from gmb.storage.locks import acquire_blocking_lock
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.integrity import is_intact
from gmb.workspace.prediction_sources import open_prediction_directory

_SUFFIXES = {
    "classes": ".tif",
    "confidence": ".confidence.tiff",
    "probabilities": ".probabilities.tiff",
    "polygons": ".gpkg",
}
_MAX_DISPLAYED_REGIONS = 64
_MAX_INLINE_WINDOWS = 16
"""Larger regions are predicted by a job. One patch overlaps up to 9 windows."""


@dataclass(frozen=True)
class StoredPrediction:
    """The path of one region's class raster, from which its other output paths derive. The file may not exist."""

    path: Path

    @property
    def pixel_bounds(self) -> PixelBounds:
        return PixelBounds(*map(int, self.path.stem.split("_")))

    @property
    def is_intact(self) -> bool:
        return is_intact(self.path)

    def get_output_path(self, output_type: str) -> Path:
        return self.path.with_suffix(_SUFFIXES[output_type])

    def get_existing_outputs(self) -> dict[str, Path]:
        """Return the paths of the intact outputs, by output type."""
        return {
            output_type: self.get_output_path(output_type)
            for output_type in _SUFFIXES
            if is_intact(self.get_output_path(output_type))
        }


class PredictionStore:
    """The stored predictions of one model on one scene, with the scene's current settings."""

    def __init__(
        self, scene_entry: CatalogEntry, model_entry: CatalogEntry, predictor: SlidingWindowPredictor, queue: JobQueue
    ) -> None:
        self.scene_entry = scene_entry
        self.model_entry = model_entry
        self.predictor = predictor
        self._queue = queue
        self.scene_bounds = predictor.scene.grid.pixel_bounds
        self.directory = open_prediction_directory(scene_entry, predictor)

    @property
    def is_small_scene(self) -> bool:
        return len(self.predictor.row_layout.window_offsets) * len(self.predictor.column_layout.window_offsets) <= 4

    def count_windows(self, bounds: PixelBounds) -> int:
        """Return the number of model windows that overlap `bounds`."""
        row_range, column_range = bounds.axis_ranges
        row_count = len(self.predictor.row_layout.find_overlapping_windows(*row_range))
        column_count = len(self.predictor.column_layout.find_overlapping_windows(*column_range))
        return row_count * column_count

    def get_prediction(self, bounds: PixelBounds) -> StoredPrediction:
        return StoredPrediction(self.directory / f"{'_'.join(map(str, bounds))}.tif")

    def list_predictions(self) -> list[StoredPrediction]:
        """Return the intact predictions, least recently used first."""
        return [prediction for prediction in self._list_stored_predictions() if prediction.is_intact]

    def repair_predictions(self, progress: ProgressCallback = ignore_progress) -> None:
        """Recompute each prediction whose class or confidence raster is truncated or missing."""
        for prediction in self._list_stored_predictions():
            if not _is_complete(prediction) and not self._queue.find_unfinished_job(prediction.path):
                self.predict_region(prediction.pixel_bounds, progress)

    def _list_stored_predictions(self) -> list[StoredPrediction]:
        return [StoredPrediction(path) for path in sorted(self.directory.glob("[0-9]*.tif"), key=os.path.getmtime)]

    def get_latest_prediction(self) -> StoredPrediction | None:
        return next(reversed(self.list_predictions()), None)

    def build_layer(self, bounds: PixelBounds, output_type: str = "classes") -> FileLayer:
        """Build a map layer for the `output_type` `classes` or `confidence`."""
        palette = (
            build_class_palette(self.predictor.card.classes) if output_type == "classes" else build_confidence_palette()
        )
        return FileLayer(
            self.get_prediction(bounds).get_output_path(output_type), self.predictor.scene.grid, bounds, palette
        )

    def build_layers(self, output_type: str) -> list[Layer]:
        regions = [
            prediction.pixel_bounds
            for prediction in self.list_predictions()
            if is_intact(prediction.get_output_path(output_type))
        ]
        return [self.build_layer(region, output_type) for region in _select_visible_regions(regions)]

    def list_jobs(self) -> list[Job]:
        return [
            job
            for output_path, job in self._queue.get_jobs_by_output_path().items()
            if output_path.parent == self.directory
        ]

    def get_selected_bounds(self, points: Sequence[tuple[float, float]]) -> PixelBounds | None:
        """Return the patch around a single (row, column) point, or the bounding box of several points."""
        if len(points) < 2:
            return self.get_patch_bounds(*points[0]) if points else None
        corners = np.clip(points, 0, self.scene_bounds.shape).round().astype(int)
        return PixelBounds(*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()).intersect(self.scene_bounds)

    def predict_selection(
        self, points: Sequence[tuple[float, float]], progress: ProgressCallback = ignore_progress
    ) -> None:
        """Predict the region that `points` select. With no points, predict the center patch if the store is empty."""
        is_empty = not (points or self.list_predictions() or self.list_jobs())
        if region := self.get_selected_bounds([self.predictor.scene.find_center_pixel()] if is_empty else points):
            self.predict_region(region, progress)

    def get_patch_bounds(self, row: float, column: float) -> PixelBounds | None:
        """Return one model window around a pixel, limited to half of a small scene, or None outside the scene."""
        if not (0 <= row < self.scene_bounds.bottom and 0 <= column < self.scene_bounds.right):
            return None
        return self.get_centered_bounds(row, column, DEFAULT_WINDOW_SIZE, max(256, min(self.scene_bounds.shape) // 2))

    def get_centered_bounds(self, row: float, column: float, size: int, max_size: float = math.inf) -> PixelBounds:
        """Return a square around a pixel, shifted to fit in the scene.

        Args:
            row: The center row, in scene pixels.
            column: The center column, in scene pixels.
            size: The side length, in the model's resampled pixels.
            max_size: The maximum side length, in scene pixels.
        """
        spans = []
        for center, layout in ((row, self.predictor.row_layout), (column, self.predictor.column_layout)):
            length = int(min(size * layout.scene_length // layout.resampled_length, max_size, layout.scene_length))
            start = min(max(0, int(center) - length // 2), layout.scene_length - length)
            spans.append((start, start + length))
        return PixelBounds(spans[0][0], spans[1][0], spans[0][1], spans[1][1])

    def predict_region(
        self, bounds: PixelBounds, progress: ProgressCallback = ignore_progress, *, in_background: bool = False
    ) -> None:
        """Predict a small region inline, or submit a job for a large one."""
        prediction = self.get_prediction(bounds)
        predictor = self.predictor
        if _is_complete(prediction):
            prediction.path.touch()
            return
        if prediction.is_intact:
            PredictionRaster.from_file(prediction.path)  # raises for a newer format version, which must not be replaced
        if in_background or self.count_windows(bounds) > _MAX_INLINE_WINDOWS:
            self.submit_prediction_job(bounds)
            return
        predictor.create_session()
        with acquire_blocking_lock(self.directory):  # another script run may be predicting the same region
            if not _is_complete(prediction):
                write_prediction(
                    predictor,
                    {"classes": prediction.path, "confidence": prediction.get_output_path("confidence")},
                    bounds,
                    progress,
                )

    def submit_prediction_job(self, bounds: PixelBounds, extra_output_types: Sequence[str] = ()) -> None:
        """Queue a prediction job. `extra_output_types` may contain `probabilities` and `polygons`."""
        prediction = self.get_prediction(bounds)
        options = [
            argument
            for output_type in ("confidence", *extra_output_types)
            for argument in (f"--{output_type}", prediction.get_output_path(output_type))
        ]
        self._queue.submit_job(
            "mapping", prediction.path, [*self.to_cli_args(bounds, prediction.path), *options, "--overwrite"]
        )

    def to_cli_args(self, bounds: PixelBounds, output: Path | str) -> list[object]:
        """Return the arguments of the `gmb predict` command that reproduces the prediction of `bounds`."""
        model = self.model_entry.id if self.model_entry.id in get_bundled_models() else self.model_entry.source_paths[0]
        area_arguments = [] if bounds == self.scene_bounds else ["--area", *bounds]
        return [
            "predict",
            *self.scene_entry.source_paths,
            "-o",
            output,
            "--model",
            model,
            *area_arguments,
            *self.scene_entry.manifest.settings.to_cli_args(),
        ]

    def clear_patches(self) -> None:
        """Delete all predictions except that of the full scene."""
        for prediction in self._list_stored_predictions():
            if prediction.pixel_bounds != self.scene_bounds:
                for output_type in _SUFFIXES:
                    prediction.get_output_path(output_type).unlink(missing_ok=True)


def _is_complete(prediction: StoredPrediction) -> bool:
    return prediction.is_intact and is_intact(prediction.get_output_path("confidence"))


def predict_with_both_models(
    stores: Sequence[PredictionStore], points: Sequence[tuple[float, float]], progress: ProgressCallback
) -> list[PixelBounds]:
    """Predict the selected region with both models, and return the regions that both have predicted, oldest first."""

    def list_common_regions() -> list[PixelBounds]:
        return [
            prediction.pixel_bounds
            for prediction in stores[0].list_predictions()
            if stores[1].get_prediction(prediction.pixel_bounds).is_intact
        ]

    first_store = stores[0]
    region = first_store.get_selected_bounds(points)
    if not (points or list_common_regions() or any(store.list_jobs() for store in stores)):
        region = (
            first_store.scene_bounds
            if first_store.is_small_scene
            else first_store.get_patch_bounds(*first_store.predictor.scene.find_center_pixel())
        )
    if region:
        for store in stores:
            store.predict_region(region, progress)
    regions = list_common_regions()
    return sorted(_select_visible_regions(regions), key=regions.index)


def _select_visible_regions(regions: Sequence[PixelBounds]) -> list[PixelBounds]:
    """Return the regions that no larger region covers. Over the limit, prefer the largest and then the newest."""
    visible_regions: list[PixelBounds] = []
    for region in sorted(regions, key=lambda region: math.prod(region.shape))[::-1]:
        if len(visible_regions) < _MAX_DISPLAYED_REGIONS and not any(
            region.intersect(other) == region for other in visible_regions
        ):
            visible_regions.append(region)
    return visible_regions


def list_full_scene_predictions(scene_entry: CatalogEntry) -> list[StoredPrediction]:
    """Return the full-scene predictions of all models and settings."""
    predictions = [
        StoredPrediction(path) for path in sorted(scene_entry.directory.glob("maps/*/0_0_*.tif"), key=os.path.getmtime)
    ]
    return [
        prediction
        for prediction in predictions
        if prediction.is_intact and PredictionRaster.from_file(prediction.path).metadata.is_full_extent
    ]
