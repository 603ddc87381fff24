"""Check a cached raster before it is reused."""

from functools import lru_cache
from pathlib import Path

from gmb.errors import SceneError
from gmb.geo.raster_io import DatasetPool, read_bands, read_grid
from gmb.storage.hashing import get_file_signature

_BLOCK_SIZE = 2048


def is_complete_raster(path: Path) -> bool:
    """Return whether `path` exists and all its pixels can be decoded. Each version of a file is decoded once."""
    return path.is_file() and _can_decode(path, get_file_signature(path))


@lru_cache(maxsize=2**16)
def _can_decode(path: Path, signature: object) -> bool:
    try:
        with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
            for box in read_grid(dataset).pixel_bounds.split_into_blocks(_BLOCK_SIZE, _BLOCK_SIZE):
                read_bands(dataset, range(dataset.count), box)
    except SceneError:
        return False
    return True
