"""Corrected areas for every zone, which add up to the total's however few points each zone has.

In each stratum (a class of the map), a zone's true class fractions are the mean of a Dirichlet posterior: its own
points, plus a prior with the total's fractions. The zones are then raked to the total's estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gmb.areas.estimators import MAX_UNDETERMINED_FRACTION, Z_SCORE_95, ErrorMatrix, Estimate

PRIOR_POINTS = 2
"""The weight of the total's fractions in each stratum of a zone. It is low, because errors cluster in space."""
_MAX_OVERLAP = 0.01
"""Zones that overlap by more than this fraction of the total have no sum to match."""
_MAX_RAKING_ITERATIONS = 2000
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ZoneEstimator:
    error_matrix: ErrorMatrix
    """The zone's own points and mapped areas."""
    total_matrix: ErrorMatrix
    class_fractions: NDArray
    """(strata, classes): the true classes in each stratum, before raking."""
    corrected_areas: NDArray
    """(classes,): the corrected areas, after raking."""

    def estimate_area(self, class_weights: NDArray) -> Estimate:
        """Estimate the area of the classes with the weights `class_weights`.

        The squared error is the sum of the posterior variance, the sampling variance of the prior, and the square of
        the raking adjustment.
        """
        mapped_areas = self.error_matrix.mapped_areas
        point_counts = self.error_matrix.point_counts.sum(axis=1)
        if self.error_matrix.undetermined_count > MAX_UNDETERMINED_FRACTION * (
            point_counts.sum() + self.error_matrix.undetermined_count
        ):
            point_counts = np.zeros_like(point_counts)  # the labelled points do not represent the zone
        weights = point_counts + PRIOR_POINTS
        point_variances = self.class_fractions @ class_weights**2 - (self.class_fractions @ class_weights) ** 2
        point_variances = np.maximum(
            point_variances, 0.5 * point_counts / weights**2
        )  # half a point differs, if all agree
        variances = point_variances / (weights + 1) + (
            PRIOR_POINTS / weights
        ) ** 2 * self.total_matrix.compute_variances(class_weights)
        is_sampled = self.total_matrix.is_sampled
        value = self.corrected_areas @ class_weights
        adjustment = value - mapped_areas @ self.class_fractions @ class_weights
        squared_error = (mapped_areas**2 * variances)[is_sampled].sum() + adjustment**2
        return Estimate(float(value), float(Z_SCORE_95 * np.sqrt(squared_error) + mapped_areas[~is_sampled].sum()))


def build_zone_estimators(
    zone_matrices: Sequence[ErrorMatrix], total_matrix: ErrorMatrix
) -> list[ErrorMatrix | ZoneEstimator]:
    """Build an estimator for each zone. `total_matrix` describes their union, and serves a zone that covers it."""
    mapped_areas = np.array([zone.mapped_areas for zone in zone_matrices])
    counts = np.array([zone.point_counts for zone in zone_matrices]) * total_matrix.is_sampled[:, None]
    fractions = (counts + PRIOR_POINTS * total_matrix.class_fractions) / (
        counts.sum(axis=2, keepdims=True) + PRIOR_POINTS
    )
    areas = mapped_areas[:, :, None] * fractions
    total_area = total_matrix.mapped_areas.sum()
    is_part = mapped_areas.sum(axis=1) < total_area * (1 - _TOLERANCE)
    if abs(mapped_areas[is_part].sum() - total_area) <= _MAX_OVERLAP * total_area:
        for stratum, stratum_fractions in enumerate(total_matrix.class_fractions):
            areas[is_part, stratum] = _rake_areas(areas[is_part, stratum], stratum_fractions)
    return [
        ZoneEstimator(zone, total_matrix, fractions[index], areas[index].sum(axis=0))
        if is_part[index]
        else total_matrix
        for index, zone in enumerate(zone_matrices)
    ]


def _rake_areas(areas: NDArray, fractions: NDArray) -> NDArray:
    """Scale (zones, classes) by iterative proportional fitting: rows keep their sums, and columns get `fractions`."""
    row_sums = areas.sum(axis=1, keepdims=True)
    column_sums = fractions * row_sums.sum()
    for _ in range(_MAX_RAKING_ITERATIONS):
        if np.allclose(areas.sum(axis=0), column_sums, rtol=_TOLERANCE, atol=0):
            break
        areas = areas * _divide_or_zero(column_sums, areas.sum(axis=0))
        areas = areas * _divide_or_zero(row_sums, areas.sum(axis=1, keepdims=True))
    return areas


def _divide_or_zero(numerator: NDArray, denominator: NDArray) -> NDArray:
    return np.asarray(np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0))
