"""Measure the accuracy lost to bfloat16 and window seams on FLAIR: `python -m benchmarks.accuracy MODEL...`."""

import sys
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import FLAIR_DIRECTORY, print_table
from gmb.classes import NO_DATA
from gmb.config import DeviceConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.inference.backends.base import open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.inference.windows import WindowLayout
from gmb.tables import Cell

SEAM_RADIUS = 8
"""Pixels within this distance of a window's edge are part of a seam."""


def compute_seam_mask(layout: WindowLayout) -> NDArray[np.bool_]:
    """Return a mask of the pixels near a window's edge, excluding the scene's border."""
    edges = np.array(
        [*layout.window_offsets[1:], *(start + layout.window_size for start in layout.window_offsets[:-1])]
    )
    return np.asarray((np.abs(np.arange(layout.resampled_length)[:, None] + 0.5 - edges) < SEAM_RADIUS).any(axis=1))


def predict_with_shifted_windows(
    predictor: SlidingWindowPredictor,
) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.uint8]]]:
    """For each axis, yield the seam mask and a prediction whose windows are centered on those seams.

    The same pixels are scored in both predictions, because other pixels would differ in content.
    """
    for name, broadcast_index in (("row_layout", np.s_[:, None]), ("column_layout", np.s_[None, :])):
        layout = getattr(predictor, name)
        shifted_predictor = copy(predictor)
        if shifted_offsets := tuple((first + second) // 8 * 4 for first, second in pairwise(layout.window_offsets)):
            setattr(shifted_predictor, name, replace(layout, window_offsets=shifted_offsets))
            yield compute_seam_mask(layout)[broadcast_index], shifted_predictor.predict_classes()


def measure_accuracy(model: str, dataset: SegmentationDataset) -> dict[str, Cell]:
    default_backend = open_backend(model)
    float32_backend = open_backend(model, DeviceConfig(precision="float32"))
    counts: Counter[str] = Counter()

    def count_matches(name: str, is_match: NDArray) -> None:
        counts.update({name: int(is_match.sum()), f"all {name}": is_match.size})

    for sample in dataset.get_split("val"):
        predictor = SlidingWindowPredictor(sample.scene, default_backend)
        labels = dataset.read_labels(sample, sample.bounds)
        classes = predictor.predict_classes()
        count_matches(
            "equal to float32", classes == SlidingWindowPredictor(sample.scene, float32_backend).predict_classes()
        )
        for seam_mask, centered_classes in predict_with_shifted_windows(predictor):
            count_matches("right near an edge", (classes == labels)[seam_mask & (labels != NO_DATA)])
            count_matches("right at a center", (centered_classes == labels)[seam_mask & (labels != NO_DATA)])
    percentages = {
        f"% {name}": 100 * counts[name] / counts[f"all {name}"] for name in counts if not name.startswith("all")
    }
    return {"model": default_backend.card.display_name, "engine": default_backend.description, **percentages}


if __name__ == "__main__":
    flair = SegmentationDataset(FLAIR_DIRECTORY, "flair")
    print_table("On val", [measure_accuracy(model, flair) for model in sys.argv[1:] or ["greenspace-gmbformer"]])
