"""Evaluate models on imagery outside their training data: `python -m bundling.checks DATA MODEL...`."""

import sys
from pathlib import Path

import numpy as np

from bundling.naip import MIN_VEGETATION_NDVI, load_chips
from gmb.classes import BINARY_CLASSES, NO_DATA
from gmb.config import WindowConfig
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix
from gmb.geo.scene import Scene
from gmb.inference.backends.base import InferenceBackend, open_backend
from gmb.inference.predictor import SlidingWindowPredictor

_TREE_CLASS = 2


def evaluate_long_beach(backend: InferenceBackend, data_directory: Path) -> dict[str, float]:
    """Return scores in percent. Lawn is sunlit vegetation far from every annotated tree."""
    counts = np.zeros((2, 2), np.int64)
    tree_hits = []
    lawn_errors = []
    for chip in load_chips(data_directory / "naip", "long_beach"):
        with Scene(chip.path) as scene:
            classes = SlidingWindowPredictor(scene, backend).predict_classes()
        is_green = np.where(classes == NO_DATA, classes, classes > 0)
        counts += compute_confusion_matrix((chip.ndvi > MIN_VEGETATION_NDVI).astype(np.uint8), is_green, 2)
        tree_hits.append(classes[tuple(chip.tree_positions.T)] == _TREE_CLASS)
        lawn_errors.append(classes[chip.lawn_mask] == _TREE_CLASS)
    miou = SegmentationMetrics.from_confusion_matrix(counts, BINARY_CLASSES).miou
    assert miou is not None
    return {
        "trees found": 100 * np.concatenate(tree_hits).mean(),
        "lawn taken for tree": 100 * np.concatenate(lawn_errors).mean(),
        "green mIoU": miou,
    }


def evaluate_open_sea(backend: InferenceBackend, data_directory: Path) -> float:
    """Return the percentage of an image of open sea that is predicted as vegetation."""
    with Scene(data_directory / "rasters" / "image_webp.tif") as scene:
        classes = SlidingWindowPredictor(scene, backend, WindowConfig()).predict_classes()
    return float(100 * np.mean(classes[classes != NO_DATA] > 0))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        backend = open_backend(name)
        data_directory = Path(sys.argv[1])
        scores = evaluate_long_beach(backend, data_directory) | {
            "sea taken for green": evaluate_open_sea(backend, data_directory)
        }
        print(name, *(f"{key} {value:.1f}" for key, value in scores.items()), sep="; ")
