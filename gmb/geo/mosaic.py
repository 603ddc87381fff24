"""Compute the common grid of a mosaic's files, and their precedence where they overlap."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gmb.errors import Parameter, SceneError
from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.raster_io import get_decimated_shape
from gmb.geo.raster_source import RasterSource

_MIN_PREVIEW_RATIO = 3.5


def get_relative_pixel_sizes(sources: Sequence[RasterSource], scene_name: str) -> NDArray[np.float64]:
    """Return the pixel size of each file as a multiple of the finest."""
    if len(sources) == 1:
        return np.ones(1)
    grids = [source.grid for source in sources]
    is_georeferenced = any(grid.is_georeferenced for grid in grids)
    for source in sources:
        if source.rpc_tags:
            raise SceneError(
                f"{source.path} has only RPCs. For a mosaic, orthorectify it first, as with gdalwarp -rpc."
            )
        if not (source.grid.is_georeferenced if is_georeferenced else source.grid.has_transform):
            raise SceneError(f"{source.path} has no coordinates, so it cannot be part of a mosaic. Use it alone.")
    first = grids[0]
    areas = [
        abs(grid.transform.determinant / first.transform.determinant)
        if grid.crs == first.crs
        else math.prod(get_validated_pixel_size(grid, scene_name))
        / math.prod(get_validated_pixel_size(first, scene_name))
        for grid in grids
    ]
    return np.sqrt(np.array(areas) / min(areas))


def rank_by_pixel_size(sizes: NDArray) -> NDArray[np.int64]:
    """Return each file's rank, from 0 for the finest. Files within 10% of a rank's finest have that rank."""
    thresholds: list[float] = []
    for size in np.unique(sizes).tolist():
        if not thresholds or size > 1.1 * thresholds[-1]:
            thresholds.append(size)
    return np.searchsorted(thresholds, sizes, "right") - 1


def find_previews(sources: Sequence[RasterSource], scene_name: str) -> list[RasterSource]:
    """Return the files whose data is fully covered by much finer files. Such a file must not fill their nodata."""
    sizes = get_relative_pixel_sizes(sources, scene_name)
    previews = []
    for index in np.flatnonzero(sizes >= _MIN_PREVIEW_RATIO).tolist():
        finer = np.flatnonzero(sizes * _MIN_PREVIEW_RATIO <= sizes[index]).tolist()
        if _is_covered(sources[index], [sources[other].grid for other in finer]):
            previews.append(sources[index])
    return previews


def _is_covered(source: RasterSource, grids: Sequence[RasterGrid]) -> bool:
    shape = get_decimated_shape(source.grid.pixel_bounds, max(1, max(source.grid.pixel_bounds.shape) / 1024))
    decimated_grid = source.grid.get_subgrid(source.grid.pixel_bounds, shape)
    try:
        # Expanded by one pixel, because a preview's extent is rounded.
        footprints = [
            decimated_grid.compute_footprint(grid).expand(1).intersect(decimated_grid.pixel_bounds) for grid in grids
        ]
    except GdalError, OverflowError:
        return False
    uncovered = np.ones(shape, bool)
    for footprint in filter(None, footprints):
        uncovered[footprint.to_slices(decimated_grid.pixel_bounds)] = False
    if uncovered.all():
        return False
    return not uncovered.any() or not (uncovered & source.read_raw_values(source.grid.pixel_bounds, shape)[1]).any()


def compute_mosaic_grid(sources: Sequence[RasterSource], scene_name: str) -> RasterGrid:
    """Return the grid of the first file with the finest pixels, extended to cover all files."""
    grids = [source.grid for source in sources]
    if len(grids) == 1:
        return grids[0]
    sizes = get_relative_pixel_sizes(sources, scene_name)
    finest = next(grid for grid, size in zip(grids, sizes, strict=True) if size**2 <= 1.02)
    try:
        tops, lefts, bottoms, rights = zip(*(finest.compute_footprint(grid) for grid in grids), strict=True)
    except (GdalError, OverflowError) as error:
        raise SceneError(f"{scene_name} are too far apart for one mosaic. Process them separately.") from error
    return finest.get_subgrid(PixelBounds(min(tops), min(lefts), max(bottoms), max(rights)))


def get_validated_pixel_size(grid: RasterGrid, scene_name: str) -> tuple[float, float]:
    """Return `grid.pixel_size`, or raise SceneError if the coordinates are invalid in the grid's CRS."""
    try:
        size = grid.pixel_size
    except GdalError:
        size = None
    if size is None or not 0 < min(size) <= max(size) < math.inf:
        raise SceneError(
            t"The coordinates of {scene_name} lie outside its coordinate system. "
            t"Set the correct one with {Parameter('crs')}."
        )
    return size
