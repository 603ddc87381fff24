"""Compute spectral indices, and read NDVI from stored values or from a separate raster."""

from functools import cached_property
from pathlib import Path

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from rasterio.enums import Resampling

from gmb.errors import SceneError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.image_data import warp_array
from gmb.geo.nodata import MaskedRaster
from gmb.geo.raster_io import DatasetPool, get_sample_bounds, read_grid


def compute_normalized_difference(first: NDArray, second: NDArray) -> NDArray[np.float32]:
    """Return (first − second) / (first + second), which is NDVI for NIR and red. It is 0 where both are 0 or NaN."""
    first, second = (
        (band if band.dtype.kind == "u" else np.nan_to_num(band, posinf=0).clip(0)).astype(np.float32)
        for band in (first, second)
    )
    return np.asarray((first - second) / (first + second + 1e-30), np.float32)


def compute_green_leaf_index(rgb: NDArray) -> NDArray[np.float32]:
    """Return (2G − R − B) / (2G + R + B), a vegetation index without NIR (Louhaichi, Borman and Johnson, 2001)."""
    return compute_normalized_difference(rgb[..., 1] * np.float32(2), rgb[..., 0] + rgb[..., 2].astype(np.float32))


def decode_ndvi(values: NDArray) -> NDArray[np.float32]:
    """Convert stored values to NDVI.

    Floats are NDVI, signed integers are NDVI × 10,000, and unsigned integers are (NDVI + 1) / 2 × their maximum.
    """
    if values.dtype.kind == "u":
        return np.asarray(values * np.float32(2 / np.iinfo(values.dtype).max) - 1, np.float32)
    return np.asarray(values / (10_000 if values.dtype.kind == "i" else 1), np.float32)


class NdviRaster:
    """A separate NDVI file, usually coarser than the image, such as one from Sentinel-2."""

    def __init__(self, path: Path, dataset_pool: DatasetPool) -> None:
        self.path = path
        self._dataset_pool = dataset_pool
        with dataset_pool.acquire_dataset(path) as dataset:
            self._grid = read_grid(dataset)
        self._raster = MaskedRaster(path, dataset_pool)

    def check_coverage(self, scene_grid: RasterGrid, image_name: object) -> None:
        """Raise SceneError if this raster does not overlap `scene_grid`, or its values are not NDVI."""
        if not self._get_source_grid(scene_grid).compute_footprint(scene_grid).intersect(self._grid.pixel_bounds):
            raise SceneError(f"The NDVI raster {self.path} does not cover {image_name}.")
        if self._max_value > 1.5:
            raise SceneError(f"{self.path} is not an NDVI raster: its maximum is {self._max_value:.4g}; expected 1.")

    def read_ndvi(self, scene_grid: RasterGrid, box: PixelBounds, shape: tuple[int, int]) -> NDArray[np.float32]:
        """Return the NDVI of `box` in `scene_grid`, resampled bilinearly to `shape`. Nodata is NaN."""
        grid = self._get_source_grid(scene_grid)
        target = scene_grid.get_subgrid(box, shape)
        source = grid.compute_footprint(target).expand(2).intersect(grid.pixel_bounds)
        if source is None:
            return np.full(shape, np.nan, np.float32)
        return warp_array(self._read_values(source), grid.get_subgrid(source), target, np.nan, Resampling.bilinear)[0]

    def _get_source_grid(self, scene_grid: RasterGrid) -> RasterGrid:
        """Return this raster's grid. If either grid is not georeferenced, assume that they have the same extent."""
        if self._grid.is_georeferenced and scene_grid.is_georeferenced:
            return self._grid
        stretch = Affine.scale(scene_grid.width / self._grid.width, scene_grid.height / self._grid.height)
        return RasterGrid(self._grid.height, self._grid.width, scene_grid.transform @ stretch, scene_grid.crs)

    def _read_values(self, box: PixelBounds) -> NDArray[np.float32]:
        bands, valid = self._raster.read_masked(box)
        stored = np.where(valid, bands[0], 0)
        values = (
            decode_ndvi(stored)
            if self._scale_and_offset is None
            else stored * self._scale_and_offset[0] + self._scale_and_offset[1]
        )
        return np.where(valid, values, np.nan).astype(np.float32)

    @cached_property
    def _scale_and_offset(self) -> tuple[float, float] | None:
        """The scale and offset of the stored values, or None if `decode_ndvi` applies."""
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            declared = (dataset.scales[0], dataset.offsets[0])
            is_uint16 = dataset.dtypes[0] == "uint16"
        if declared != (1, 0):
            return declared
        samples = [self._raster.read_masked(box) for box in get_sample_bounds(self._grid.pixel_bounds, 2, 64)]
        maximum = max(bands[0].max(initial=0, where=valid) for bands, valid in samples)
        if is_uint16 and 10_000 < maximum <= 20_000:
            raise SceneError(
                f"The scale of {self.path} is ambiguous: its maximum is {maximum}. Save NDVI as floats from -1 to 1."
            )
        return (1e-4, 0) if is_uint16 and maximum <= 10_000 else None  # on the full scale that would be below -0.69

    @cached_property
    def _max_value(self) -> float:
        return max(
            float(np.nan_to_num(self._read_values(box)).max())
            for box in get_sample_bounds(self._grid.pixel_bounds, 2, 64)
        )
