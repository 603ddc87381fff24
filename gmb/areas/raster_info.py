"""Inspect a classified raster: its grid, its classes, and how its values encode them."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.areas.stored_classes import (
    build_stored_decoder,
    check_class_order,
    check_raster_class_order,
    find_prediction_metadata,
)
from gmb.classes import NO_DATA
from gmb.datasets.label_decoder import LabelDecoder
from gmb.datasets.label_reader import MAX_VALUE_COUNT, MaskValue
from gmb.datasets.label_schema import LABEL_PRESETS, LabelSchema, LabelValue
from gmb.datasets.raster_labels import NodataPolicy, RasterLabelReader
from gmb.errors import AreaError, Parameter, format_list
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.nodata import MaskedRaster
from gmb.geo.raster_io import DatasetPool, read_grid
from gmb.geo.scene import MAX_PIXELS
from gmb.inference.map_metadata import MapMetadata

BLOCK_SIZE = 1024
_MIN_CACHE_BYTES = 2**26
_MAX_CACHE_BYTES = 2**31


@dataclass(frozen=True)
class ClassRasterInfo:
    """Everything about a classified raster except its pixels. It holds no open file."""

    path: Path
    grid: RasterGrid
    classes: tuple[str, ...]
    metadata: MapMetadata
    """What a raster that is derived from this one records in its tags."""
    decoder: LabelDecoder | None
    """None if the values are class indices."""
    cache_bytes: int
    """With a smaller block cache, GDAL would decode each strip again for every block in a row."""

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """The pixel's height and width in meters, from the georeferencing or else from the metadata."""
        size = self.metadata.pixel_size
        return self.grid.pixel_size or ((size, size) if size else None)

    def compute_pixel_areas(self, bounds: PixelBounds) -> NDArray[np.float64]:
        """Return each pixel's area in m², with shape (1, 1) if uniform. Without a pixel size, the area is 1."""
        pixel_areas = self.grid.compute_block_pixel_areas(bounds, self.metadata.pixel_size)
        return np.ones((1, 1)) if pixel_areas is None else pixel_areas


def read_raster_info(path: Path, labels: str | None = None, pixel_size: float | None = None) -> ClassRasterInfo:
    """Inspect the raster at `path`. Unless it is encoded as gmb writes it, this reads all of its pixels.

    Args:
        path: A classified raster in any format and encoding.
        labels: The class of each value, as for `ClassificationConfig.labels`.
        pixel_size: Meters per pixel, for a raster without georeferencing.
    """
    with DatasetPool() as dataset_pool:
        with dataset_pool.acquire_dataset(path) as dataset:
            grid = read_grid(dataset)
            is_striped = dataset.block_shapes[0][1] > BLOCK_SIZE
            bytes_per_pixel = sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)
        if math.prod(grid.pixel_bounds.shape) > MAX_PIXELS:
            raise AreaError(f"{path} has over {MAX_PIXELS / 1e9:.0f} billion pixels, which is the limit.")
        if pixel_size and grid.is_georeferenced:
            raise AreaError(t"{path} has coordinates, which define its pixel size. Omit {Parameter('pixel_size')}.")
        raster = MaskedRaster(path, dataset_pool)
        if raster.has_mask:
            bytes_per_pixel += 1
        strip_bytes = bytes_per_pixel * grid.width * min(BLOCK_SIZE, grid.height) if is_striped else 0
        cache_bytes = min(_MIN_CACHE_BYTES + strip_bytes, _MAX_CACHE_BYTES)

        prediction = find_prediction_metadata(path)
        metadata = prediction.metadata if prediction else MapMetadata()
        if not grid.pixel_size:
            metadata = _record_pixel_size(metadata, grid, pixel_size)
        # A preset describes a dataset's masks, never a map that gmb wrote.
        if labels and labels.strip().casefold() not in LABEL_PRESETS:
            prediction = None
        is_rgb = len(raster.band_indices) > 1
        with limit_block_cache(cache_bytes):
            if prediction and not is_rgb and raster.dtype == np.uint8 and raster.nodata_value == NO_DATA:
                check_raster_class_order(prediction, raster, list_data_blocks(raster, grid))
                return ClassRasterInfo(path, grid, prediction.classes, metadata, None, cache_bytes)
            reader = RasterLabelReader(path, grid, dataset_pool, NodataPolicy.DECLARED)
            reader.check_lossless()
            value_counts = _count_values(reader, list_data_blocks(raster, grid))
        if prediction:
            decoder = build_stored_decoder(prediction, value_counts, is_rgb=is_rgb)
            class_indices = [decoder.get_class_index(value) for value in value_counts]
            check_class_order(prediction, np.bincount(class_indices, list(value_counts.values()), NO_DATA))
        else:
            decoder = LabelDecoder.from_readers([reader], value_counts, labels)
            values = {decoder.get_label_value(value) for value in value_counts}
            metadata = metadata.model_copy(update={"value_description": _describe_values(values, decoder.schema)})
    return ClassRasterInfo(path, grid, decoder.schema.class_names, metadata, decoder, cache_bytes)


def list_data_blocks(raster: MaskedRaster, grid: RasterGrid) -> list[PixelBounds]:
    """List the blocks that may contain data, according to the file header."""
    return list(filter(raster.may_have_data, grid.pixel_bounds.split_into_blocks(BLOCK_SIZE, BLOCK_SIZE)))


def _count_values(reader: RasterLabelReader, blocks: list[PixelBounds]) -> Counter[MaskValue]:
    value_counts: Counter[MaskValue] = Counter()
    for block in blocks:
        value_counts.update(reader.count_values(block))
        if len(value_counts) > MAX_VALUE_COUNT:
            raise AreaError(f"{reader.path} has over {MAX_VALUE_COUNT} unique values, so it is not a class raster.")
    if not value_counts:
        raise AreaError(f"{reader.path} contains only nodata.")
    return value_counts


def _describe_values(values: set[LabelValue], schema: LabelSchema) -> str:
    class_names = dict(enumerate(schema.class_names))
    sorted_values = sorted(values, key=lambda value: (len(str(value)), str(value)))
    descriptions = [f"{value}: {class_names.get(schema.value_to_class[value], 'no data')}" for value in sorted_values]
    return format_list(descriptions, 20)


def _record_pixel_size(metadata: MapMetadata, grid: RasterGrid, override: float | None) -> MapMetadata:
    """Set the pixel size of a map without georeferencing. A recorded size does not apply to a resized map."""
    is_resized = metadata.area is not None and metadata.area.shape != grid.pixel_bounds.shape
    pixel_size = override or (None if is_resized else metadata.pixel_size)
    settings = metadata.settings | {"pixel_size": pixel_size}
    return metadata.model_copy(update={"settings": settings, "area": grid.pixel_bounds})
