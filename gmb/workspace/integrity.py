"""Detect truncated GeoTIFF and GeoPackage outputs without decoding them in full."""

import itertools
from functools import lru_cache
from pathlib import Path

from rasterio.io import DatasetReader

from gmb.errors import GmbError
from gmb.geo.grid import PixelBounds
from gmb.geo.raster_io import DatasetPool, read_bands
from gmb.geo.vector_io import read_layer_fields
from gmb.storage.hashing import get_file_signature


def is_intact(path: Path) -> bool:
    """Return whether a GeoTIFF or a GeoPackage that gmb wrote exists and is complete."""
    try:
        return _is_readable(get_file_signature(path))
    except FileNotFoundError:
        return False


@lru_cache(maxsize=2**14)
def _is_readable(signature: tuple[str, int, int]) -> bool:
    path = Path(signature[0])
    with path.open("rb"):  # a permission error is not corruption
        pass
    try:
        if path.suffix == ".gpkg":
            read_layer_fields(path)  # SQLite compares the file's size with its header
            return True
        with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
            read_bands(dataset, range(dataset.count), PixelBounds(0, 0, 1, 1).translate(*_find_last_tile(dataset)))
    except GmbError:
        return False
    return True


def _find_last_tile(dataset: DatasetReader) -> tuple[int, int]:
    """Return the top left pixel of the tile that ends a Cloud Optimized GeoTIFF. A sparse one omits empty tiles."""
    height, width = dataset.block_shapes[0]
    tops = range(0, dataset.height, height)
    lefts = range(0, dataset.width, width)
    for top, left in itertools.product(reversed(tops), reversed(lefts)):
        if dataset.get_tag_item(f"BLOCK_OFFSET_{left // width}_{top // height}", "TIFF", 1):
            return top, left
    return tops[-1], lefts[-1]
