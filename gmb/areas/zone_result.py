"""The result for one zone, and the statistics of one indicator in it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from numpy.typing import NDArray

from gmb.areas.estimators import ErrorMatrix
from gmb.areas.zone_estimates import ZoneEstimator

SQUARE_METERS_PER_HECTARE = 1e4
MIN_MAPPED_FRACTION = 0.98
"""If less of a zone is mapped, its area per resident would be too low, and is omitted."""


class EstimationMethod(StrEnum):
    """How the areas of a zone were obtained."""

    NOT_MAPPED = "not mapped"
    RAW_COUNT = "raw count"
    CORRECTED = "corrected"


class Unit(StrEnum):
    """The columns that a table can have for each indicator, in order. Each value appears in the column name."""

    HECTARES = "ha"
    HECTARES_MARGIN = "± ha"
    PERCENT = "%"
    PERCENT_MARGIN = "± %"
    PER_RESIDENT = "m² per resident"
    RAW_HECTARES = "raw ha"


MARGIN_UNITS = {Unit.HECTARES: Unit.HECTARES_MARGIN, Unit.PERCENT: Unit.PERCENT_MARGIN}


class IndicatorStatistics(NamedTuple):
    """One indicator in one zone. Fractions are relative to the mapped area, and None marks an unavailable value.

    A margin is the half-width of the 95% confidence interval.
    """

    hectares: float | None = None
    fraction: float | None = None
    hectares_margin: float | None = None
    fraction_margin: float | None = None
    raw_hectares: float | None = None
    square_meters_per_resident: float | None = None

    def to_record_fields(self, key_prefix: str = "") -> dict[str, float | None]:
        """Return the values under their keys in `AreaReport.records`."""
        keys = "hectares", "share", "hectares_margin", "share_margin", "raw_hectares", "square_metres_per_resident"
        return {key_prefix + key: value for key, value in zip(keys, self, strict=True)}

    def to_values_by_unit(self) -> dict[Unit, float | None]:
        return {
            Unit.HECTARES: self.hectares,
            Unit.HECTARES_MARGIN: self.hectares_margin,
            Unit.PERCENT: to_percent(self.fraction),
            Unit.PERCENT_MARGIN: to_percent(self.fraction_margin),
            Unit.PER_RESIDENT: self.square_meters_per_resident,
            Unit.RAW_HECTARES: self.raw_hectares,
        }


@dataclass(frozen=True)
class ZoneResult:
    """The result for one zone. Areas are in square meters if `has_pixel_size`, and in pixels otherwise."""

    zone_number: int | None
    """One-based. None for the total."""
    name: str
    error_matrix: ErrorMatrix
    zone_area: float | None
    excluded_area: float
    population: float | None
    has_pixel_size: bool
    estimator: ErrorMatrix | ZoneEstimator | None = None
    """None if the statistics are raw counts."""

    @property
    def display_name(self) -> str:
        return self.name or f"Zone {self.zone_number}"

    @cached_property
    def mapped_area(self) -> float:
        return float(self.error_matrix.mapped_areas.sum())

    @property
    def mapped_hectares(self) -> float | None:
        return self._to_hectares(self.mapped_area)

    @property
    def mapped_fraction(self) -> float | None:
        if not self.zone_area or self.zone_area <= self.excluded_area:
            return None
        return min(1, self.mapped_area / (self.zone_area - self.excluded_area))

    @property
    def estimation_method(self) -> EstimationMethod:
        if not self.mapped_area:
            return EstimationMethod.NOT_MAPPED
        return EstimationMethod.CORRECTED if self.estimator else EstimationMethod.RAW_COUNT

    def describe_estimation(self) -> str:
        """Format `estimation_method` for display, with the sample size of a correction."""
        if self.estimation_method is not EstimationMethod.CORRECTED:
            return self.estimation_method.value
        if isinstance(self.estimator, ZoneEstimator):
            total_count = self.estimator.total_matrix.point_counts.sum()
            return f"corrected by {total_count} points, {self.error_matrix.point_counts.sum()} in the zone"
        assert self.estimator
        return f"corrected by {self.estimator.point_counts.sum()} points"

    def compute_statistics(self, class_weights: NDArray) -> IndicatorStatistics:
        """Compute the statistics of the indicator that `class_weights` defines."""
        if not self.mapped_area:
            return IndicatorStatistics()
        raw_area = float(self.error_matrix.mapped_areas @ class_weights)
        area, margin = self.estimator.estimate_area(class_weights) if self.estimator else (raw_area, None)
        population = self.population if (self.mapped_fraction or 0) >= MIN_MAPPED_FRACTION else None
        return IndicatorStatistics(
            hectares=self._to_hectares(area),
            fraction=area / self.mapped_area,
            hectares_margin=self._to_hectares(margin),
            fraction_margin=None if margin is None else margin / self.mapped_area,
            raw_hectares=self._to_hectares(raw_area),
            square_meters_per_resident=area / population if population else None,
        )

    def _to_hectares(self, area: float | None) -> float | None:
        return area / SQUARE_METERS_PER_HECTARE if area is not None and self.has_pixel_size else None


def to_percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
