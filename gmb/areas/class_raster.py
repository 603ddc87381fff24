"""Read class indices from a classified raster, written by gmb or by another tool."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import Resampling

from gmb.areas.raster_info import BLOCK_SIZE, ClassRasterInfo, list_data_blocks
from gmb.areas.stored_classes import build_value_error
from gmb.classes import NO_DATA
from gmb.datasets.raster_labels import NodataPolicy, RasterLabelReader
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.image_data import warp_array
from gmb.geo.nodata import MaskedRaster
from gmb.geo.raster_io import DatasetPool, get_decimated_shape
from gmb.progress import ProgressCallback

_MAX_WARPED_PIXELS = 16 * BLOCK_SIZE**2


class ClassRaster:
    """A classified raster that is open for reading. Create it with `open_class_raster`."""

    def __init__(self, info: ClassRasterInfo, dataset_pool: DatasetPool) -> None:
        self.info = info
        self.grid = info.grid
        self._raster = MaskedRaster(info.path, dataset_pool)
        self._label_reader = RasterLabelReader(info.path, info.grid, dataset_pool, NodataPolicy.DECLARED)

    @cached_property
    def all_blocks(self) -> list[PixelBounds]:
        return self.grid.pixel_bounds.split_into_blocks(BLOCK_SIZE, BLOCK_SIZE)

    @cached_property
    def data_blocks(self) -> list[PixelBounds]:
        """The blocks that may contain data, according to the file header."""
        return list_data_blocks(self._raster, self.grid)

    def iterate_data_blocks(self, stage: str, progress: ProgressCallback) -> Iterator[PixelBounds]:
        for index, block in enumerate(self.data_blocks):
            progress(stage, index, len(self.data_blocks))
            yield block

    def read_classes(self, bounds: PixelBounds) -> NDArray[np.uint8]:
        """Read class indices. Pixels of `bounds` outside the raster are `NO_DATA`."""
        values = np.full(bounds.shape, NO_DATA, np.uint8)
        if intersection := bounds.intersect(self.grid.pixel_bounds):
            values[intersection.to_slices(bounds)] = (
                self.info.decoder.read_classes(self._label_reader, intersection)
                if self.info.decoder
                else self._read_indices(intersection)
            )
        return values

    def read_onto_grid(self, grid: RasterGrid) -> NDArray[np.uint8]:
        """Resample the class indices onto `grid` by nearest neighbor."""
        footprint = self.grid.compute_footprint(grid)
        if self.grid.is_aligned_with(grid):
            return self.read_classes(footprint)
        bounds = footprint.expand(1).intersect(self.grid.pixel_bounds)
        if bounds is None:
            return np.full(grid.pixel_bounds.shape, NO_DATA, np.uint8)
        if math.prod(bounds.shape) > _MAX_WARPED_PIXELS and grid.height > 1:
            halves = grid.pixel_bounds.split_into_blocks((grid.height + 1) // 2, grid.width)
            return np.vstack([self.read_onto_grid(grid.get_subgrid(half)) for half in halves])
        values = self.read_classes(bounds)
        return warp_array(values[None], self.grid.get_subgrid(bounds), grid, NO_DATA, Resampling.nearest)[0]

    def read_decimated(self, decimation_factor: int) -> NDArray[np.uint8]:
        """Read the full extent at reduced resolution, for display."""
        shape = get_decimated_shape(self.grid.pixel_bounds, decimation_factor)
        if not self.info.decoder and len(self.data_blocks) == len(self.all_blocks):
            return self._read_indices(self.grid.pixel_bounds, shape)
        image = np.full(shape, NO_DATA, np.uint8)
        for block in self.data_blocks:
            target = PixelBounds(*(math.ceil(edge / decimation_factor) for edge in block))
            image[target.to_slices(self.grid.pixel_bounds)] = self.read_classes(block)[
                -block.top % decimation_factor :: decimation_factor,
                -block.left % decimation_factor :: decimation_factor,
            ]
        return image

    def _read_indices(self, bounds: PixelBounds, shape: tuple[int, int] | None = None) -> NDArray[np.uint8]:
        """Read a map that is encoded as gmb writes it."""
        bands, valid_mask = self._raster.read_masked(bounds, shape)
        values = bands[0]
        values[~valid_mask] = NO_DATA
        max_value = int((values + np.uint8(1)).max()) - 1  # NO_DATA wraps to 0
        if max_value >= len(self.info.classes):
            raise build_value_error(self.info.path, self.info.classes, max_value)
        return np.asarray(values)


@contextmanager
def open_class_raster(info: ClassRasterInfo) -> Iterator[ClassRaster]:
    """Open a raster, and size GDAL's block cache for it unless a caller has set the size."""
    with DatasetPool() as dataset_pool, limit_block_cache(info.cache_bytes):
        yield ClassRaster(info, dataset_pool)


def compute_class_mask(values: NDArray[np.uint8], class_indices: Sequence[int]) -> NDArray[np.bool_]:
    return np.asarray(np.logical_or.reduce([values == index for index in class_indices]))
