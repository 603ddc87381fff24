"""RGB pixels together with their validity mask and an optional spectral index."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rasterio.enums import Resampling
from rasterio.warp import reproject

from gmb.geo.grid import RasterGrid

PixelExtent = tuple[float, float, float, float]
"""Top, left, bottom and right, in fractional pixels."""

_FRINGE_WIDTH = 2
"""Compression and resampling darken this many pixels next to nodata."""


@dataclass(frozen=True)
class ImageData:
    """An 8-bit image with its validity mask."""

    rgb: NDArray[np.uint8]
    """(rows, columns, 3)"""
    valid_mask: NDArray[np.bool_]
    spectral_index: NDArray[np.float32] | None = None
    """NDVI or another normalized difference, from -1 to 1. None unless it was requested."""

    @classmethod
    def create_empty(cls, shape: tuple[int, int], spectral_index: str | None) -> ImageData:
        return cls(
            np.zeros((*shape, 3), np.uint8),
            np.zeros(shape, bool),
            np.zeros(shape, np.float32) if spectral_index else None,
        )

    def __getitem__(self, key: tuple[slice, slice] | tuple[NDArray, ...]) -> ImageData:
        return ImageData(
            self.rgb[key], self.valid_mask[key], None if self.spectral_index is None else self.spectral_index[key]
        )

    def to_model_input(self) -> NDArray[np.uint8]:
        """Return (rows, columns, channels): RGB and, if present, (NDVI + 1) / 2 × 255 as a fourth channel."""
        if self.spectral_index is None:
            return self.rgb
        return np.dstack([self.rgb, (np.nan_to_num(self.spectral_index) * 127.5 + 128).clip(0, 255).astype(np.uint8)])

    def fill_nodata_from(self, other: ImageData) -> None:
        """Copy the valid pixels of `other` into this image's nodata pixels, in place."""
        gaps = other.valid_mask & ~self.valid_mask
        is_all_gaps = gaps.all()  # a plain copy is many times faster than a masked one
        np.copyto(self.rgb, other.rgb, where=True if is_all_gaps else gaps[..., None])
        if self.spectral_index is not None and other.spectral_index is not None:
            np.copyto(self.spectral_index, other.spectral_index, where=True if is_all_gaps else gaps)
        self.valid_mask[...] |= gaps

    def resample_extent(self, extent: PixelExtent, shape: tuple[int, int]) -> ImageData:
        """Resample `extent` to `shape`, bilinearly with antialiasing. Nodata has zero weight."""
        top, left, bottom, right = extent

        def resize(layer: NDArray) -> NDArray:
            image = Image.fromarray(np.ascontiguousarray(layer))
            return np.array(image.resize(shape[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)))

        if self.valid_mask.all():
            return ImageData(
                resize(self.rgb),
                np.ones(shape, bool),
                None if self.spectral_index is None else resize(self.spectral_index),
            )
        rgba = resize(np.dstack([self.rgb, self.valid_mask * np.uint8(255)]))  # Pillow weights colors by alpha
        index = None
        if self.spectral_index is not None:
            weights = resize(self.valid_mask.astype(np.float32)).clip(1e-6)
            index = resize(self.spectral_index * self.valid_mask) / weights
        return ImageData(rgba[..., :3], rgba[..., 3] > 0, index)

    def warp_to_grid(self, source: RasterGrid, target: RasterGrid) -> ImageData:
        """Reproject bilinearly from the grid `source` to the grid `target`."""
        layers = [*np.moveaxis(self.rgb, 2, 0), *([] if self.spectral_index is None else [self.spectral_index])]
        stack = np.where(self.valid_mask, np.array(layers, np.float32), np.float32("nan"))
        warped = warp_array(stack, source, target, np.nan, Resampling.bilinear)
        valid = ~np.isnan(warped[0])
        warped = np.nan_to_num(warped)
        rgb = np.dstack((warped[:3] + 0.5).astype(np.uint8))
        return ImageData(rgb, valid, None if self.spectral_index is None else warped[3])

    def pad_to_shape(self, shape: tuple[int, int]) -> ImageData:
        """Pad the bottom and right edges to `shape` by reflection."""
        if self.valid_mask.shape == shape:
            return self
        indices = (
            np.pad(np.arange(length), (0, target_length - length), "symmetric")
            for length, target_length in zip(self.valid_mask.shape, shape, strict=True)
        )
        return self[np.ix_(*indices)]

    def fill_nodata_by_reflection(self) -> ImageData:
        """Fill nodata by reflecting valid pixels. A model would treat black fill as shadow or water."""
        if self.valid_mask.all() or not self.valid_mask.any():
            return self
        from scipy import ndimage

        interior_mask = ndimage.minimum_filter(self.valid_mask, 2 * _FRINGE_WIDTH + 1)
        interior_mask = interior_mask if interior_mask.any() else self.valid_mask
        nearest = ndimage.distance_transform_edt(~interior_mask, return_distances=False, return_indices=True)
        limits = np.array(interior_mask.shape)[:, None, None] - 1
        mirrored = (2 * nearest - np.indices(interior_mask.shape)).clip(0, limits)
        filled = self[tuple(np.where(interior_mask[tuple(mirrored)], mirrored, nearest))]
        return ImageData(filled.rgb, self.valid_mask, filled.spectral_index)


def warp_array(
    layers: NDArray, source: RasterGrid, target: RasterGrid, nodata: float | None, resampling: Resampling
) -> NDArray:
    """Reproject (layers, rows, columns) from the grid `source` to the grid `target`."""
    source = source.wrap_to_grid(target)
    warped = np.full((len(layers), target.height, target.width), nodata or 0, layers.dtype)
    # GDAL requires a CRS. If both grids lack one, the choice has no effect.
    reproject(
        layers,
        warped,
        src_transform=source.transform,
        src_crs=source.crs or "EPSG:3857",
        src_nodata=nodata,
        dst_transform=target.transform,
        dst_crs=target.crs or "EPSG:3857",
        dst_nodata=nodata,
        resampling=resampling,
    )
    return warped
