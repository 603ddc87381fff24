"""Read labels from a grayscale, palette or RGB mask."""

from enum import StrEnum, auto
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp

from gmb.classes import NO_DATA
from gmb.datasets.label_reader import NODATA_CODE, LabelReader, MaskValue
from gmb.errors import DatasetError
from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.nodata import MaskedRaster
from gmb.geo.orientation import UPRIGHT, get_orientation
from gmb.geo.raster_io import DatasetPool, read_grid

_MAX_OFFSET_PIXELS = 2
_GRAY_TO_RGB = 0x010101


class NodataPolicy(StrEnum):
    """Which pixels of a mask are nodata."""

    DECLARED = auto()
    """All that the file declares, by its nodata value, mask band or alpha band, and NaN."""
    NONZERO_VALUE = auto()
    """Only NaN and a single-band mask's non-zero nodata value, which are read as 255. Data version 1 uses this."""


class RasterLabelReader(LabelReader):
    """A mask raster. Its codes are the pixel values, or packed `0xRRGGBB` colors."""

    def __init__(self, path: Path, grid: RasterGrid, dataset_pool: DatasetPool, nodata_policy: NodataPolicy) -> None:
        super().__init__(path, grid)
        self._dataset_pool = dataset_pool
        self._nodata_policy = nodata_policy

    @override
    def read_codes(self, bounds: PixelBounds) -> NDArray:
        bands, valid_mask = self._raster.read_masked(bounds)
        if self._nodata_policy is NodataPolicy.DECLARED:
            codes = _pack_rgb(np.where(valid_mask, bands, 0)) if self._is_rgb else bands[0]
            if codes.dtype == np.uint8 and valid_mask.all():
                return codes
            return self._convert_to_integers(codes, valid_mask, NODATA_CODE)
        if self._is_rgb:
            return _pack_rgb(bands)
        codes = bands[0]
        nodata = self._raster.nodata_value or NO_DATA
        if codes.dtype == np.uint8 and nodata == NO_DATA:
            return np.asarray(codes)
        return self._convert_to_integers(codes, np.isfinite(codes) & (codes != nodata), NO_DATA)

    @override
    def get_values(self, codes: list[int]) -> list[MaskValue]:
        if self._is_rgb:
            return [
                MaskValue(code & 255 if code == (code & 255) * _GRAY_TO_RGB else None, f"#{code:06x}") for code in codes
            ]
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            palette = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else {}
        return [MaskValue(code, f"#{bytes(palette[code][:3]).hex()}" if code in palette else None) for code in codes]

    @override
    def get_nodata_value(self) -> MaskValue | None:
        nodata = self._raster.nodata_value
        if nodata is None or not float(nodata).is_integer():
            return None
        return self.get_values([int(nodata) * _GRAY_TO_RGB if self._is_rgb else int(nodata)])[0]

    def check_lossless(self) -> None:
        """Raise if the mask has JPEG compression."""
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            compression = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
            is_jpeg = "JPEG" in (dataset.driver, *compression.split())
        if is_jpeg:
            raise DatasetError(
                f"{self.path} has JPEG compression, which is lossy and changes class values. "
                "Export it again from its source as PNG or as a losslessly compressed TIFF."
            )

    def check_size(self, image_path: Path) -> None:
        """Raise unless the mask has the image's width and height."""
        mask_grid = self._mask_grid
        if mask_grid.pixel_bounds == self.grid.pixel_bounds:
            return
        with self._dataset_pool.acquire_dataset(image_path) as dataset:
            is_reoriented = get_orientation(dataset) != UPRIGHT
        if is_reoriented and mask_grid.pixel_bounds.shape[::-1] == self.grid.pixel_bounds.shape:
            raise DatasetError(
                f"{image_path} has an EXIF orientation tag that rotates it, and {self.path} fits only its unrotated "
                "pixels. Remove the tag from the image, or rotate the mask."
            )
        raise DatasetError(
            f"{self.path} has {mask_grid.width} × {mask_grid.height} pixels, "
            f"but its image {image_path} has {self.grid.width} × {self.grid.height}."
        )

    def check_location(self, image_path: Path, *, is_crs_overridden: bool) -> None:
        """Raise if the mask and the image both have map coordinates, and their corners do not coincide."""
        mask_grid = self._mask_grid
        if not (has_map_coordinates(mask_grid) and has_map_coordinates(self.grid)):
            return
        is_comparable = mask_grid.is_georeferenced and self.grid.is_georeferenced and not is_crs_overridden
        crs = mask_grid.crs if is_comparable else self.grid.crs
        corners = np.array([[0, 0, mask_grid.height, mask_grid.height], [0, mask_grid.width, 0, mask_grid.width]])
        xs, ys = mask_grid.transform @ (corners[1], corners[0])
        try:
            offsets = np.array(self.grid.to_pixel_coordinates(xs, ys, crs)) - corners
        except GdalError:  # outside the domain of the image's CRS
            offsets = np.full(corners.shape, np.inf)
        if not (np.hypot(*offsets) <= _MAX_OFFSET_PIXELS).all():
            raise DatasetError(
                f"{self.path} is offset from its image {image_path} by more than {_MAX_OFFSET_PIXELS} pixels. "
                "Check that they belong together, and warp the mask onto the image's grid."
            )

    @cached_property
    def _raster(self) -> MaskedRaster:
        return MaskedRaster(self.path, self._dataset_pool)

    @cached_property
    def _mask_grid(self) -> RasterGrid:
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            return read_grid(dataset)

    @property
    def _is_rgb(self) -> bool:
        return len(self._raster.band_indices) == 3

    def _convert_to_integers(self, codes: NDArray, valid_mask: NDArray[np.bool_], nodata_code: int) -> NDArray:
        with np.errstate(invalid="ignore"):
            integer_codes = codes.astype(np.int32)
        if (is_invalid := valid_mask & (integer_codes != codes)).any():
            raise DatasetError(f"{self.path} contains the value {codes[is_invalid][0]}; expected integer classes.")
        integer_codes[~valid_mask] = nodata_code
        return integer_codes


def has_map_coordinates(grid: RasterGrid) -> bool:
    """Return whether the transform locates the grid. Image editors write placeholders whose origin is at x = 0."""
    return grid.is_georeferenced or (grid.has_transform and abs(grid.transform.c) > 1)


def _pack_rgb(bands: NDArray) -> NDArray[np.int32]:
    red, green, blue = bands.astype(np.int32)
    return np.asarray(red << 16 | green << 8 | blue)
