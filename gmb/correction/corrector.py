"""Correct one model on one scene. The result depends only on the annotation list, so any annotation can be undone."""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import compress, islice, product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from gmb.classes import NO_DATA
from gmb.config import WindowConfig
from gmb.correction.annotations import PointAnnotation
from gmb.correction.cached_backend import CachedBackend
from gmb.correction.fitting import PointFeatures, fit_correction_head
from gmb.errors import CorrectionError, ModelError, format_list
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.inference.windows import get_low_discrepancy_order
from gmb.models.correction_head import CorrectionHead, compute_normalized_features
from gmb.models.layers import upsample_like
from gmb.models.metadata import MAX_ANNOTATIONS, CorrectionConfig
from gmb.models.network import SegmentationModel
from gmb.models.registry import MEMORY_STAGE
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.cache import ResourceCache

_BANDWIDTH = 0.25
_FROZEN_ENCODER_BANDWIDTH = 0.4
"""A frozen encoder's features are less similar to each other than trained features, so its kernel is wider."""
_CENTERING_WINDOW_COUNT = 16


class FewShotCorrector:
    """Fit correction heads to point annotations, and predict or export the corrected model."""

    def __init__(
        self,
        model: SegmentationModel,
        scene: Scene,
        windows: WindowConfig | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        family_spec = model.card.architecture.family_spec
        if family_spec.output_stride != 4:
            raise ModelError(
                f"A {model.card.display_name} cannot be taught: its output stride is {family_spec.output_stride}, "
                "and a correction head needs 4. Choose another model."
            )
        scene.check_size(scene.grid.pixel_bounds)  # the mean features are sampled from all of its windows
        self.model = model
        self.scene = scene
        self._window_config = windows
        self._stage = 4 if family_spec.has_frozen_encoder else MEMORY_STAGE
        self._bandwidth = _FROZEN_ENCODER_BANDWIDTH if family_spec.has_frozen_encoder else _BANDWIDTH
        self._backend = CachedBackend(model)
        self.base_predictor = SlidingWindowPredictor(scene, self._backend, windows)
        self.predict_base_classes = lru_cache(1)(self.base_predictor.predict_classes)
        self._point_features = ResourceCache()  # a cached bound method would form a reference cycle
        self._feature_centers = self._compute_feature_centers(progress)
        self._last_fit: tuple[list[PointAnnotation], CorrectionHead | None] = [], None

    def create_predictor(
        self, annotations: Sequence[PointAnnotation], progress: ProgressCallback = ignore_progress
    ) -> SlidingWindowPredictor:
        return SlidingWindowPredictor(
            self.scene, self._backend.with_correction_head(self.fit_head(annotations, progress)), self._window_config
        )

    def build_corrected_model(
        self, annotations: Sequence[PointAnnotation], progress: ProgressCallback = ignore_progress
    ) -> SegmentationModel:
        """Return a copy of the model with one more correction head, which applies after any that it already has."""
        if (head := self.fit_head(annotations, progress)) is None:
            raise CorrectionError("There is no example to teach.")
        model = deepcopy(self.model)
        card = self.model.card
        model.lessons.append(deepcopy(head))
        updates = {
            "lessons": (*card.lessons, head.config),
            "origin": card.origin.model_copy(update={"val_miou": None}),
            "about": card.about and card.about | {"Taught": "The scores above are from before it was taught."},
        }
        model.card = card.model_copy(update=updates)
        return model

    @torch.no_grad()
    def fit_head(
        self, annotations: Sequence[PointAnnotation], progress: ProgressCallback = ignore_progress
    ) -> CorrectionHead | None:
        """Return a head fitted to `annotations`, or None if there are none. The last annotation on a pixel applies."""
        annotations = list({(point.row, point.column): point for point in annotations}.values())
        if len(annotations) > MAX_ANNOTATIONS:
            raise CorrectionError(f"At most {MAX_ANNOTATIONS} examples can be taught at once. For more, train a model.")
        if (last_fit := self._last_fit)[0] == annotations:
            return last_fit[1]
        points = []
        for index, annotation in enumerate(annotations):
            progress("Looking at the examples", index, len(annotations))
            points.append(self._get_point_features(annotation.row, annotation.column))
        if not points:
            return None
        deep, fine = self._feature_centers
        config = CorrectionConfig(
            count=len(points), stage=self._stage, deep_width=len(deep), fine_width=len(fine), reach=self._bandwidth
        )
        head = CorrectionHead(config, len(self.model.card.classes))
        head.deep_centre = deep
        head.fine_centre = fine
        is_missed = fit_correction_head(head, points, [annotation.class_index for annotation in annotations])
        if is_missed.any():
            names = (self._format_position(point.row, point.column) for point in compress(annotations, is_missed))
            raise CorrectionError(
                f"The model cannot distinguish the example at {format_list(names, 2)} from one of another class. "
                "Remove one of the two, or put it further inside its class."
            )
        self._last_fit = annotations, head
        return head

    def read_thumbnail(self, annotation: PointAnnotation, size: int = 48) -> NDArray[np.uint8]:
        """Read an RGB image around `annotation` that is `size` pixels wide at the model's resolution."""
        layout = self.base_predictor.row_layout
        radius = round(size / 2 * layout.scene_length / layout.resampled_length)
        bounds = PixelBounds(annotation.row, annotation.column, annotation.row, annotation.column).expand(radius)
        return self.scene.read_image(bounds, decimation_factor=max(1, 2 * radius / size)).rgb

    def _format_position(self, row: int, column: int) -> str:
        if not self.scene.grid.has_transform:
            return f"row {row}, column {column}"
        x, y = self.scene.grid.transform @ (column + 0.5, row + 0.5)
        return f"row {row}, column {column} ({x:.8g}, {y:.8g})"

    def _compute_feature_centers(self, progress: ProgressCallback) -> tuple[Tensor, Tensor]:
        """Return the scene's mean deep and fine feature. Uncentered features are nearly parallel."""
        predictor = self.base_predictor
        column_count = len(predictor.column_layout.window_offsets)
        window_count = len(predictor.row_layout.window_offsets) * column_count
        windows = (
            predictor.read_window(divmod(index, column_count)) for index in get_low_discrepancy_order(window_count)
        )
        valid_windows = (window for window in windows if window is not None)
        means = []
        for index, window in enumerate(islice(valid_windows, _CENTERING_WINDOW_COUNT)):
            progress("Looking over the scene", index, min(window_count, _CENTERING_WINDOW_COUNT))
            stages = self._backend.encode_window(window).stages
            means.append([stages[stage - 1].float().mean(dim=(0, 2, 3)) for stage in (self._stage, 1)])
        deep, fine = (torch.stack(stage_means).mean(dim=0) for stage_means in zip(*means, strict=True))
        return deep, fine

    def _get_point_features(self, row: int, column: int) -> PointFeatures:
        return self._point_features.get_or_create(
            "point", (row, column), lambda: self._compute_point_features(row, column), max_size=2 * MAX_ANNOTATIONS
        )

    def _compute_point_features(self, row: int, column: int) -> PointFeatures:
        if not self.scene.read_valid_mask(PixelBounds(row, column, row + 1, column + 1)).all():
            raise CorrectionError(f"The scene has no data at {self._format_position(row, column)}.")
        predictor = self.base_predictor
        cells = []
        for (window_row, y_weights), (window_column, x_weights) in product(
            predictor.row_layout.get_interpolation_weights(row).items(),
            predictor.column_layout.get_interpolation_weights(column).items(),
        ):
            if (pixels := predictor.read_window((window_row, window_column))) is None:
                continue
            stages, logits = self._backend.encode_window(pixels)
            feature_maps = compute_normalized_features(stages, self._stage, *self._feature_centers)
            for (y, y_weight), (x, x_weight) in product(y_weights.items(), x_weights.items()):
                features = (_interpolate_at(feature_map, y, x, logits) for feature_map in feature_maps)
                cells.append((torch.tensor(y_weight * x_weight), logits[0, :, y, x], *features))
        return PointFeatures(*map(torch.stack, zip(*cells, strict=True)))


def _interpolate_at(features: Tensor, y: int, x: int, size_reference: Tensor) -> Tensor:
    """Return `upsample_like(features, size_reference)[0, :, y, x]` without computing the other positions."""
    y_weights, x_weights = (
        upsample_like(torch.eye(source_size)[None, :, :, None], size_reference.new_empty(target_size, 1))[
            0, :, position, 0
        ]
        for source_size, target_size, position in zip(features.shape[2:], size_reference.shape[2:], (y, x), strict=True)
    )
    return features[0, :, y_weights > 0].mul(y_weights[y_weights > 0, None]).sum(dim=1) @ x_weights


def find_most_uncertain_pixel(
    confidence: NDArray[np.uint8], bounds: PixelBounds, annotations: Sequence[PointAnnotation]
) -> tuple[int, int]:
    """Return the row and column at the center of the largest low-confidence region with no annotation nearby."""
    stride = max(1, max(bounds.shape) // 128)
    decimated = confidence[::stride, ::stride]
    uncertainty = ndimage.gaussian_filter(np.where(decimated == NO_DATA, 0.0, 100.0 - decimated), 3, mode="constant")
    rows, columns = np.indices(uncertainty.shape) * stride + np.array(bounds[:2])[:, None, None]
    for annotation in annotations:
        uncertainty[np.hypot(rows - annotation.row, columns - annotation.column) < 8 * stride] = 0
    best = np.unravel_index(np.where(decimated == NO_DATA, -1, uncertainty).argmax(), uncertainty.shape)
    return int(rows[best]), int(columns[best])
