"""Read one file of a scene: its band roles, calibration and validity."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.errors import CRSError

from gmb.config import ReaderConfig
from gmb.errors import ConfigError, SceneError
from gmb.geo.bands import RGB_ROLES, BandMetadata, detect_band_roles, is_mask_band
from gmb.geo.collar import SPECKLE_RADIUS, Collar, find_collars
from gmb.geo.grid import PixelBounds
from gmb.geo.image_data import ImageData
from gmb.geo.nodata import MaskedRaster
from gmb.geo.orientation import UPRIGHT, get_orientation
from gmb.geo.radiometry import RadiometricScale
from gmb.geo.raster_io import DatasetPool, get_decimated_shape, get_sample_bounds, read_bands, read_grid
from gmb.geo.remote import RasterPath, RemotePath, is_remote_name, redact_url
from gmb.geo.spectral_indices import compute_normalized_difference, decode_ndvi
from gmb.geo.vrt import find_most_enlarged_source, list_source_names, parse_vrt

_MIN_MASK_SAMPLE_PIXELS = 1000
_MAX_SCANNED_PIXELS = 2**28


class RasterSource:
    """One raster file of a scene."""

    def __init__(self, path: RasterPath, reader_config: ReaderConfig, dataset_pool: DatasetPool) -> None:
        self.path = path
        self._reader_config = reader_config
        self._dataset_pool = dataset_pool
        with dataset_pool.acquire_dataset(path) as dataset:
            self.grid = read_grid(dataset, _parse_crs(reader_config.crs))
            tags = [tag.name for tag in dataset.colorinterp]
            is_8_bit = set(dataset.dtypes[:3]) == {"uint8"}
            metadata = BandMetadata(path, dataset.descriptions, tags, is_8_bit, dataset.driver == "PNG", self._is_mask)
            self.band_layout = detect_band_roles(metadata, reader_config.bands)
            red = self.band_layout.rgb_indices[0]
            if dataset.dtypes[red].startswith("complex"):
                raise SceneError(f"{path} has complex values, as in radar data. The model needs red, green and blue.")
            if "GMB_FORMAT" in dataset.tags():
                raise SceneError(f"{path} is an output of gmb predict, not imagery.")
            self.calibrations = {
                role: (scale, offset)
                for role, scale, offset in zip(self.band_layout.roles, dataset.scales, dataset.offsets, strict=True)
                if role not in ("alpha", "other") and scale and (scale, offset) != (1, 0)
            }
            """The scale and offset of each band that declares them, by role."""
            self.is_calibrated = any(role in self.calibrations for role in RGB_ROLES)
            self.dtype = np.dtype(np.float32 if self.is_calibrated else dataset.dtypes[red])
            """The data type of the RGB bands after their scale and offset are applied."""
            bits = int(dataset.tags(red + 1, "IMAGE_STRUCTURE").get("NBITS", 0))
            self.bit_depth = bits if bits and not self.is_calibrated else None
            self.rpc_tags: dict[str, str] = {} if self.grid.has_transform else dataset.tags(ns="RPC")
            self.is_reoriented = get_orientation(dataset) != UPRIGHT
            self._vrt = parse_vrt(dataset)
            self.masked_raster = MaskedRaster(
                path,
                dataset_pool,
                self.band_layout.rgb_indices,
                self.band_layout.find_band_index("alpha"),
                reader_config.nodata,
            )
            self.nodata_value = self.masked_raster.nodata_value
            self.has_mask = self.masked_raster.has_mask
            self.is_striped = dataset.block_shapes[red][1] == dataset.width
            self.row_bytes = dataset.width * dataset.count * self.masked_raster.dtype.itemsize

    @cached_property
    def remote_signature(self) -> tuple[object, ...]:
        """A signature from sampled pixels, which replaces the size and modification time of a remote file."""
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            patches = [read_bands(dataset, [0], box) for box in get_sample_bounds(self.grid.pixel_bounds, 2, 16)]
        checksums = [zlib.crc32(patch.data) for patch in patches]
        return self.path.name, self.grid.pixel_bounds.to_digest_key(), self.grid.transform[:6], checksums

    @property
    def is_remote(self) -> bool:
        """Whether the file, or a source of a VRT, is on a server."""
        source_names = [] if self._vrt is None else list_source_names(self._vrt)
        return isinstance(self.path, RemotePath) or any(map(is_remote_name, source_names))

    @cached_property
    def coarsest_source(self) -> tuple[str, float]:
        """The name of the coarsest raster that is visible in this file, and its pixel size in this file's pixels."""
        if self._vrt is None:
            return str(self.path), 1
        with self._dataset_pool.acquire_dataset(self.path):
            name, enlargement = find_most_enlarged_source(self._vrt)
        return (f"{redact_url(name)} in {self.path}" if name else str(self.path)), enlargement

    def has_spectral_index(self, spectral_index: str) -> bool:
        return set(self.band_layout.get_source_roles(spectral_index)) <= set(self.band_layout.roles)

    @cached_property
    def has_overviews(self) -> bool:
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            return bool(dataset.overviews(1))

    @cached_property
    def detected_collars(self) -> list[Collar]:
        if not self._reader_config.collar or self.has_mask or self._has_transparent_pixels:
            return []
        return find_collars(self._read_colors, self.grid.pixel_bounds, self.nodata_value)

    @property
    def is_fully_valid(self) -> bool:
        """Whether every pixel is known to be valid, without reading pixels."""
        return self.masked_raster.is_fully_valid and not self.detected_collars

    def may_have_data(self, box: PixelBounds) -> bool:
        """Return False if `box` is known to be nodata without reading its pixels."""
        if not self.masked_raster.may_have_data(box):
            return False
        if self.masked_raster.stored_blocks.intersects_bounds(box):
            return True
        return not self.has_mask and not any(
            collar.value == 0 and collar.contains_bounds(box) for collar in self.detected_collars
        )

    def describe_mask(self) -> list[str]:
        """Return display text for each way in which this file marks nodata."""
        alpha = self.band_layout.find_band_index("alpha")
        return [
            *([f"the value {self.nodata_value:g}"] if self.nodata_value is not None else []),
            *(["the file's mask"] if self.has_mask else []),
            *([f"band {alpha + 1} as alpha"] if alpha is not None else []),
            *(["gaps between the VRT's sources"] if self.masked_raster.has_gaps else []),
            *(f"a {collar.name} collar" for collar in self.detected_collars),
        ]

    def read_image(
        self, box: PixelBounds, shape: tuple[int, int], radiometric_scale: RadiometricScale, spectral_index: str | None
    ) -> ImageData:
        """Read `box`, which must lie within the file, decimated to `shape`."""
        sources = self.band_layout.get_source_roles(spectral_index) if spectral_index else ()
        roles = list(dict.fromkeys((*RGB_ROLES, *sources)))
        values, valid = self.read_raw_values(box, shape, roles[3:])
        rgb = np.dstack(list(radiometric_scale(self._calibrate(values[:3], RGB_ROLES))))
        if not spectral_index:
            return ImageData(rgb, valid)
        stored = values[[roles.index(role) for role in sources]]
        bands = self._calibrate(stored, sources)
        if len(bands) == 2:
            index_values = compute_normalized_difference(*bands)
        else:
            index_values = np.nan_to_num(decode_ndvi(*bands)).clip(-1, 1)
        if self.nodata_value is not None and not 0 <= self.nodata_value <= 255:
            index_values[(stored == self.nodata_value).any(axis=0)] = 0
        return ImageData(rgb, valid, index_values)

    def _calibrate(self, values: NDArray, roles: Sequence[str]) -> NDArray:
        """Apply the declared scale and offset to the bands with these `roles`, which are the first axis of `values`."""
        if not any(role in self.calibrations for role in roles):
            return values
        calibrations = [self.calibrations.get(role, (1, 0)) for role in roles]
        with np.errstate(over="ignore"):  # nodata can be the minimum float
            bands = [
                band * np.float64(scale) + offset for band, (scale, offset) in zip(values, calibrations, strict=True)
            ]
            return np.array(bands, np.float32)

    def read_raw_values(
        self, box: PixelBounds, shape: tuple[int, int], extra_roles: Sequence[str] = ()
    ) -> tuple[NDArray, NDArray[np.bool_]]:
        """Return the stored values of red, green, blue and `extra_roles`, and the validity mask."""
        is_decimated = shape != box.shape
        # Speckle just outside the box extends into it, and the result must not depend on the block layout.
        is_speckled = not is_decimated and any(collar.tolerance for collar in self.detected_collars)
        outer = box
        if is_speckled:
            outer = box.expand(SPECKLE_RADIUS).intersect(self.grid.pixel_bounds) or box
        shape = shape if is_decimated else outer.shape
        values, valid = self.masked_raster.read_masked(
            outer, shape, [self.band_layout.roles.index(role) for role in extra_roles]
        )
        for collar in self.detected_collars:
            valid &= ~collar.compute_mask(values[:3], outer)
        rows, columns = box.to_slices(outer) if is_speckled else (slice(None), slice(None))
        return values[:, rows, columns], valid[rows, columns]

    def sample_valid_values(self, patches_per_side: int) -> NDArray:
        """Return (bands, pixels) of valid, calibrated RGB and NIR values. Empty only if the file is all nodata."""
        extra_roles = ["nir"] if "nir" in self.band_layout.roles and "ndvi" not in self.band_layout.roles else []

        def read_valid_values(boxes: Sequence[PixelBounds]) -> NDArray:
            reads = [self.read_raw_values(box, box.shape, extra_roles) for box in boxes]
            return np.concatenate([values[:, valid] for values, valid in reads], axis=1)

        sample = read_valid_values(get_sample_bounds(self.grid.pixel_bounds, patches_per_side, 64))
        if not sample.size:
            samples = map(read_valid_values, self._iterate_search_boxes())
            sample = next((values for values in samples if values.size), sample)
        sample = sample[:, :: max(1, sample.shape[1] // 2**17)]
        return np.nan_to_num(self._calibrate(sample, [*RGB_ROLES, *extra_roles]))

    def _iterate_search_boxes(self) -> Iterator[list[PixelBounds]]:
        """Yield groups of boxes that together cover every pixel that may have data."""
        regions = [self.grid.pixel_bounds]
        if math.prod(self.grid.pixel_bounds.shape) > _MAX_SCANNED_PIXELS:
            regions = list(self.masked_raster.stored_blocks.iterate_bounds())
            if regions:
                yield [
                    patch.translate(region.top, region.left)
                    for region in regions[:: math.ceil(len(regions) / 32)]
                    for patch in get_sample_bounds(PixelBounds(0, 0, *region.shape), 2, 64)
                ]
        for region in regions:
            width = region.shape[1]
            yield from (
                [strip]
                for strip in region.split_into_blocks(max(1, 2**22 // width), width)
                if self.may_have_data(strip)
            )

    @property
    def _has_transparent_pixels(self) -> bool:
        return (
            "alpha" in self.band_layout.roles
            and self.masked_raster.alpha_range[0] <= self.masked_raster.alpha_threshold
        )

    def _is_mask(self, band: int) -> bool:
        """Return whether `band` is a mask. Gray pixels are excluded, as every band looks like a mask in a collar."""
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            bands = [band, *[other for other in range(dataset.count) if other != band][:3]]
        sample = self._sample_bands(bands)
        if _has_color(sample).sum() < _MIN_MASK_SAMPLE_PIXELS < self.grid.height * self.grid.width / 64:
            with self._dataset_pool.acquire_dataset(self.path, use_overviews=False) as dataset:
                shape = get_decimated_shape(self.grid.pixel_bounds, max(1, max(self.grid.pixel_bounds.shape) / 1024))
                sample = read_bands(dataset, bands, self.grid.pixel_bounds, shape).reshape(len(bands), -1)
        return is_mask_band(sample[0, _has_color(sample)] if _has_color(sample).any() else sample[0])

    def _sample_bands(self, bands: list[int]) -> NDArray:
        with self._dataset_pool.acquire_dataset(self.path) as dataset:
            patches = [read_bands(dataset, bands, box) for box in get_sample_bounds(self.grid.pixel_bounds, 4, 64)]
        return np.concatenate([patch.reshape(len(bands), -1) for patch in patches], axis=1)

    def _read_colors(self, box: PixelBounds, shape: tuple[int, int] | None) -> NDArray:
        # The same pixels must give the same collar with and without overviews.
        with self._dataset_pool.acquire_dataset(self.path, use_overviews=shape is None) as dataset:
            return read_bands(dataset, self.band_layout.rgb_indices, box, shape)


def _has_color(sample: NDArray) -> NDArray:
    return np.asarray(np.ptp(np.nan_to_num(sample[1:]), axis=0) > 0)


def _parse_crs(text: str | None) -> CRS | None:
    try:
        return CRS.from_user_input(int(text) if text.isdecimal() else text) if text else None
    except CRSError as error:
        raise ConfigError(f"{text!r} is not a valid coordinate system. Expected a code such as EPSG:2154.") from error
