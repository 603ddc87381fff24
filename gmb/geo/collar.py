"""Detect the collar: the black or white fill around an orthophoto that is not declared as nodata."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gmb.geo.grid import PixelBounds
from gmb.geo.raster_io import get_decimated_shape

ColorReader = Callable[[PixelBounds, tuple[int, int] | None], NDArray]
"""Returns the stored (3, rows, columns) values of a box, optionally decimated to a shape."""

SPECKLE_RADIUS = 3
"""The distance in pixels by which lossy compression artifacts extend a collar into the image."""
_OVERVIEW_SIZE = 2048
_SPECKLE_TOLERANCE = 20
_MIN_BORDER_FRACTIONS = {"black": 0.03, "white": 0.1}
"""The fraction of the border that a collar covers if it includes a corner. Roofs saturate more often than shadows."""
_MIN_BORDER_FRACTION_WITHOUT_CORNER = 0.15


@dataclass(frozen=True)
class Collar:
    """A region of one fill value that is connected to the raster's border."""

    name: str
    value: float
    tolerance: float
    coarse_mask: NDArray[np.bool_]
    """A low-resolution mask of the raster, true in and next to the collar."""
    raster_bounds: PixelBounds

    def contains_bounds(self, box: PixelBounds) -> bool:
        """Return whether all of `box` lies in `coarse_mask`."""
        rows, columns = (
            slice(max(0, start * cell_count // length), math.ceil(stop * cell_count / length))
            for (start, stop), cell_count, length in zip(
                box.axis_ranges, self.coarse_mask.shape, self.raster_bounds.shape, strict=True
            )
        )
        return bool(self.coarse_mask[rows, columns].all())

    def compute_mask(self, colors: NDArray, box: PixelBounds) -> NDArray[np.bool_]:
        """Return where the (3, rows, columns) `colors` of `box`, which may be decimated, belong to the collar."""
        rows, columns = (
            ((start + (np.arange(count) + 0.5) * (stop - start) / count) * cell_count / length).astype(int)
            for (start, stop), count, cell_count, length in zip(
                box.axis_ranges, colors.shape[1:], self.coarse_mask.shape, self.raster_bounds.shape, strict=True
            )
        )
        if not self.coarse_mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].any():
            return np.zeros(colors.shape[1:], bool)
        covered = _is_near(colors, self.value, self.tolerance) & self.coarse_mask[rows][:, columns]
        if not self.tolerance or colors.shape[1:] != box.shape:
            return covered
        from scipy import ndimage

        return ndimage.maximum_filter(covered, 2 * SPECKLE_RADIUS + 1)


def find_collars(read_colors: ColorReader, extent: PixelBounds, nodata: float | None) -> list[Collar]:
    """Return one collar for each fill value that covers enough of the border of `extent`."""
    probes = _sample_colors(read_colors, _get_border_points(extent, 2))
    white_values = [255] if probes.dtype == np.uint8 else [255, 2047, 4095, 32767, 65535]
    if probes.dtype.kind == "f":
        white_values.append(1)
    fill_values = [value for value in (0, -9999, -32768, *white_values) if _is_near(probes, value, 0).any()]
    return [collar for value in fill_values if (collar := _detect_collar(read_colors, extent, value, nodata))]


def _detect_collar(read_colors: ColorReader, extent: PixelBounds, value: float, nodata: float | None) -> Collar | None:
    name = "black" if value <= 0 else "white"
    border = _get_border_points(extent, 48)
    colors = _sample_colors(read_colors, border)
    is_exact = _is_near(colors, value, 0)
    at_corner = np.isin(border[:, 0], (0, extent.bottom - 1)) & np.isin(border[:, 1], (0, extent.right - 1))
    if is_exact.mean() < (
        _MIN_BORDER_FRACTIONS[name] if is_exact[at_corner].any() else _MIN_BORDER_FRACTION_WITHOUT_CORNER
    ):
        return None
    tolerance = (
        _SPECKLE_TOLERANCE
        if colors.dtype == np.uint8 and _is_speckled(read_colors, extent, border, is_exact, value)
        else 0
    )
    if value == nodata and not tolerance:
        return None
    from scipy import ndimage

    cell_size = max(1, max(extent.shape) / _OVERVIEW_SIZE)
    overview = _is_near(read_colors(extent, get_decimated_shape(extent, cell_size)), value, 0)
    # Decimation can miss a collar that is only a few pixels wide.
    padded = np.pad(overview, 1, constant_values=True)
    regions = ndimage.label(padded)[0]
    collar = regions == regions[0, 0]
    if is_exact.mean() < 0.9:
        collar = np.pad(collar[1:-1, 1:-1], 1)
    # The overview misses the collar's last pixels, and lossy compression alters entire 16-pixel blocks.
    radius = 2 if cell_size > 1 else 0
    if tolerance:
        radius = math.ceil(16 / cell_size) + 1
    return Collar(name, value, tolerance, ndimage.maximum_filter(collar, 2 * radius + 1)[1:-1, 1:-1], extent)


def _is_speckled(
    read_colors: ColorReader, extent: PixelBounds, border: NDArray, is_exact: NDArray[np.bool_], value: float
) -> bool:
    """Return whether the collar is lossily compressed: most pixels along its edge are then close to `value`."""
    interior_points = np.vstack([np.array(extent.shape) // 2, border[~is_exact][::8]])
    interior_points = interior_points[~_is_near(_sample_colors(read_colors, interior_points), value, 0)]
    is_near_collar: list[bool] = []
    for outside in border[is_exact][:: max(1, is_exact.sum() // 8)] if len(interior_points) else []:
        inside = interior_points[0]
        while np.abs(inside - outside).max() > 16:
            middle = (inside + outside) // 2
            is_outside = _is_near(_sample_colors(read_colors, middle[None]), value, 0)[0]
            if is_outside:
                outside = middle
            else:
                inside = middle
        colors = read_colors(_get_point_bounds(outside).expand(32).intersect(extent) or extent, None)
        collar = np.pad(_is_near(colors, value, 0), 1)
        edge_mask = (collar[:-2, 1:-1] | collar[2:, 1:-1] | collar[1:-1, :-2] | collar[1:-1, 2:]) & ~collar[1:-1, 1:-1]
        is_near_collar += _is_near(colors, value, _SPECKLE_TOLERANCE)[edge_mask].tolist()
    return bool(is_near_collar and np.mean(is_near_collar) > 0.6)


def _get_border_points(extent: PixelBounds, interval_count: int) -> NDArray:
    """Return (points, 2) along the border, corners included, sorted by row because a PNG is decoded sequentially."""
    rows, columns = (np.linspace(0, length - 1, interval_count + 1).astype(int) for length in extent.shape)
    sides = [(row, column) for row in rows for column in columns[[0, -1]]]
    return np.unique([*sides, *((row, column) for row in rows[[0, -1]] for column in columns)], axis=0)


def _get_point_bounds(point: NDArray) -> PixelBounds:
    row, column = point.tolist()
    return PixelBounds(row, column, row + 1, column + 1)


def _sample_colors(read_colors: ColorReader, points: NDArray) -> NDArray:
    return np.hstack([read_colors(_get_point_bounds(point), None)[:, 0] for point in points])


def _is_near(colors: NDArray, value: float, tolerance: float) -> NDArray[np.bool_]:
    return np.asarray(((colors >= value - tolerance) & (colors <= value + tolerance)).all(axis=0))
