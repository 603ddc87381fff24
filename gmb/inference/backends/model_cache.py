"""A disk cache of exported and compiled OpenVINO models, so that a cached model starts without torch."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.storage.atomic import write_text_atomically
from gmb.storage.disk_cache import DiskCache, evict_lru_files, get_cache_directory
from gmb.storage.paths import get_disk_usage

MAX_CACHE_BYTES = 4 * 2**30


def get_model_cache_directory(key: str) -> Path:
    """Return the directory of one model's files, and mark it as recently used."""
    directory = _get_disk_cache().get_path(key)
    directory.mkdir(exist_ok=True)
    return directory


def write_checksum(path: Path) -> None:
    """Write the checksum that `read_verified` checks, beside `path`."""
    write_text_atomically(path.with_name(f"{path.name}.crc"), str(zlib.crc32(np.memmap(path, np.uint8, "r").data)))


def read_verified(path: Path) -> NDArray[np.uint8]:
    """Memory-map `path` and verify its checksum. OpenVINO itself does not detect corrupt weights.

    Raises:
        ValueError: If the checksum does not match.
    """
    content = np.memmap(path, np.uint8, "c")
    if zlib.crc32(content.data) != int(path.with_name(f"{path.name}.crc").read_bytes()):
        raise ValueError(f"{path} is corrupt: its checksum does not match")
    return content


def evict_cached_models(current_directory: Path) -> None:
    """Enforce `MAX_CACHE_BYTES`: evict other models first, then the oldest window shapes in `current_directory`."""
    _get_disk_cache().evict_entries(protected_path=current_directory)
    with suppress(OSError):  # another process may be evicting too
        shape_files = [*current_directory.glob("*.blob"), *current_directory.glob("graph-*.bin")]
        older_files = sorted(shape_files, key=os.path.getmtime)[:-1]
        protected_bytes = get_disk_usage(current_directory) - sum(map(get_disk_usage, older_files))
        evict_lru_files(older_files, MAX_CACHE_BYTES - protected_bytes)


def _get_disk_cache() -> DiskCache:
    return DiskCache(get_cache_directory() / "graphs", MAX_CACHE_BYTES)
