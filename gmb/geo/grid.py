"""Pixel bounds and raster grids: coordinate conversion, pixel size and pixel area."""

import math
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike, NDArray
from rasterio.crs import CRS
from rasterio.warp import transform as transform_points

WGS84 = "EPSG:4326"
_UNIFORM_AREA_TOLERANCE = 2e-4
"""Pixel areas that differ by less than this fraction are treated as equal."""
_GEOCENTRIC_CRS = "EPSG:4978"
_WEB_MERCATOR_PERIOD = 2 * math.pi * 6378137
_DigestKey = namedtuple("Box", "top left bottom right")  # type: ignore[name-match]


class PixelBounds(NamedTuple):
    """A rectangle of pixels. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def axis_ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The row range and the column range, as rasterio's `window` argument."""
        return (self.top, self.bottom), (self.left, self.right)

    def to_digest_key(self) -> tuple[int, ...]:
        """Return these bounds as a value with a fixed `repr`, which stored digests hash."""
        return _DigestKey(*self)

    def intersect(self, other: PixelBounds) -> PixelBounds | None:
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        bottom = min(self.bottom, other.bottom)
        right = min(self.right, other.right)
        return PixelBounds(top, left, bottom, right) if top < bottom and left < right else None

    def expand(self, margin: int) -> PixelBounds:
        return PixelBounds(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def translate(self, rows: int, columns: int) -> PixelBounds:
        return PixelBounds(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def to_slices(self, outer: PixelBounds) -> tuple[slice, slice]:
        """Return the slices that select these bounds in an array that covers `outer`."""
        top, left, bottom, right = self.translate(-outer.top, -outer.left)
        return slice(top, bottom), slice(left, right)

    def split_into_blocks(self, rows: int, columns: int) -> list[PixelBounds]:
        """Split into blocks of at most `rows` × `columns` pixels, in row-major order."""
        return [
            PixelBounds(top, left, min(top + rows, self.bottom), min(left + columns, self.right))
            for top in range(self.top, self.bottom, rows)
            for left in range(self.left, self.right, columns)
        ]


@dataclass(frozen=True)
class RasterGrid:
    """The shape, geotransform and CRS of a raster."""

    height: int
    width: int
    transform: Affine
    crs: CRS | None

    @property
    def pixel_bounds(self) -> PixelBounds:
        return PixelBounds(0, 0, self.height, self.width)

    @property
    def has_transform(self) -> bool:
        return not self.transform.is_identity and not self.transform.is_degenerate

    @property
    def is_georeferenced(self) -> bool:
        return self.has_transform and self.crs is not None and (self.crs.is_projected or self.crs.is_geographic)

    def get_subgrid(self, box: PixelBounds, shape: tuple[int, int] | None = None) -> RasterGrid:
        """Return the grid of `box`, optionally resampled to `shape`."""
        height, width = shape or box.shape
        scale = Affine.scale(box.shape[1] / width, box.shape[0] / height)
        return RasterGrid(height, width, self.transform @ Affine.translation(box.left, box.top) @ scale, self.crs)

    @cached_property
    def x_period(self) -> float | None:
        """The change in x over 360° of longitude, in a CRS where x is proportional to longitude."""
        if self.crs is None or not self.is_georeferenced:
            return None
        if self.crs.is_geographic:
            return round(2 * math.pi / float(self.crs.units_factor[1]), 6)
        return _WEB_MERCATOR_PERIOD if 'METHOD["Popular Visualisation' in self.crs.to_wkt(version="WKT2_2019") else None

    @property
    def center_xy(self) -> tuple[float, float]:
        x, y = self.transform @ (self.width / 2, self.height / 2)
        return x, y

    def wrap_x(self, xs: ArrayLike) -> NDArray:
        """Shift x coordinates by multiples of 360° to within 180° of the grid's center."""
        xs = np.asarray(xs, float)
        if self.x_period is None:
            return xs
        turns = np.nan_to_num((xs - self.center_xy[0]) / self.x_period, posinf=0, neginf=0).round()
        return np.asarray(xs - turns * self.x_period)

    def wrap_to_grid(self, other: RasterGrid) -> RasterGrid:
        """Return this grid, shifted by a multiple of 360° to be nearest to `other`, if they have the same CRS."""
        shift = float(other.wrap_x(self.center_xy[0])) - self.center_xy[0] if self.crs == other.crs else 0
        return replace(self, transform=Affine.translation(shift, 0) @ self.transform) if shift else self

    def to_pixel_coordinates(self, xs: ArrayLike, ys: ArrayLike, crs: CRS | str | None) -> tuple[NDArray, NDArray]:
        """Return the fractional rows and columns of points in `crs`."""
        if crs != self.crs:
            xs, ys = transform_points(crs, self.crs, xs, ys)
        columns, rows = ~self.transform @ (self.wrap_x(xs), np.asarray(ys, float))
        return rows, columns

    def to_pixel_geometries(self, geometries: NDArray) -> NDArray:
        """Convert Shapely geometries from the grid's CRS to pixel coordinates, where x is the column."""
        return _transform_geometries(geometries, ~self.transform)

    def to_map_geometries(self, geometries: NDArray) -> NDArray:
        """Convert Shapely geometries from pixel coordinates, where x is the column, to the grid's CRS."""
        return _transform_geometries(geometries, self.transform)

    def find_matching_pixels(self, other: RasterGrid, rows: ArrayLike, columns: ArrayLike) -> NDArray:
        """Return (2, N): the rows and columns of this grid that contain the centers of pixels of `other`."""
        xs, ys = other.transform @ (np.add(columns, 0.5), np.add(rows, 0.5))
        return np.floor(self.to_pixel_coordinates(xs, ys, other.crs)).astype(int)

    def compute_footprint(self, other: RasterGrid) -> PixelBounds:
        """Return the smallest bounds in this grid that cover `other`. They can extend past this grid's edges."""
        other = other.wrap_to_grid(self)
        steps = np.linspace(0, 1, 2 if other.crs == self.crs else 9)
        columns, rows = (axis.ravel() for axis in np.meshgrid(steps * other.width, steps * other.height))
        xs, ys = other.transform @ (columns, rows)
        if other.crs == self.crs:  # not wrapped point by point, which would collapse a global grid
            columns, rows = ~self.transform @ (xs, ys)
        else:
            rows, columns = self.to_pixel_coordinates(xs, ys, other.crs)
        tolerance = 0.01  # of a pixel: coordinates are rounded when they are stored
        return PixelBounds(
            math.floor(rows.min() + tolerance),
            math.floor(columns.min() + tolerance),
            math.ceil(rows.max() - tolerance),
            math.ceil(columns.max() - tolerance),
        )

    def is_aligned_with(self, other: RasterGrid) -> bool:
        """Return whether `other` differs from this grid only by an integer pixel offset and its shape."""
        if other.crs != self.crs:
            return False
        corners = np.array([[0.0, other.width, 0], [0, 0, other.height]])
        offsets = np.array((~self.transform @ other.wrap_to_grid(self).transform) @ tuple(corners)) - corners
        return bool(np.abs(offsets - offsets[:, :1].round()).max() < 0.01)

    @cached_property
    def pixel_size(self) -> tuple[float, float] | None:
        """The ground distance in meters between rows and between columns, at the center."""
        if not self.is_georeferenced:
            return None
        row_step, column_step = self._compute_ground_steps([self.height / 2], [self.width / 2])
        return float(np.linalg.norm(row_step)), float(np.linalg.norm(column_step))

    def compute_pixel_areas(self, rows: ArrayLike, columns: ArrayLike, pixel_size: float | None) -> NDArray | None:
        """Return square meters per pixel: from the georeferencing, else from `pixel_size` in meters, else None."""
        if self.is_georeferenced:
            return np.linalg.norm(np.cross(*self._compute_ground_steps(rows, columns)), axis=1)
        return np.full(np.shape(rows), pixel_size**2, float) if pixel_size else None

    def compute_block_pixel_areas(self, box: PixelBounds, pixel_size: float | None) -> NDArray | None:
        """Return `compute_pixel_areas` for all pixels of `box`, interpolated from 4 × 4 samples.

        The shape is (1, 1) if the areas are uniform, and else `box.shape`.
        """
        count = 4
        rows, columns = (np.linspace(start, stop - 1, count) for start, stop in box.axis_ranges)
        samples = self.compute_pixel_areas(rows.repeat(count), np.tile(columns, count), pixel_size)
        if samples is None:
            return None
        samples = samples.reshape(count, count)
        if np.ptp(samples) < _UNIFORM_AREA_TOLERANCE * samples.mean():
            return np.asarray(samples.mean(keepdims=True))
        row_weights, column_weights = (  # cubic interpolation
            np.vander(np.linspace(0, 1, length), count) @ np.linalg.inv(np.vander(np.linspace(0, 1, count)))
            for length in box.shape
        )
        return np.asarray(row_weights @ samples @ column_weights.T)

    def _compute_ground_steps(self, rows: ArrayLike, columns: ArrayLike) -> tuple[NDArray, NDArray]:
        # Geocentric coordinates are in meters and undistorted, for any projection and unit.
        rows = np.asarray(rows, float)
        columns = np.asarray(columns, float)
        xs, ys = self.transform @ (np.r_[columns, columns, columns + 1], np.r_[rows, rows + 1, rows])
        points = np.transpose(transform_points(self.crs, _GEOCENTRIC_CRS, xs, ys, np.zeros(len(xs))))
        origins, next_rows, next_columns = np.split(points, 3)
        return next_rows - origins, next_columns - origins


def _transform_geometries(geometries: NDArray, transform: Affine) -> NDArray:
    import shapely

    return np.asarray(shapely.transform(geometries, lambda xy: np.transpose(transform @ tuple(xy.T))))


def get_lat_lon_corners(grid: RasterGrid, box: PixelBounds) -> list[tuple[float, float]]:
    """Return the (latitude, longitude) of the four corners of `box`."""
    columns = np.array([box.left, box.right, box.right, box.left])
    rows = np.repeat([box.top, box.bottom], 2)
    longitudes, latitudes = transform_points(grid.crs, WGS84, *(grid.transform @ (columns, rows)))
    return list(zip(latitudes, longitudes, strict=True))
