"""Index the stored regions of a raster: the blocks of a sparse GeoTIFF, or the sources of a VRT."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import cached
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from gmb.geo import tiff
from gmb.geo.grid import PixelBounds
from gmb.geo.orientation import UPRIGHT, get_orientation
from gmb.geo.vrt import get_source_bounds, parse_vrt


class StoredBlocks:
    """An index that is built from the header alone. Where a format has none, every pixel counts as stored."""

    def __init__(self, dataset: DatasetReader) -> None:
        root = parse_vrt(dataset)
        self._extent = PixelBounds(0, 0, *get_orientation(dataset).convert_shape(dataset.shape))
        self._source_bounds = None if root is None else get_source_bounds(root)
        self._block_height, self._block_width = dataset.block_shapes[0]
        self._is_stored = _read_stored_flags(dataset)

    @property
    def is_vrt(self) -> bool:
        return self._source_bounds is not None

    @property
    def is_mostly_absent(self) -> bool:
        """Whether this is a GeoTIFF that stores less than half of its blocks."""
        return self._is_stored is not None and bool(self._is_stored.mean() < 0.5)

    def read_decimated(
        self, dataset: DatasetReader, bands: Sequence[int], box: PixelBounds, shape: tuple[int, int]
    ) -> NDArray:
        """Read a sparse GeoTIFF's nearest pixels as (bands, *shape). GDAL would fill each absent block in memory."""
        rows, columns = (
            start + ((np.arange(count) + 0.5) * (stop - start) / count).astype(int)
            for (start, stop), count in zip(box.axis_ranges, shape, strict=True)
        )
        values = np.empty((len(bands), *shape), dataset.dtypes[bands[0]])
        values[:] = np.array(dataset.nodata or 0).astype(values.dtype)
        for block in self.iterate_bounds():
            row_span, column_span = (
                slice(*np.searchsorted(indices, bounds))
                for indices, bounds in zip((rows, columns), block.axis_ranges, strict=True)
            )
            if rows[row_span].size and columns[column_span].size:
                pixels = dataset.read([band + 1 for band in bands], window=block.axis_ranges)
                pixels = pixels[:, rows[row_span] - block.top]
                values[:, row_span, column_span] = pixels[:, :, columns[column_span] - block.left]
        return values

    def intersects_bounds(self, box: PixelBounds) -> bool:
        """Return whether any pixel of `box` is stored."""
        inside = box.intersect(self._extent)
        if inside is None:
            return False
        if self._source_bounds is not None:
            top, left, bottom, right = self._source_bounds.T
            return bool(((top < box.bottom) & (bottom > box.top) & (left < box.right) & (right > box.left)).any())
        if self._is_stored is None:
            return True
        rows = slice(inside.top // self._block_height, math.ceil(inside.bottom / self._block_height))
        columns = slice(inside.left // self._block_width, math.ceil(inside.right / self._block_width))
        return bool(self._is_stored[rows, columns].any())

    def iterate_bounds(self) -> Iterator[PixelBounds]:
        """Yield boxes that together cover every stored pixel."""
        boxes: Iterator[PixelBounds] = iter([self._extent])
        if self._source_bounds is not None:
            starts = np.floor(self._source_bounds[:, :2])
            stops = np.ceil(self._source_bounds[:, 2:])
            boxes = (PixelBounds(*bounds) for bounds in np.hstack([starts, stops]).astype(int).tolist())
        elif self._is_stored is not None:
            block = PixelBounds(0, 0, self._block_height, self._block_width)
            indices = np.argwhere(self._is_stored)
            boxes = (block.translate(int(row) * block.bottom, int(column) * block.right) for row, column in indices)
        yield from filter(None, (box.intersect(self._extent) for box in boxes))


@cached(WeakKeyDictionary(), key=lambda dataset: dataset)
def get_stored_blocks(dataset: DatasetReader) -> StoredBlocks:
    return StoredBlocks(dataset)


def _read_stored_flags(dataset: DatasetReader) -> NDArray[np.bool_] | None:
    """Return (block rows, block columns) for a local GeoTIFF with absent blocks, and else None."""
    if dataset.driver != "GTiff" or not os.path.isfile(dataset.name) or get_orientation(dataset) != UPRIGHT:  # noqa: PTH113
        return None
    byte_counts = tiff.read_integer_tag(Path(dataset.name), tiff.TILE_BYTE_COUNTS_TAG)
    if byte_counts is None:
        byte_counts = tiff.read_integer_tag(Path(dataset.name), tiff.STRIP_BYTE_COUNTS_TAG)
    if byte_counts is None or byte_counts.all():
        return None
    shape = [math.ceil(length / size) for length, size in zip(dataset.shape, dataset.block_shapes[0], strict=True)]
    if byte_counts.size not in (math.prod(shape), dataset.count * math.prod(shape)):  # GDAL splits a single strip
        return None
    return np.asarray(byte_counts.reshape(-1, *shape).any(axis=0))
