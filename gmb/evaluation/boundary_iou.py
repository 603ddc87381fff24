"""Boundary IoU (Cheng et al., 2021): the IoU of the pixels near a class boundary."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gmb.classes import NO_DATA

BOUNDARY_RADIUS = 14
"""In pixels: the paper's 2% of the diagonal, for a 512 × 512 patch."""


def extract_boundaries(classes: NDArray[np.uint8], valid_mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Set pixels farther than `BOUNDARY_RADIUS` from another class to `NO_DATA`. Invalid pixels form no boundary."""
    lowest = ndimage.minimum_filter(np.where(valid_mask, classes, np.uint8(NO_DATA)), 2 * BOUNDARY_RADIUS + 1)
    highest = ndimage.maximum_filter(classes * valid_mask, 2 * BOUNDARY_RADIUS + 1)
    return np.where(valid_mask & (lowest < highest), classes, np.uint8(NO_DATA))


def count_boundary_pixels(true: NDArray[np.uint8], predicted: NDArray[np.uint8], class_count: int) -> NDArray[np.int64]:
    """Return the intersection and union of two results of `extract_boundaries`, with shape (2, `class_count`)."""
    intersection, true_counts, predicted_counts = (
        np.bincount(classes[classes != NO_DATA], minlength=class_count)
        for classes in (true[true == predicted], true, predicted)
    )
    return np.array([intersection, true_counts + predicted_counts - intersection])
