"""The stratified estimators of Olofsson et al. (2014), Remote Sensing of Environment 148, 42–57."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Z_SCORE_95 = 1.96
MIN_POINTS = 50
"""With fewer points, the coverage of a confidence interval is clearly below 95%."""
MAX_UNDETERMINED_FRACTION = 0.15
"""With a larger fraction of undetermined points, the labeled points do not represent the zone."""
_MIN_STRATUM_POINTS = 2
_MAX_UNSAMPLED_FRACTION = 0.01
"""The limit on a zone's area in unsampled classes. That area is used as mapped, and is added to the margin."""


class Estimate(NamedTuple):
    value: float
    margin: float
    """The half-width of the 95% confidence interval."""


@dataclass(frozen=True)
class ErrorMatrix:
    """A confusion matrix of sample points, with the stratum areas.

    A `class_weights` argument has one weight per class: a row of the identity matrix selects one class, and a sum or a
    difference of rows selects a combination, such as vegetation cover or net change.
    """

    point_counts: NDArray
    """Point counts by predicted class (rows) and true class (columns)."""
    mapped_areas: NDArray
    """The area of each class on the map."""
    undetermined_count: int = 0
    """The number of points whose true class could not be determined."""

    @property
    def has_enough_points(self) -> bool:
        unsampled_area = self.mapped_areas[~self.is_sampled].sum()
        labeled_count = self.point_counts.sum()
        return bool(
            labeled_count >= MIN_POINTS
            and self.undetermined_count <= MAX_UNDETERMINED_FRACTION * (labeled_count + self.undetermined_count)
            and unsampled_area < _MAX_UNSAMPLED_FRACTION * self.mapped_areas.sum()
        )

    def compute_standard_error(self, class_weights: NDArray) -> float:
        """Compute the standard error of the area (equation 10)."""
        return math.sqrt(
            self.mapped_areas**2 @ (self._compute_point_variances(class_weights) / self._degrees_of_freedom)
        )

    def estimate_area(self, class_weights: NDArray) -> Estimate:
        """Estimate the area (equations 9 and 11), with the variances of `compute_variances`."""
        margin = (
            Z_SCORE_95 * math.sqrt(self.mapped_areas**2 @ self.compute_variances(class_weights))
            + self.mapped_areas[~self.is_sampled].sum()
        )
        return Estimate(float(self.mapped_areas @ self.class_fractions @ class_weights), float(margin))

    def compute_variances(self, class_weights: NDArray) -> NDArray:
        """Compute the variance of each stratum's mean, widened where its points all agree.

        The paper gives such a stratum zero variance, so the interval of a rare class misses in half of all samples.
        Here it is treated as if half a point had differed.
        """
        point_variances = self._compute_point_variances(class_weights)
        is_unanimous = self.is_sampled & (point_variances < 1e-12)
        return np.asarray((point_variances + 0.5 * is_unanimous / self._degrees_of_freedom) / self._degrees_of_freedom)

    def estimate_overall_accuracy(self) -> Estimate:
        """Estimate the overall accuracy (equations 1 and 5)."""
        weights = self.mapped_areas / self.mapped_areas.sum()
        stratum_accuracies = self.class_fractions.diagonal()
        return Estimate(
            float(weights @ stratum_accuracies),
            Z_SCORE_95 * math.sqrt(weights**2 @ self._fraction_variances.diagonal()),
        )

    def estimate_users_accuracy(self, class_index: int) -> Estimate | None:
        """Estimate the user's accuracy, or precision (equations 2 and 6)."""
        if not self.is_sampled[class_index]:
            return None
        return Estimate(
            float(self.class_fractions[class_index, class_index]),
            Z_SCORE_95 * math.sqrt(self._fraction_variances[class_index, class_index]),
        )

    def estimate_producers_accuracy(self, class_index: int) -> Estimate | None:
        """Estimate the producer's accuracy, or recall (equations 3 and 7)."""
        true_area = self.mapped_areas @ self.class_fractions[:, class_index]
        if not self.point_counts[:, class_index].any() or not true_area:
            return None
        accuracy = float(self.mapped_areas[class_index] * self.class_fractions[class_index, class_index] / true_area)
        factors = np.where(np.arange(len(self.mapped_areas)) == class_index, 1 - accuracy, accuracy)
        return Estimate(
            accuracy,
            float(
                Z_SCORE_95
                * math.sqrt((self.mapped_areas * factors) ** 2 @ self._fraction_variances[:, class_index])
                / true_area
            ),
        )

    def estimate_sample_size(self, class_weights: NDArray, margin: float) -> int:
        """Estimate the sample size that gives `margin`, with the current allocation of points to strata."""
        return max(
            MIN_POINTS, math.ceil(self.point_counts.sum() * (self.estimate_area(class_weights).margin / margin) ** 2)
        )

    def _compute_point_variances(self, class_weights: NDArray) -> NDArray:
        return np.asarray(
            (self.class_fractions @ class_weights**2 - (self.class_fractions @ class_weights) ** 2).clip(0)
        )

    @property
    def is_sampled(self) -> NDArray:
        return np.asarray(self.point_counts.sum(axis=1) >= _MIN_STRATUM_POINTS)

    @property
    def class_fractions(self) -> NDArray:
        """(strata, classes): the fraction of each true class in each predicted class."""
        fractions = self.point_counts / self.point_counts.sum(axis=1, keepdims=True).clip(1)
        return np.where(self.is_sampled[:, None], fractions, np.eye(len(self.mapped_areas)))

    @property
    def _degrees_of_freedom(self) -> NDArray:
        return np.asarray((self.point_counts.sum(axis=1) - 1).clip(1))

    @property
    def _fraction_variances(self) -> NDArray:
        return np.asarray(self.class_fractions * (1 - self.class_fractions) / self._degrees_of_freedom[:, None])
