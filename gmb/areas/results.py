"""Area results: bias-corrected if the reference sample is large enough, and raw pixel counts otherwise."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.areas.estimators import ErrorMatrix, Estimate
from gmb.areas.zonal_statistics import NET_CHANGE, VEGETATION_COVER, ZonalStatistics
from gmb.areas.zone_estimates import build_zone_estimators
from gmb.areas.zone_result import SQUARE_METERS_PER_HECTARE, Unit, ZoneResult, to_percent
from gmb.areas.zones import Zones
from gmb.errors import AreaError
from gmb.tables import Cell, Table

_PRIMARY_KEY_PREFIXES = {VEGETATION_COVER: "vegetation", NET_CHANGE: "net_change"}


class AreaReport:
    """The area of each class and indicator in each zone, as records and as tables."""

    def __init__(self, zonal_statistics: ZonalStatistics, reference_sample: ReferenceSample | None = None) -> None:
        self.zonal_statistics = zonal_statistics
        self.reference_sample = reference_sample or zonal_statistics.create_empty_sample()
        if self.reference_sample.map_digest != zonal_statistics.create_empty_sample().map_digest:
            raise AreaError("The check's points were drawn on another map, or with another minimum patch area or date.")
        self.has_pixel_size = zonal_statistics.raster_info.pixel_size is not None
        self._points = self.reference_sample.get_labeled_points()
        zone_indices = np.zeros(self._points.shape[1], int)
        self.map_error_matrix = self._build_error_matrices(
            zone_indices, self._points, zonal_statistics.area_sums.blocks.sum(axis=0, keepdims=True)
        )[0]
        self.zone_results = self._build_zone_results(zonal_statistics.zones, 0)
        self.total_result = self._build_zone_results(zonal_statistics.total_zone, -1)[0]
        self.is_corrected = self.total_result.error_matrix.has_enough_points
        if self.is_corrected:
            estimators = build_zone_estimators(
                [zone.error_matrix for zone in self.zone_results], self.total_result.error_matrix
            )
            pairs = zip(self.zone_results, estimators, strict=True)
            self.zone_results = [replace(zone, estimator=estimator) for zone, estimator in pairs]
            self.total_result = replace(self.total_result, estimator=self.total_result.error_matrix)

    def records(self) -> list[dict[str, Cell]]:
        """Return a record per zone and class. Sums of classes are extra keys, so that the records add up."""
        total_fields = self._get_primary_fields(self.total_result, "all_zones_")
        records = []
        for zone in self.zone_results:
            zone_fields = {
                "number": zone.zone_number,
                "basis": zone.describe_estimation(),
                "mapped_share": zone.mapped_fraction,
                "mapped_hectares": zone.mapped_hectares,
                **self._get_primary_fields(zone),
                **total_fields,
            }
            for name in self.zonal_statistics.raster_info.classes:
                class_fields = zone.compute_statistics(self.zonal_statistics.indicators[name]).to_record_fields()
                records.append({"zone": zone.name, "class": name, **class_fields, **zone_fields})
        return records

    def _get_primary_fields(self, zone: ZoneResult, prefix: str = "") -> dict[str, float | None]:
        name = self.zonal_statistics.primary_indicator
        if name not in _PRIMARY_KEY_PREFIXES:
            return {}
        statistics = zone.compute_statistics(self.zonal_statistics.indicators[name])
        return statistics.to_record_fields(f"{prefix}{_PRIMARY_KEY_PREFIXES[name]}_")

    @cached_property
    def zone_table(self) -> Table:
        """A row for each zone, in the file's order. Columns that do not apply are omitted."""
        return Table([self._build_zone_row(zone) for zone in self.zone_results])

    @property
    def has_zones(self) -> bool:
        """Whether per-zone results add information to the total."""
        return len(self.zone_results) > 1 or self.zonal_statistics.config.zones is not None

    def build_indicator_table(self, indicator: str) -> Table:
        """Select the columns of `zone_table` for one indicator."""
        others = (name for name in self.zonal_statistics.indicators if name != indicator)
        return self.zone_table.drop_columns(
            *(format_column_name(name, unit) for name in others for unit in self.column_units)
        )

    def get_zone_values(self, indicator: str, unit: Unit) -> list[float | None]:
        """Return one column of `zone_table`. `unit` is one of `column_units`."""
        return self.zone_table.get_numeric_column(format_column_name(indicator, unit))

    def build_summary_table(self) -> Table:
        """Build a table with a row per indicator, for all zones together."""
        units = [unit for unit in self.column_units if unit is not Unit.PER_RESIDENT]
        rows: list[dict[str, Cell]] = []
        for name, class_weights in self.zonal_statistics.indicators.items():
            values = self.total_result.compute_statistics(class_weights).to_values_by_unit()
            rows.append({"class": name, **{unit.value: values[unit] for unit in units}})
        return Table(rows)

    def build_accuracy_table(self) -> Table | None:
        """Build the accuracy table of the full map, in percent. Return None if the sample is too small."""
        if not self.map_error_matrix.has_enough_points:
            return None
        matrix = self.map_error_matrix
        overall = matrix.estimate_overall_accuracy()
        rows = [
            _build_accuracy_row(
                name,
                int(matrix.point_counts[index].sum()),
                matrix.estimate_users_accuracy(index),
                matrix.estimate_producers_accuracy(index),
            )
            for index, name in enumerate(self.zonal_statistics.raster_info.classes)
        ]
        return Table([*rows, _build_accuracy_row("overall", int(matrix.point_counts.sum()), overall, overall)])

    def estimate_additional_points(self, zone: ZoneResult, margin_fraction: float) -> int:
        """Estimate how many more points on the full map give `zone` the requested margin of error.

        Args:
            zone: One of `zone_results`, or `total_result`.
            margin_fraction: The margin of the primary indicator, as a fraction of the zone's mapped area.
        """
        if not zone.mapped_area or not self.map_error_matrix.has_enough_points:
            return 0
        labeled_count = len(self.reference_sample.labels)
        if zone.error_matrix.has_enough_points:
            matrix = zone.error_matrix
            zone_point_fraction = matrix.point_counts.sum() / labeled_count
            min_count = 0
        else:  # assume the error rates of the full map
            matrix = self.map_error_matrix
            zone_point_fraction = zone.mapped_area / matrix.mapped_areas.sum()
            min_count = 1
        class_weights = self.zonal_statistics.indicators[self.zonal_statistics.primary_indicator]
        sample_size = matrix.estimate_sample_size(class_weights, margin_fraction * matrix.mapped_areas.sum())
        return max(min_count, math.ceil(sample_size / zone_point_fraction) - labeled_count)

    def _build_error_matrices(self, zone_indices: NDArray, points: NDArray, mapped_areas: NDArray) -> list[ErrorMatrix]:
        """Build an error matrix per row of `mapped_areas`. `zone_indices` gives the row of each point."""
        counts = np.zeros((*mapped_areas.shape, mapped_areas.shape[1] + 1), np.int32)
        np.add.at(counts, (zone_indices, points[2], points[3]), 1)
        return [
            ErrorMatrix(zone_counts[:, :-1], areas, zone_counts[:, -1].sum())
            for zone_counts, areas in zip(counts, mapped_areas, strict=True)
        ]

    def _build_zone_results(self, zones: Zones, first_index: int) -> list[ZoneResult]:
        """Build the raw results of `zones`, whose rows in `area_sums` start at `first_index`."""
        area_sums = self.zonal_statistics.area_sums
        centers = shapely.points(self._points[1] + 0.5, self._points[0] + 0.5)
        excluded_indices = shapely.STRtree(centers).query(self.zonal_statistics.excluded_shapes, "contains")[1]
        points = np.delete(self._points, excluded_indices, axis=1)
        point_indices, zone_indices = zones.locate_pixels(points[0], points[1])
        mapped_areas = area_sums.zones[first_index:][: len(zones.names)]
        matrices = self._build_error_matrices(zone_indices, points[:, point_indices], mapped_areas)
        return [
            ZoneResult(
                zone_number=index + 1 if first_index == 0 else None,
                name=name,
                error_matrix=matrices[index],
                zone_area=None if zones.areas is None else float(zones.areas[index]),
                excluded_area=float(area_sums.excluded[first_index + index]),
                population=zones.get_population(index),
                has_pixel_size=self.has_pixel_size,
            )
            for index, name in enumerate(zones.names)
        ]

    @cached_property
    def column_units(self) -> list[Unit]:
        """The columns that `zone_table` has for each indicator."""
        is_available = {
            Unit.HECTARES: self.has_pixel_size,
            Unit.HECTARES_MARGIN: self.has_pixel_size and self.is_corrected,
            Unit.PERCENT: True,
            Unit.PERCENT_MARGIN: self.is_corrected,
            Unit.PER_RESIDENT: self.zonal_statistics.zones.populations is not None,
            Unit.RAW_HECTARES: self.has_pixel_size and self.is_corrected,
        }
        return [unit for unit in Unit if is_available[unit]]

    @property
    def ranking_units(self) -> list[Unit]:
        """The `column_units` by which zones can be ranked and colored."""
        return [unit for unit in (Unit.HECTARES, Unit.PERCENT, Unit.PER_RESIDENT) if unit in self.column_units]

    def _build_zone_row(self, zone: ZoneResult) -> dict[str, Cell]:
        zones = self.zonal_statistics.zones
        row: dict[str, Cell] = {"no.": zone.zone_number, "zone": zone.name, "basis": zone.describe_estimation()}
        if self.has_pixel_size:
            row["ha mapped"] = zone.mapped_hectares
        if zones.areas is not None:
            row["% mapped"] = to_percent(zone.mapped_fraction)
        if self.zonal_statistics.config.exclude:
            row["ha excluded"] = zone.excluded_area / SQUARE_METERS_PER_HECTARE
        if zones.populations is not None:
            row["residents"] = None if zone.population is None else round(zone.population)
        for name, class_weights in self.zonal_statistics.indicators.items():
            values = zone.compute_statistics(class_weights).to_values_by_unit()
            row |= {format_column_name(name, unit): values[unit] for unit in self.column_units}
        return row


def format_column_name(indicator: str, unit: Unit) -> str:
    return f"{indicator} ({unit})"


def _build_accuracy_row(
    name: str, point_count: int, users_accuracy: Estimate | None, producers_accuracy: Estimate | None
) -> dict[str, Cell]:
    row: dict[str, Cell] = {"class": name, "points": point_count}
    for prefix, estimate in (("user's", users_accuracy), ("producer's", producers_accuracy)):
        row[f"{prefix} accuracy"] = 100 * estimate.value if estimate else None
        row[f"{prefix} ±"] = 100 * estimate.margin if estimate else None
    return row
