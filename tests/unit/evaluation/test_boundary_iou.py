"""Boundary IoU."""

import numpy as np

from gmb.classes import NO_DATA
from gmb.evaluation.boundary_iou import BOUNDARY_RADIUS, count_boundary_pixels, extract_boundaries


def test_boundary_iou_of_edge_shifted_by_four_pixels():
    columns = np.indices((10, 100))[1]
    valid_mask = np.ones((10, 100), bool)
    true, predicted = (extract_boundaries((columns >= edge).astype(np.uint8), valid_mask) for edge in (50, 54))
    intersection, union = count_boundary_pixels(true, predicted, 2)
    assert (intersection / union).tolist() == [(BOUNDARY_RADIUS - 4) / (BOUNDARY_RADIUS + 4)] * 2


def test_ignored_pixels_form_no_boundary():
    classes = np.ones((9, 9), np.uint8)
    classes[4, 4] = NO_DATA
    np.testing.assert_array_equal(extract_boundaries(classes, classes != NO_DATA), NO_DATA)
