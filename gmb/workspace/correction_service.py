"""Interactive few-shot correction ("Teach"): clicks, the viewport and its statistics. Importing this loads torch."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gmb.classes import NO_DATA, build_class_palette
from gmb.correction.annotations import PointAnnotation
from gmb.correction.corrector import FewShotCorrector, find_most_uncertain_pixel
from gmb.errors import CorrectionError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.models.loading import load_model
from gmb.progress import ProgressCallback, ignore_progress
from gmb.rendering.colormaps import build_confidence_palette, render_changed_pixels
from gmb.rendering.layers import ArrayLayer
from gmb.rendering.tiles import Layer
from gmb.workspace.annotation_store import AnnotationStore
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import Workspace

_VIEWPORT_SIZE = 768
"""The side length of the viewport, in the model's resampled pixels."""
_MAX_VIEWPORT_SIZE = 1536
"""The maximum side length of the viewport, in scene pixels."""
_MAX_OPEN_CORRECTORS = 2


@dataclass(frozen=True)
class ViewportPrediction:
    """The prediction of the viewport with the current annotations.

    Attributes:
        grid: The grid of the full scene.
        bounds: The viewport, in scene pixels. The arrays have its shape.
        class_names: The model's classes.
        annotations: The annotations, oldest first.
        base_classes: The class indices without the annotations.
        classes: The class indices with the annotations.
        confidence: The confidence of `classes`, in percent.
        error: Set if the annotations could not be fitted, in which case `classes` equals `base_classes`.
    """

    grid: RasterGrid
    bounds: PixelBounds
    class_names: tuple[str, ...]
    annotations: list[PointAnnotation]
    base_classes: NDArray[np.uint8]
    classes: NDArray[np.uint8]
    confidence: NDArray[np.uint8]
    error: CorrectionError | None

    @property
    def class_fractions(self) -> dict[str, float]:
        """The fraction of the valid pixels in each class, by class name."""
        pixel_counts = np.bincount(self.classes.ravel(), minlength=NO_DATA)[: len(self.class_names)]
        return dict(zip(self.class_names, (pixel_counts / self._count_valid_pixels()).tolist(), strict=True))

    @property
    def changed_fraction(self) -> float:
        """The fraction of the valid pixels whose class the annotations changed."""
        return int(np.count_nonzero(self.classes != self.base_classes)) / self._count_valid_pixels()

    def suggest_pixel(self) -> tuple[int, int]:
        """Return the (row, column) that is most useful to annotate next."""
        return find_most_uncertain_pixel(self.confidence, self.bounds, self.annotations)

    def build_layers(self, output_type: str) -> list[Layer]:
        """Build the overlay for `classes`, `confidence` or `changes`. Any other `output_type` has none."""
        match output_type:
            case "classes":
                rgba = build_class_palette(self.class_names)[self.classes]
            case "confidence":
                rgba = build_confidence_palette()[self.confidence]
            case "changes":
                rgba = render_changed_pixels(self.base_classes, self.classes)
            case _:
                return []
        return [ArrayLayer(self.grid, self.bounds, rgba)]

    def _count_valid_pixels(self) -> int:
        return max(1, int(np.count_nonzero(self.classes != NO_DATA)))


class CorrectionService:
    """The correction of one model on one scene. Only the viewport is predicted, so that a click is fast."""

    def __init__(self, workspace: Workspace, prediction_store: PredictionStore, corrector: FewShotCorrector) -> None:
        self._workspace = workspace
        self._prediction_store = prediction_store
        self.corrector = corrector
        self.annotation_store = AnnotationStore(prediction_store)

    @classmethod
    def from_prediction_store(
        cls, workspace: Workspace, prediction_store: PredictionStore, progress: ProgressCallback = ignore_progress
    ) -> Self:
        """Create the service with a corrector that the workspace caches, with the windows that it has encoded."""
        predictor = prediction_store.predictor

        def create_corrector() -> FewShotCorrector:
            model = load_model(prediction_store.model_entry.source_paths[0], progress)
            return FewShotCorrector(model, predictor.scene, predictor.window_config, progress)

        key = (prediction_store.directory, predictor.scene)
        corrector = workspace.resources.get_or_create("corrector", key, create_corrector, max_size=_MAX_OPEN_CORRECTORS)
        return cls(workspace, prediction_store, corrector)

    def get_viewport(self) -> PixelBounds:
        row, column = self._get_viewport_center()
        return self._prediction_store.get_centered_bounds(row, column, _VIEWPORT_SIZE, _MAX_VIEWPORT_SIZE)

    def handle_click(self, point: tuple[float, float], class_index: int) -> None:
        """Annotate the (row, column) `point` if it is in the viewport, or else move the viewport there.

        A point outside the scene is ignored.

        Raises:
            CorrectionError: If the annotation cannot be fitted. It is not stored.
        """
        row, column = map(math.floor, point)
        pixel = PixelBounds(row, column, row + 1, column + 1)
        if pixel.intersect(self.get_viewport()):
            annotation = PointAnnotation(row, column, class_index)
            self.corrector.fit_head([*self.annotation_store.point_annotations, annotation])
            self.annotation_store.add_annotation(annotation)
            self.annotation_store.set_view_center(*self._get_viewport_center())
        elif pixel.intersect(self._prediction_store.scene_bounds):
            self.annotation_store.set_view_center(row, column)

    def predict_viewport(self, progress: ProgressCallback = ignore_progress) -> ViewportPrediction:
        bounds = self.get_viewport()
        annotations = self.annotation_store.point_annotations
        fit_error = None
        try:
            predictor = self.corrector.create_predictor(annotations, progress)
        except CorrectionError as error:  # the scene or its settings changed after the annotations were stored
            fit_error = error.with_traceback(None)  # the traceback would form a reference cycle with this frame
            predictor = self.corrector.base_predictor
        layers = predictor.predict_layers(bounds, ("classes", "confidence"), progress)
        return ViewportPrediction(
            grid=self.corrector.scene.grid,
            bounds=bounds,
            class_names=self._prediction_store.predictor.card.classes,
            annotations=annotations,
            base_classes=self.corrector.predict_base_classes(bounds),
            classes=layers["classes"],
            confidence=layers["confidence"],
            error=fit_error,
        )

    def save_model(self) -> CatalogEntry:
        """Add the corrected model to the model catalog."""
        model = self.corrector.build_corrected_model(self.annotation_store.point_annotations)
        store = self._prediction_store
        return self._workspace.add_model(model, f"{store.model_entry.name}, taught on {store.scene_entry.name}")

    def _get_viewport_center(self) -> tuple[int, int]:
        """Return the stored center, or else that of the latest prediction, or else that of the scene."""
        if center := self.annotation_store.view_center:
            return center
        if latest_prediction := self._prediction_store.get_latest_prediction():
            top, left, bottom, right = latest_prediction.pixel_bounds
            return (top + bottom) // 2, (left + right) // 2
        return self._prediction_store.predictor.scene.find_center_pixel()
