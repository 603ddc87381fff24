"""Evaluate a model on a split, with the inference code that `gmb predict` uses."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gmb.class_mapping import ClassMapping
from gmb.config import WindowConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.errors import DatasetError, Parameter
from gmb.evaluation.metrics import EvaluationResult, compute_confusion_matrix
from gmb.geo.grid import PixelBounds
from gmb.inference.backends.base import InferenceBackend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.progress import ProgressCallback, ignore_progress


def evaluate_model(
    dataset: SegmentationDataset,
    backend: InferenceBackend,
    split: str = "val",
    window_config: WindowConfig | None = None,
    progress: ProgressCallback = ignore_progress,
) -> EvaluationResult:
    """Compute the model's metrics over all labeled pixels of `split`."""
    mapping = map_dataset_classes(dataset, backend.card.classes)
    counts = np.zeros((len(mapping.classes),) * 2, np.int64)
    for sample, bounds, predictions in iter_predictions(dataset.get_split(split), backend, window_config, progress):
        counts += compute_mapped_confusion_matrix(dataset.read_labels(sample, bounds), predictions, mapping)
    if not counts.any():
        raise DatasetError(f"The {split} split of {dataset.root} has no labeled pixel with data.")
    return EvaluationResult.from_confusion_matrix(
        counts, mapping.classes, model_name=backend.card.display_name, split=split
    )


def iter_predictions(
    samples: Sequence[Sample],
    backend: InferenceBackend,
    window_config: WindowConfig | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[tuple[Sample, PixelBounds, NDArray[np.uint8]]]:
    """Yield the predicted classes block by block, so that memory use does not grow with the scene size."""
    total = sum(math.prod(sample.bounds.shape) for sample in samples)
    done = 0
    for sample in samples:
        predictor = SlidingWindowPredictor(sample.scene, backend, window_config)
        for bounds, layers, _ in predictor.predict_blocks(predictor.list_blocks(sample.bounds)):
            if layers:
                yield sample, bounds, layers["classes"][0]
            done += math.prod(bounds.shape)
            progress("Scoring", done, total)


def map_dataset_classes(dataset: SegmentationDataset, model_classes: Sequence[str]) -> ClassMapping:
    """Map the dataset's classes and the model's, in that order, to the classes that can be evaluated."""
    mapping = ClassMapping.from_names(dataset.class_names, model_classes)
    if mapping is None:
        raise DatasetError(
            t"The labels have the classes {', '.join(dataset.class_names)}, and the model has "
            t"{', '.join(model_classes)}. Assign the model's class names with {Parameter('labels')}, "
            t"such as background=0,tree=1+2."
        )
    return mapping


def compute_mapped_confusion_matrix(labels: NDArray, predictions: NDArray, mapping: ClassMapping) -> NDArray[np.int64]:
    """Return the confusion matrix in the common classes of a mapping from `map_dataset_classes`."""
    label_lookup, prediction_lookup = mapping.lookup_tables
    return compute_confusion_matrix(label_lookup[labels], prediction_lookup[predictions], len(mapping.classes))
