"""Store the point annotations of one model on one scene, in the scene's directory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from affine import Affine
from pydantic import NonNegativeInt

from gmb.correction.annotations import PointAnnotation
from gmb.storage.hashing import compute_short_digest
from gmb.storage.locks import acquire_blocking_lock
from gmb.storage.records import VersionedRecord
from gmb.workspace.prediction_store import PredictionStore


class AnnotationRecord(VersionedRecord):
    """Annotations in scene coordinates, which stay valid when a file is added to a mosaic."""

    examples: tuple[tuple[float, float, NonNegativeInt], ...] = ()
    """The (x, y, class index) of each annotation, oldest first."""
    middle: tuple[float, float] | None = None
    """The (x, y) center of the viewport."""

    @classmethod
    def _recover(cls, values: dict[str, Any]) -> Self:
        return cls(examples=tuple(row for row in values.get("examples", ()) if len(row) == 3))


def get_annotations_path(scene_directory: Path, model_id: str, class_names: tuple[str, ...]) -> Path:
    # Keyed by model_id, not by the weights, so that annotations survive a run's next checkpoint.
    return scene_directory / "examples" / f"{compute_short_digest(model_id, class_names)}.json"


class AnnotationStore:
    """The annotations of one model on one scene. Each change rereads the file, so concurrent tabs lose no edits."""

    def __init__(self, store: PredictionStore) -> None:
        grid = store.predictor.scene.grid
        self._transform = grid.transform if grid.has_transform else Affine.identity()
        self._path = get_annotations_path(
            store.scene_entry.directory, store.model_entry.id, store.predictor.card.classes
        )

    @property
    def point_annotations(self) -> list[PointAnnotation]:
        return [
            PointAnnotation(*self._to_pixel(x, y), class_index) for x, y, class_index in self._load_record().examples
        ]

    @property
    def view_center(self) -> tuple[int, int] | None:
        center = self._load_record().middle
        return self._to_pixel(*center) if center else None

    def describe_recovery(self) -> str | None:
        return AnnotationRecord.describe_recovery(self._path)

    def add_annotation(self, annotation: PointAnnotation) -> None:
        with self._edit_record() as fields:
            fields["examples"] += (
                (*self._to_scene_coordinates(annotation.row, annotation.column), annotation.class_index),
            )

    def remove_annotation(self, annotation: PointAnnotation) -> None:
        """Remove the most recent annotation that equals `annotation`."""
        with self._edit_record() as fields:
            if indices := [index for index, stored in enumerate(self.point_annotations) if stored == annotation]:
                fields["examples"] = fields["examples"][: indices[-1]] + fields["examples"][indices[-1] + 1 :]

    def set_view_center(self, row: int, column: int) -> None:
        with self._edit_record() as fields:
            fields["middle"] = self._to_scene_coordinates(row, column)

    def _to_scene_coordinates(self, row: int, column: int) -> tuple[float, float]:
        x, y = self._transform @ (column + 0.5, row + 0.5)
        return x, y

    def _to_pixel(self, x: float, y: float) -> tuple[int, int]:
        column, row = ~self._transform @ (x, y)
        return math.floor(row), math.floor(column)

    def _load_record(self) -> AnnotationRecord:
        return AnnotationRecord.load_or_recover(self._path)

    @contextmanager
    def _edit_record(self) -> Iterator[dict[str, Any]]:
        with acquire_blocking_lock(self._path):
            fields = dict(self._load_record())
            yield fields
            AnnotationRecord.validate_values(fields).save_with_backup(self._path)
