"""Determine pixel validity from nodata values, NaN, mask bands, alpha bands and the gaps of a VRT."""

from collections.abc import Sequence
from functools import cached_property
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags

from gmb.geo.grid import PixelBounds
from gmb.geo.orientation import get_orientation
from gmb.geo.raster_io import DatasetPool, get_sample_bounds, read_bands, read_masks
from gmb.geo.remote import RasterPath, RemotePath
from gmb.geo.sidecars import check_metadata, find_remote_mask
from gmb.geo.source_files import list_source_files
from gmb.geo.sparse import StoredBlocks, get_stored_blocks
from gmb.geo.vrt import list_source_names, may_be_vrt, parse_vrt
from gmb.geo.vrt_coverage import build_coverage_vrt

_MIN_FLOAT = -1e30
"""Values below this are roundings of the minimum float, a common nodata value."""


class MaskedRaster:
    """Reads the value bands of a raster together with their validity. A value that is not declared nodata is data.

    Args:
        path: The raster.
        dataset_pool: The pool that opens it.
        bands: The value bands, zero-based. The default is the first three of a color raster, and else the first. With
            the default, a band that is tagged as alpha is the alpha band.
        alpha_band: The alpha band, where `bands` is given.
        nodata: Overrides the file's nodata value.
    """

    def __init__(
        self,
        path: RasterPath,
        dataset_pool: DatasetPool,
        bands: Sequence[int] | None = None,
        alpha_band: int | None = None,
        nodata: float | None = None,
    ) -> None:
        self.path = path
        self._dataset_pool = dataset_pool
        with dataset_pool.acquire_dataset(path) as dataset:
            if bands is None:
                is_alpha = [tag == ColorInterp.alpha for tag in dataset.colorinterp]
                alpha_band = is_alpha.index(True, 1) if any(is_alpha[1:]) else None
                value_bands = [band for band in range(dataset.count) if band != alpha_band]
                bands = value_bands[:3] if len(value_bands) >= 3 else value_bands[:1]
            self.band_indices = list(bands)
            self.alpha_band = alpha_band
            self.dtype = np.dtype(dataset.dtypes[bands[0]])
            declared = [dataset.nodatavals[band] for band in bands]
            default = next((value for value in declared if value is not None), None)
            self._declared_nodata = [default if value is None else value for value in declared]
            self._overrides_nodata = nodata is not None and nodata != default
            self.nodata_values = self._declared_nodata if nodata is None else [nodata] * len(bands)
            flags = [set(dataset.mask_flag_enums[band]) for band in bands]
            # No flags means a per-band mask. NODATA_VALUES, a nodata color, sets both flags.
            self._mask_bands = [band for band, band_flags in zip(bands, flags, strict=True) if not band_flags]
            if flags[0] - {MaskFlags.nodata} == {MaskFlags.per_dataset}:
                self._mask_bands = self.band_indices[:1]
            root = parse_vrt(dataset)
            self._coverage_vrts = self._build_coverage_vrts(root)
        self._remote_mask = None
        if isinstance(path, RemotePath):
            self._remote_mask = None if self._mask_bands else find_remote_mask(path)
        elif root is None:
            check_metadata(path, dataset_pool)
        else:
            for file in list_source_files(path):
                if file.suffix.lower() not in (".msk", ".ovr"):
                    check_metadata(file, dataset_pool)

    @property
    def nodata_value(self) -> float | None:
        """The nodata value of the first value band."""
        return self.nodata_values[0]

    @property
    def has_mask(self) -> bool:
        return bool(self._mask_bands or self._remote_mask)

    @property
    def has_gaps(self) -> bool:
        """Whether this is a VRT with gaps that its nodata value does not mark."""
        return bool(self._coverage_vrts)

    @property
    def is_fully_valid(self) -> bool:
        """Whether every pixel is valid, as far as the header shows."""
        has_nodata = any(value is not None for value in self.nodata_values)
        return not (has_nodata or self.has_mask or self.has_gaps or self.dtype.kind == "f") and self.alpha_band is None

    def read_masked(
        self, box: PixelBounds, shape: tuple[int, int] | None = None, extra_bands: Sequence[int] = ()
    ) -> tuple[NDArray, NDArray[np.bool_]]:
        """Return the stored values as (bands, rows, columns), and their validity as (rows, columns).

        `box` lies within the raster. A smaller `shape` takes the nearest pixels. `extra_bands` follow the value bands,
        and have no effect on validity.
        """
        alpha_bands = [] if self.alpha_band is None else [self.alpha_band]
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            values = read_bands(dataset, [*self.band_indices, *extra_bands, *alpha_bands], box, shape)
            valid = self._find_valid_values(values[: len(self.band_indices)])
            if self._mask_bands:
                valid &= (read_masks(dataset, self._mask_bands, box, shape) > 0).any(axis=0)
        if self._remote_mask:
            with self._dataset_pool.acquire_dataset(self._remote_mask) as mask:
                valid &= read_bands(mask, [0], box, shape)[0] > 0
        if alpha_bands:
            valid &= values[-1] > self.alpha_threshold
            values = values[:-1]
        if self._coverage_vrts:
            covered = np.zeros(valid.shape, bool)
            for xml in self._coverage_vrts:
                with self._dataset_pool.acquire_derived_dataset(self.path, xml) as coverage:
                    covered |= read_bands(coverage, [0], box, shape)[0] > 0
            valid &= covered
        return values, valid

    def may_have_data(self, box: PixelBounds) -> bool:
        """Return False if `box` is known to be nodata without reading pixels: absent blocks, or a VRT's gaps."""
        absent_is_nodata = self.stored_blocks.is_vrt or self.alpha_band is not None
        absent_is_nodata |= self.nodata_value is not None and not self._overrides_nodata
        absent_is_nodata |= self.nodata_value == 0 and self._declared_nodata[0] in (None, 0)
        return not absent_is_nodata or self.stored_blocks.intersects_bounds(box)

    @cached_property
    def stored_blocks(self) -> StoredBlocks:
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            return get_stored_blocks(dataset)

    @cached_property
    def alpha_range(self) -> tuple[float, float]:
        """The minimum and maximum of a sample of the alpha band."""
        alpha_bands = [] if self.alpha_band is None else [self.alpha_band]
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            extent = PixelBounds(0, 0, *get_orientation(dataset).convert_shape(dataset.shape))
            patches = [read_bands(dataset, alpha_bands, box).ravel() for box in get_sample_bounds(extent, 4, 64)]
        sample = np.nan_to_num(np.concatenate(patches))
        return float(sample.min()), float(sample.max())

    @property
    def alpha_threshold(self) -> float:
        """Half of the opaque value, which tolerates lossy compression."""
        return self.alpha_range[1] / 2 or (0.5 if self.dtype.kind == "f" else 127)

    def _find_valid_values(self, values: NDArray) -> NDArray[np.bool_]:
        valid = np.ones(values.shape[1:], bool)
        if values.dtype.kind == "f":
            valid &= (np.isfinite(values) & (values > _MIN_FLOAT)).all(axis=0)
        declared = [(band, value) for band, value in zip(values, self.nodata_values, strict=True) if value is not None]
        if declared:
            with np.errstate(over="ignore"):
                marked = np.array([band == value for band, value in declared])
            # In a deep shadow or on a white roof, one color alone can reach 0 or 255.
            valid &= ~(marked.all(axis=0) if 0 <= declared[0][1] <= 255 else marked.any(axis=0))
        return valid

    def _build_coverage_vrts(self, root: Element | None) -> list[str]:
        if root is None:
            return []
        is_nested = any(map(may_be_vrt, list_source_names(root)))
        marks_gaps = self.nodata_value is not None and not self._overrides_nodata
        if marks_gaps and not is_nested:
            return []
        coverages = [build_coverage_vrt(root, band) for band in self.band_indices]
        return [xml for xml in coverages if xml] if all(coverages) else []
