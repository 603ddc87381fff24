"""Handle the antimeridian in CRSs whose x is periodic: geographic CRSs and cylindrical projections."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
import shapely.affinity
from numpy.typing import NDArray
from pyproj import CRS, Transformer

if TYPE_CHECKING:
    from gmb.geo.grid import RasterGrid


@lru_cache(maxsize=64)
def get_x_period(crs: Any) -> float | None:
    """Return the change in x over 360° of longitude, or None if `crs` is neither geographic nor cylindrical."""
    crs = CRS.from_user_input(crs)
    full_turn = round(math.tau / crs.geodetic_crs.axis_info[0].unit_conversion_factor, 9)
    if crs.is_geographic:
        return full_turn
    transformer = Transformer.from_crs(crs.geodetic_crs, crs, always_xy=True, force_over=True)
    xs, _ = transformer.transform(np.array([0, 0, 0.25, 0.5]) * full_turn, np.array([10.0, 40, 10, 40]))
    if not np.isfinite(xs).all():
        return None
    period = float(4 * (xs[2] - xs[0]))
    if period > 1 and np.allclose(xs - xs[0], np.array([0, 0, 0.25, 0.5]) * period, rtol=0, atol=1e-9 * period):
        return period
    return None


def unwrap_shapes(shapes: NDArray, crs: Any, *, is_densified: bool = False) -> NDArray:
    """Make x continuous in each polygon whose edges jump from one side of the antimeridian to the other.

    Args:
        shapes: Shapely geometries, which need not be valid.
        crs: Their coordinate system.
        is_densified: Whether all edges are short, so that every long one is a jump. Otherwise an edge may really
            span the globe, and counts as a jump only if it exceeds 340° in a polygon less than 60° high.
    """
    period = get_x_period(crs)
    if period is None:
        return shapes

    def count_turns(xs: NDArray) -> NDArray:
        return np.cumsum(np.round(np.diff(xs, prepend=xs[0]) / period))  # integers keep a ring exactly closed

    def unwrap_part(part: shapely.Geometry) -> shapely.Geometry:
        rings = [shapely.get_coordinates(ring)[:, 0] for ring in shapely.get_rings(part)]
        steps = np.abs(np.concatenate([[0], *map(np.diff, rings)])) / period
        if is_densified:
            has_jump = (steps > 0.5).any()
        else:
            height = part.bounds[3] - part.bounds[1]
            has_jump = ((steps > 340 / 360) & (steps < 1 - 1e-9)).any() and height < period / 6
        if not has_jump or any(count_turns(xs)[-1] for xs in rings):  # a ring around a pole has no unwrapped form
            return part
        return shapely.transform(part, lambda xy: np.c_[xy[:, 0] - count_turns(xy[:, 0]) * period, xy[:, 1]])

    shapes = shapes.copy()
    left, _, right, _ = shapely.bounds(shapes).T
    is_polygonal = np.isin(
        shapely.get_type_id(shapes), (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
    )
    for index in np.flatnonzero(is_polygonal & np.isfinite(right - left) & (right - left > period / 2)):
        parts = [unwrap_part(part) for part in shapely.get_parts(shapes[index]) if not part.is_empty]
        shapes[index] = parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
    return shapes


def shift_into_range(shapes: NDArray, crs: Any, x_min: float, x_max: float) -> NDArray:
    """Move each part of the valid `shapes` by multiples of 360°, to each position where it overlaps the x range."""
    period = get_x_period(crs)
    if period is None:
        return shapes

    def get_turn_range(geometries: NDArray) -> tuple[NDArray, NDArray]:
        left, _, right, _ = shapely.bounds(geometries).T
        return np.floor((x_min - right) / period) + 1, np.ceil((x_max - left) / period) - 1

    shapes = shapes.copy()
    first, last = get_turn_range(shapes)
    for index in np.flatnonzero((first <= last) & (last - first < 4) & ((first != 0) | (last != 0))):
        parts = shapely.get_parts(shapes[index])
        parts = parts[~shapely.is_empty(parts)]
        copies = [
            shapely.affinity.translate(part, turn_count * period)
            for part, first_turn, last_turn in zip(parts, *get_turn_range(parts), strict=True)
            for turn_count in range(int(first_turn), int(last_turn) + 1) or [0]
        ]
        shapes[index] = shapely.union_all(copies)
    return shapes


def shift_onto_grid(shapes: NDArray, grid: RasterGrid) -> NDArray:
    """Move valid `shapes` in the grid's coordinate system to the longitudes of a grid that extends past 180°."""
    if not grid.is_georeferenced:
        return shapes
    xs, _ = grid.transform @ (np.array([0, grid.width] * 2), np.repeat([0, grid.height], 2))
    return shift_into_range(shapes, grid.crs, xs.min(), xs.max())
