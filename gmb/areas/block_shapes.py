"""Clip shapes to the blocks of a raster, at a cost that does not grow with vertices times blocks."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from gmb.geo.grid import PixelBounds

_MIN_VERTICES_TO_CLIP = 256
"""A shape with fewer vertices is clipped only once, to the block itself."""


class IndexedShapes(NamedTuple):
    indices: NDArray
    """The index of each geometry in the original array."""
    geometries: NDArray

    @classmethod
    def from_geometries(cls, geometries: NDArray) -> Self:
        return cls(np.arange(len(geometries)), geometries)

    def clip_to_bounds(self, bounds: tuple[int, int, int, int], min_vertices: int) -> IndexedShapes:
        """Drop the shapes outside `bounds`, and clip those of at least `min_vertices` that cross its edge."""
        extents = shapely.bounds(self.geometries)
        is_near = (extents[:, :2] < bounds[2:]).all(axis=1) & (extents[:, 2:] > bounds[:2]).all(axis=1)
        geometries = self.geometries[is_near]
        extents = extents[is_near]
        is_crossing = (extents[:, :2] < bounds[:2]).any(axis=1) | (extents[:, 2:] > bounds[2:]).any(axis=1)
        is_crossing &= shapely.get_num_coordinates(geometries) >= min_vertices
        if is_crossing.any():
            geometries[is_crossing] = filter_polygons(
                shapely.intersection(geometries[is_crossing], shapely.box(*bounds))
            )
        return IndexedShapes(self.indices[is_near], geometries)


def filter_polygons(geometries: NDArray) -> NDArray:
    """Drop, in place, the lines and points that an overlay leaves where two edges touch."""
    polygon_types = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
    for index in np.flatnonzero(~np.isin(shapely.get_type_id(geometries), polygon_types)):
        parts = shapely.get_parts(geometries[index])
        geometries[index] = shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))
    return geometries


def clip_to_blocks(blocks: NDArray, *groups: IndexedShapes) -> Iterator[tuple[PixelBounds, list[IndexedShapes]]]:
    """Yield each block with the parts of each group that lie in it.

    Args:
        blocks: (N, 4) boxes in row-major order. They are bisected recursively, by rows first, which keeps that order.
        groups: Shapes in pixel coordinates.
    """
    if not len(blocks):
        return
    top, left = blocks[:, :2].min(axis=0).tolist()
    bottom, right = blocks[:, 2:].max(axis=0).tolist()
    min_vertices = 0 if len(blocks) == 1 else _MIN_VERTICES_TO_CLIP
    clipped = [
        group.clip_to_bounds((left, top, right, bottom), min_vertices) if len(group.indices) else group
        for group in groups
    ]
    if len(blocks) == 1:
        yield PixelBounds(top, left, bottom, right), clipped
        return
    tops = np.unique(blocks[:, 0])
    middle = np.searchsorted(blocks[:, 0], tops[len(tops) // 2]) if len(tops) > 1 else len(blocks) // 2
    yield from clip_to_blocks(blocks[:middle], *clipped)
    yield from clip_to_blocks(blocks[middle:], *clipped)
