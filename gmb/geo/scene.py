"""Read one raster or a mosaic of rasters as a scene, for training, prediction and display."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gmb.config import ReaderConfig
from gmb.errors import Parameter, PixelSizeError, SceneError, format_list
from gmb.geo.bands import SPECTRAL_INDICES
from gmb.geo.discovery import find_rasters
from gmb.geo.grid import PixelBounds
from gmb.geo.image_data import ImageData, PixelExtent
from gmb.geo.mosaic import (
    compute_mosaic_grid,
    find_previews,
    get_relative_pixel_sizes,
    get_validated_pixel_size,
    rank_by_pixel_size,
)
from gmb.geo.radiometry import RadiometricScale
from gmb.geo.raster_io import DatasetPool, get_decimated_shape
from gmb.geo.raster_source import RasterSource
from gmb.geo.rpc import crop_rpc_tags, estimate_pixel_size
from gmb.geo.scene_description import describe_scene
from gmb.geo.scene_fingerprint import compute_scene_fingerprint
from gmb.geo.scene_radiometry import compute_radiometric_scales
from gmb.geo.source_files import list_source_files
from gmb.geo.spectral_indices import NdviRaster
from gmb.storage.paths import StrPath

MAX_PIXELS = 2 * 10**11
_MAX_READ_PIXELS = 2**23
_PLAUSIBLE_PIXEL_SIZE_RANGE = (0.002, 100)
_SIZE_TOLERANCE = 1.02


class Scene:
    """One raster, or a mosaic of rasters, on one grid.

    Args:
        sources: Files, directories, glob patterns or URLs.
        reader_config: Overrides for the detected band roles, nodata, scaling and georeferencing.
        dataset_pool: A pool that many scenes have in common, which bounds their open files.
        ndvi: A separate NDVI raster that replaces the NDVI of the scene's bands.
    """

    def __init__(
        self,
        sources: StrPath | Iterable[StrPath],
        reader_config: ReaderConfig | None = None,
        dataset_pool: DatasetPool | None = None,
        ndvi: NdviRaster | None = None,
    ) -> None:
        self._ndvi = ndvi
        self.reader_config = reader_config or ReaderConfig()
        self.paths = find_rasters(sources)
        self._dataset_pool = dataset_pool or DatasetPool()
        raster_sources = [RasterSource(path, self.reader_config, self._dataset_pool) for path in self.paths]
        self.skipped_previews = find_previews(raster_sources, self.name)
        self.raster_sources = [source for source in raster_sources if source not in self.skipped_previews]
        self.relative_pixel_sizes = get_relative_pixel_sizes(self.raster_sources, self.name)
        self.source_ranks = rank_by_pixel_size(self.relative_pixel_sizes)
        self.grid = compute_mosaic_grid(self.raster_sources, self.name)
        self._footprints = np.array([self.grid.compute_footprint(source.grid) for source in self.raster_sources])
        self._is_aligned = [self.grid.is_aligned_with(source.grid) for source in self.raster_sources]
        if ndvi:
            ndvi.check_coverage(self.grid, self.paths[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._dataset_pool.close()

    @property
    def name(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else format_list((path.name for path in self.paths), 3)

    @property
    def has_ndvi(self) -> bool:
        return self.has_spectral_index("ndvi")

    def has_spectral_index(self, spectral_index: str) -> bool:
        return (spectral_index == "ndvi" and self._ndvi is not None) or all(
            source.has_spectral_index(spectral_index) for source in self.raster_sources
        )

    @cached_property
    def source_files(self) -> list[Path]:
        """Every local file that the scene reads, at any depth, with sidecars."""
        return list(dict.fromkeys(file for path in self.paths for file in list_source_files(path)))

    @property
    def fingerprint(self) -> str:
        """A digest that changes if a source file or the reader configuration changes."""
        return compute_scene_fingerprint(self, self._dataset_pool)

    def check_size(self, box: PixelBounds) -> None:
        """Raise SceneError if `box`, the area to be processed, has more than `MAX_PIXELS` pixels."""
        height, width = box.shape
        if height * width > MAX_PIXELS:
            raise SceneError(
                t"{self.name} spans {width:,} × {height:,} pixels, and the limit is {MAX_PIXELS / 1e9:.0f} billion. "
                t"Process files that are far apart separately, or select a region with {Parameter('area')}."
            )

    def estimate_cache_bytes(self, rows: int) -> int:
        """Return the block cache size with which a pass over `rows` rows decodes each strip only once."""
        bytes_per_pixel = max(
            (source.row_bytes / source.grid.width for source in self.raster_sources if source.is_striped), default=0
        )
        return int(rows * self.grid.width * bytes_per_pixel)

    @cached_property
    def pixel_size(self) -> tuple[float, float] | None:
        """The ground distance in meters between rows and between columns, or None if it is unknown."""
        if self.reader_config.pixel_size:
            return self.reader_config.pixel_size, self.reader_config.pixel_size
        if self.grid.is_georeferenced:
            return get_validated_pixel_size(self.grid, self.name)
        if self.raster_sources[0].rpc_tags:
            return estimate_pixel_size(self.raster_sources[0].rpc_tags)
        step = self.grid.transform
        size = math.hypot(step.b, step.e), math.hypot(step.a, step.d)
        return (
            size
            if self.grid.has_transform and _PLAUSIBLE_PIXEL_SIZE_RANGE[0] < min(size) < _PLAUSIBLE_PIXEL_SIZE_RANGE[1]
            else None
        )

    def check_source_pixel_sizes(self, max_size: float) -> None:
        """Raise PixelSizeError if a file of the mosaic, or a source of a VRT, has pixels above `max_size` meters."""
        if self.pixel_size is None:
            return
        grid_size = math.sqrt(math.prod(self.pixel_size))
        for source, relative_size in zip(self.raster_sources, self.relative_pixel_sizes.tolist(), strict=True):
            name, enlargement = source.coarsest_source
            size = grid_size * relative_size * enlargement
            if size > _SIZE_TOLERANCE * max_size:
                raise PixelSizeError(
                    t"{name} has pixels of {size:.3g} m in a mosaic of {grid_size:.3g} m, and the model takes at most "
                    t"{max_size:.2g} m. Remove the file from the mosaic, "
                    t"or predict it anyway with {Parameter('resample', value=False)}."
                )

    def get_rpc_tags(self, box: PixelBounds) -> dict[str, str]:
        """Return the RPC metadata for a map of `box`. Empty unless RPCs are the scene's only georeferencing."""
        return crop_rpc_tags(self.raster_sources[0].rpc_tags, box)

    def compute_pixel_areas(self, rows: NDArray, columns: NDArray) -> NDArray | None:
        """Return the ground area of the pixels in square meters. An assumed pixel size gives None."""
        return self.grid.compute_pixel_areas(rows, columns, self.reader_config.pixel_size)

    @cached_property
    def radiometric_scales(self) -> dict[np.dtype, RadiometricScale]:
        """One scale per data type among the files. Raises SceneError if the scene is all nodata."""
        return compute_radiometric_scales(self.raster_sources, self.reader_config, self.name)

    def describe_reader(self) -> dict[str, str]:
        """Return display text for the detected bands, scaling, nodata and pixel size."""
        return describe_scene(self)

    def check_not_truncated(self) -> None:
        """Read the last pixel of each file, which raises SceneError if the file is truncated."""
        for source in self.raster_sources:
            last = PixelBounds(-1, -1, 0, 0).translate(*source.grid.pixel_bounds.shape)
            source.read_raw_values(last, last.shape)

    def find_center_pixel(self) -> tuple[int, int]:
        """Return the center pixel or, if the mosaic has a gap there, the center of the nearest file."""
        middle = np.array(self.grid.pixel_bounds.shape) // 2
        centers = (self._footprints[:, :2] + self._footprints[:, 2:]) // 2
        nearest = centers[np.abs(centers - middle).sum(axis=1).argmin()]
        row, column = (middle if self._find_source_indices(PixelBounds(*middle, *(middle + 1))) else nearest).tolist()
        return row, column

    def intersects_any_source(self, box: PixelBounds) -> bool:
        return bool(self._find_source_indices(box))

    def may_have_data(self, box: PixelBounds) -> bool:
        """Return False if `box` lies outside every file, in a VRT's gap or in absent blocks. Reads no pixels of it."""
        for index in self._find_source_indices(box):
            source = self.raster_sources[index]
            if self._is_aligned[index]:
                top, left = self._footprints[index, :2].tolist()
                source_box = box.translate(-top, -left)
            else:
                part = box.intersect(PixelBounds(*self._footprints[index].tolist())) or box
                source_box = source.grid.compute_footprint(self.grid.get_subgrid(part)).expand(2)
            if source.may_have_data(source_box):
                return True
        return False

    def read_valid_mask(self, box: PixelBounds) -> NDArray[np.bool_]:
        """Return the validity mask of `box`, without reading pixels where the headers suffice."""
        indices = self._find_source_indices(box)
        if not all(self._is_aligned[index] and self.raster_sources[index].is_fully_valid for index in indices):
            return np.vstack([self.read_image(strip).valid_mask for strip in box.split_into_blocks(512, box.shape[1])])
        valid = np.zeros(box.shape, bool)
        for footprint in self._footprints[indices].tolist():
            valid[(PixelBounds(*footprint).intersect(box) or box).to_slices(box)] = True
        return valid

    def read_image(
        self, box: PixelBounds, *, spectral_index: str | None = None, decimation_factor: float = 1
    ) -> ImageData:
        """Read `box`. Pixels outside the scene are nodata. A `decimation_factor` above 1 is meant for display."""
        if spectral_index and not self.has_spectral_index(spectral_index):
            required_bands = " and ".join(SPECTRAL_INDICES[spectral_index])
            raise SceneError(
                t"{spectral_index.upper()} needs the bands {required_bands}, and {self.name} lacks one. "
                t"If it has both, name them with {Parameter('bands')}."
            )
        shape = get_decimated_shape(box, decimation_factor)
        if spectral_index == "ndvi" and self._ndvi:
            return replace(
                self.read_image(box, decimation_factor=decimation_factor),
                spectral_index=self._ndvi.read_ndvi(self.grid, box, shape),
            )
        mosaic = None
        for source_index in self._find_source_indices(box):  # in order of precedence: finest, then first
            slices, pixels = self._read_source(source_index, box, shape, spectral_index)
            if mosaic is None and pixels.valid_mask.shape == shape:
                mosaic = pixels
            else:
                mosaic = mosaic or ImageData.create_empty(shape, spectral_index)
                mosaic[slices].fill_nodata_from(pixels)
            if mosaic.valid_mask.all():
                break
        return mosaic or ImageData.create_empty(shape, spectral_index)

    def read_resampled(
        self, extent: PixelExtent, shape: tuple[int, int], *, spectral_index: str | None = None
    ) -> ImageData:
        """Read `extent`, which must lie within the scene, resampled to `shape`."""
        top, left, bottom, right = extent
        box = PixelBounds(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))
        if box == extent and box.shape == shape:
            return self.read_image(box, spectral_index=spectral_index)
        row_step = (bottom - top) / shape[0]
        if math.prod(box.shape) > _MAX_READ_PIXELS and shape[0] > 1:  # split in two, to bound memory
            rows = shape[0] // 2
            middle = top + rows * row_step
            pixels = ImageData.create_empty(shape, spectral_index)
            pixels[:rows, :].fill_nodata_from(
                self.read_resampled((top, left, middle, right), (rows, shape[1]), spectral_index=spectral_index)
            )
            lower = self.read_resampled(
                (middle, left, bottom, right), (shape[0] - rows, shape[1]), spectral_index=spectral_index
            )
            pixels[rows:, :].fill_nodata_from(lower)
            return pixels
        box = box.expand(math.ceil(max(row_step, (right - left) / shape[1]))).intersect(self.grid.pixel_bounds) or box
        inner = (top - box.top, left - box.left, min(bottom, box.bottom) - box.top, min(right, box.right) - box.left)
        return self.read_image(box, spectral_index=spectral_index).resample_extent(inner, shape)

    def _read_source(
        self, source_index: int, box: PixelBounds, shape: tuple[int, int], spectral_index: str | None
    ) -> tuple[tuple[slice, slice], ImageData]:
        """Return the slices of an array of `shape` that one file covers of `box`, and the file's pixels there."""
        source = self.raster_sources[source_index]
        footprint = PixelBounds(*self._footprints[source_index].tolist())
        scale = self.radiometric_scales[source.dtype]
        part = footprint.intersect(box) or box
        rows, columns = (
            slice(math.floor(span.start * count / length), math.ceil(span.stop * count / length))
            for span, count, length in zip(part.to_slices(box), shape, box.shape, strict=True)
        )
        size = rows.stop - rows.start, columns.stop - columns.start
        if self._is_aligned[source_index]:
            return (rows, columns), source.read_image(
                part.translate(-footprint.top, -footprint.left), size, scale, spectral_index
            )
        target = self.grid.get_subgrid(part, size)
        source_box = source.grid.compute_footprint(target).expand(2).intersect(source.grid.pixel_bounds)
        if source_box is None:
            return (rows, columns), ImageData.create_empty(size, spectral_index)
        decimated_shape = get_decimated_shape(
            source_box, 1 if shape == box.shape else max(1, max(source_box.shape) / max(size))
        )
        pixels = source.read_image(source_box, decimated_shape, scale, spectral_index)
        return (rows, columns), pixels.warp_to_grid(source.grid.get_subgrid(source_box, decimated_shape), target)

    def _find_source_indices(self, box: PixelBounds) -> list[int]:
        top, left, bottom, right = self._footprints.T
        indices = np.flatnonzero((top < box.bottom) & (bottom > box.top) & (left < box.right) & (right > box.left))
        return indices[np.argsort(self.source_ranks[indices], kind="stable")].tolist()


def share_radiometric_scales(scenes: Sequence[Scene]) -> None:
    """Give all `scenes` the same radiometric scales, which preserves brightness differences between tiles."""
    raster_sources = [source for scene in scenes for source in scene.raster_sources]
    first_path = scenes[0].paths[0]
    name = str(first_path.parent) if isinstance(first_path, Path) else str(first_path)
    scales = compute_radiometric_scales(raster_sources, scenes[0].reader_config, name)
    for scene in scenes:
        scene.radiometric_scales = scales


def list_data_blocks(scene: Scene, area: PixelBounds, shape: tuple[int, ...]) -> list[PixelBounds]:
    """Split `area` row by row into blocks of `shape`, and keep those that may hold data."""
    rows = filter(scene.may_have_data, area.split_into_blocks(shape[0], area.shape[1]))
    return [block for row in rows for block in row.split_into_blocks(*shape) if scene.may_have_data(block)]
