"""Build zones from the full extent, one shape, a square grid, or the polygons of a file."""

import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from numpy.typing import NDArray

from gmb.areas.config import ZoneConfig
from gmb.areas.raster_info import ClassRasterInfo
from gmb.errors import AreaError, Parameter, VectorError, format_list
from gmb.geo.antimeridian import get_x_period, shift_into_range, shift_onto_grid, unwrap_shapes
from gmb.geo.grid import RasterGrid
from gmb.geo.vector_io import read_shapes
from gmb.number_parsing import parse_number

if TYPE_CHECKING:
    from geopandas import GeoDataFrame, GeoSeries

logger = logging.getLogger(__name__)

FULL_EXTENT_NAME = "Whole map"
MAX_ZONES = 100_000
NAME_FIELDS = ("name", "nom", "naam", "nombre", "nome", "zone", "district")
POPULATION_FIELDS = ("population", "pop", "residents", "inhabitants")
NO_FIELD = "none"
_EQUAL_AREA_CRS = "EPSG:6933"
_MAX_EDGE_LENGTH = 200
"""Meters. Edges are densified, because a straight edge in one CRS is curved in another."""
_MAX_CLIPPED_EXTENT = 3e6
"""Meters. The outline of a larger map is unreliable in a local projection."""


@dataclass(frozen=True)
class Zones:
    names: list[str]
    shapes: NDArray
    """In the map's pixel coordinates, clipped to its surroundings."""
    areas: NDArray | None = None
    """Square meters, including parts outside the map. None unless the zones come from a file."""
    populations: NDArray | None = None
    """NaN where the population is unknown."""
    source_geometries: GeoSeries | None = None
    """Unclipped, in the file's CRS."""

    def get_population(self, index: int) -> float | None:
        if self.populations is None or np.isnan(self.populations[index]):
            return None
        return float(self.populations[index])

    def locate_pixels(self, rows: NDArray, columns: NDArray) -> NDArray:
        """Return (2, N) pairs of a pixel index and the index of a zone that contains that pixel's center."""
        centers = shapely.points(np.add(columns, 0.5), np.add(rows, 0.5))
        return np.asarray(shapely.STRtree(centers).query(self.shapes, "contains")[::-1])


def build_zones(config: ZoneConfig, raster_info: ClassRasterInfo) -> Zones:
    if config.zones:
        return _read_zones(config.zones, config, raster_info)
    if config.grid:
        return _build_grid_zones(config.grid, raster_info)
    if config.shape is None:
        return Zones([FULL_EXTENT_NAME], np.array([get_extent_polygon(raster_info.grid)]))
    shape = shapely.from_wkt(config.shape, on_invalid="ignore")
    if (
        shape is None
        or not np.isfinite(shape.bounds).all()
        or not (shape := _to_valid_polygons(np.array([shape])))[0].area
    ):
        raise AreaError(
            "The shape encloses nothing. It is written as POLYGON((x y, x y, x y, …)), ending at its start."
        )
    shape = _to_valid_polygons(shift_onto_grid(shape, raster_info.grid))
    return Zones(["Drawn shape"], raster_info.grid.to_pixel_geometries(shape))


def to_polygon_wkt(corners: list[tuple[float, float]], grid: RasterGrid) -> str:
    """Convert (row, column) corners to WKT in map coordinates, for `ZoneConfig.shape`."""
    return str(grid.to_map_geometries(np.array([shapely.Polygon(np.fliplr(corners))]))[0].wkt)


def read_exclusions(path: Path, layer: str | None, raster_info: ClassRasterInfo) -> NDArray:
    """Read the polygons of one file into the map's pixel coordinates."""
    features = _read_polygons(path, layer, raster_info, allow_lines=False)
    return _project_onto_grid(features.geometry, raster_info.grid)


def get_extent_polygon(grid: RasterGrid) -> shapely.Polygon:
    return shapely.box(0, 0, grid.width, grid.height)


def find_field(fields: list[str], default_names: tuple[str, ...]) -> str | None:
    return next((field for name in default_names for field in fields if field.strip().casefold() == name), None)


def _build_grid_zones(cell_size: float, raster_info: ClassRasterInfo) -> Zones:
    if raster_info.pixel_size is None:
        raise AreaError(t"{raster_info.path} has no coordinates, so a grid in metres needs {Parameter('pixel_size')}.")
    cell_height, cell_width = (cell_size / size for size in raster_info.pixel_size)
    # A sliver that results only from the projection's scale factor is merged into the last cell.
    row_count = max(1, math.ceil(raster_info.grid.height / cell_height * 0.998))
    column_count = max(1, math.ceil(raster_info.grid.width / cell_width * 0.998))
    zone_count = row_count * column_count
    if zone_count > MAX_ZONES:
        raise AreaError(f"Squares of {cell_size:g} m make {zone_count:,} zones, and the limit is {MAX_ZONES:,}.")
    rows, columns = np.indices((row_count, column_count)).reshape(2, -1)
    ys = np.r_[np.arange(row_count) * cell_height, raster_info.grid.height]
    xs = np.r_[np.arange(column_count) * cell_width, raster_info.grid.width]
    names = [f"Row {row + 1}, column {column + 1}" for row, column in zip(rows, columns, strict=True)]
    return Zones(names, shapely.box(xs[columns], ys[rows], xs[columns + 1], ys[rows + 1]))


def _read_zones(path: Path, config: ZoneConfig, raster_info: ClassRasterInfo) -> Zones:
    features = _read_polygons(path, config.layer, raster_info, feature_limit=MAX_ZONES)
    names = _read_field(features, config.name_field, NAME_FIELDS, path)
    populations = _read_field(features, config.population_field, POPULATION_FIELDS, path)
    return Zones(
        [f"Zone {number}" for number in features.index] if names is None else list(map(_format_name, names)),
        _project_onto_grid(features.geometry, raster_info.grid),
        _measure_areas(features.geometry),
        None if populations is None else _parse_populations(populations, path),
        features.geometry,
    )


def _read_polygons(
    path: Path,
    layer: str | None,
    raster_info: ClassRasterInfo,
    *,
    feature_limit: int | None = None,
    allow_lines: bool = True,
) -> GeoDataFrame:
    if not raster_info.grid.is_georeferenced:
        raise AreaError(f"{raster_info.path} has no coordinates, so the polygons of {path} cannot be located on it.")
    features = read_shapes(path, layer, feature_limit)
    lines = features.index[(shapely.get_dimensions(features.geometry.to_numpy()) == 1) & ~features.is_empty]
    features = features.set_geometry(_to_valid_polygons(features.geometry.to_numpy()), crs=features.crs)
    if features.is_empty.all():
        raise VectorError(f"{path} holds no polygons.")
    if len(lines) and not allow_lines:
        raise VectorError(f"Feature {lines[0]} of {path} is a line, and has no area. Make it a polygon, or remove it.")
    if features.is_empty.any():
        logger.warning("Features of %s that have no area: %s.", path, format_list(features.index[features.is_empty]))
    return features


def _to_valid_polygons(shapes: NDArray) -> NDArray:
    """Repair invalid shapes, and drop points and lines. A shape without area becomes empty."""
    shapes = np.where(shapely.is_missing(shapes), shapely.Polygon(), shapes)
    is_invalid = ~shapely.is_valid(shapes)
    shapes[is_invalid] = shapely.make_valid(shapes[is_invalid], method="structure", keep_collapsed=False)
    is_not_polygon = ~np.isin(
        shapely.get_type_id(shapes), (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
    )
    shapes[is_not_polygon] = shapely.buffer(shapes[is_not_polygon], 0)
    return shapes


def _project_onto_grid(shapes: GeoSeries, grid: RasterGrid) -> NDArray:
    """Reproject to pixel coordinates. Clip first, because most projections are undefined far from the map."""
    clipped = _clip_to_surroundings(shapes, grid)
    left, bottom, right, top = np.nan_to_num(clipped.total_bounds)
    # One extent for all, so that neighbors get the same vertices on a shared edge, and still tile.
    geometries = _reproject(clipped, grid.crs, max(right - left, top - bottom))
    geometries[~np.isfinite(shapely.bounds(geometries)).all(axis=1)] = shapely.Polygon()
    return _to_valid_polygons(grid.to_pixel_geometries(shift_onto_grid(_to_valid_polygons(geometries), grid)))


def _clip_to_surroundings(shapes: GeoSeries, grid: RasterGrid) -> GeoSeries:
    series = type(shapes)
    period = get_x_period(shapes.crs)
    if period is None and max(np.multiply(grid.pixel_bounds.shape, grid.pixel_size or 0)) > _MAX_CLIPPED_EXTENT:
        return shapes
    densified_extent = shapely.segmentize(get_extent_polygon(grid), max(grid.pixel_bounds.shape) / 32)
    outline = grid.to_map_geometries(np.array([densified_extent]))
    corners = shapely.get_coordinates(series(outline, crs=grid.crs).to_crs(shapes.crs).to_numpy())
    if not np.isfinite(corners).all():
        return shapes if period else series([shapely.Polygon()] * len(shapes), crs=shapes.crs)
    if period:
        corners[:, 0] = np.unwrap(corners[:, 0], period=period)
    margin = 0.05 * np.ptp(corners, axis=0).max()
    left, bottom = corners.min(axis=0) - margin
    right, top = corners.max(axis=0) + margin
    if period and right - left >= period:  # the map circles the globe, or contains a pole
        return shapes
    geometries = shift_into_range(shapes.to_numpy(), shapes.crs, left, right)
    return series(shapely.intersection(geometries, shapely.box(left, bottom, right, top)), crs=shapes.crs)


def _reproject(shapes: GeoSeries, crs: object, extent: float | NDArray) -> NDArray:
    """Reproject after densifying edges to `_MAX_EDGE_LENGTH`, or to `extent` / 1000 (in CRS units) if longer."""
    unit = shapes.crs.axis_info[0].unit_conversion_factor * (6.4e6 if shapes.crs.is_geographic else 1)
    densified = shapely.segmentize(
        _to_valid_polygons(shapes.to_numpy()), np.maximum(_MAX_EDGE_LENGTH / unit, extent / 1000)
    )
    return unwrap_shapes(type(shapes)(densified, crs=shapes.crs).to_crs(crs).to_numpy(), crs, is_densified=True)


def _measure_areas(shapes: GeoSeries) -> NDArray:
    """Return the areas on the ellipsoid, in square meters."""
    return np.asarray(shapely.area(_reproject(shapes, _EQUAL_AREA_CRS, shapely.length(shapes.to_numpy()))))


def _read_field(
    features: GeoDataFrame, field_name: str | None, default_names: tuple[str, ...], path: Path
) -> list[object] | None:
    fields = list(features.columns.drop(features.geometry.name))
    column = (
        field_name
        if field_name in fields
        else find_field(fields, (field_name.strip().casefold(),) if field_name else default_names)
    )
    if field_name and not column and field_name != NO_FIELD:
        raise VectorError(f"{path} has no field {field_name!r}. It has: {format_list(fields, 20) or 'none'}.")
    return features[column].astype(object).where(features[column].notna(), None).tolist() if column else None


def _format_name(value: object) -> str:
    """Format a field value. An integer field with a null is read as floats."""
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_populations(values: list[object], path: Path) -> NDArray:
    """Parse populations. A suppressed value (a negative number, a symbol, a word or <5) becomes NaN."""
    interpretations = [_parse_population(value, number, path) for number, value in enumerate(values, 1)]
    # 1,234 is a thousand in some countries and one in others. The rest of the field may settle which.
    decimal_marks = {".", ","}.intersection(*interpretations)
    populations = []
    for number, (value, interpretation) in enumerate(zip(values, interpretations, strict=True), 1):
        counts = {interpretation[mark] for mark in decimal_marks or interpretation}
        if len(counts) > 1:
            raise VectorError(
                f"Zone {number} of {path} has {value!r} residents, which may mean {min(counts):g} or "
                f"{max(counts):g}. Write the number in digits alone."
            )
        count = counts.pop()
        populations.append(count if 0 <= count < math.inf else math.nan)
    return np.array(populations)


def _parse_population(value: object, number: int, path: Path) -> dict[str, float]:
    """Return the value under each decimal mark that it allows."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return dict.fromkeys(".,", float(value))
    if value is None or (isinstance(value, str) and re.fullmatch(r"\D*|\s*[<≤]\s*\d+\s*", value)):
        return dict.fromkeys(".,", math.nan)
    interpretation = parse_number(str(value))
    if not interpretation:
        raise VectorError(f"Zone {number} of {path} has {value!r} residents. Write the number in digits alone.")
    return interpretation
