"""Directories of recomputable files, with least-recently-used eviction."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from gmb.storage.atomic import remove_temporary_files
from gmb.storage.paths import get_disk_usage

_STALE_WRITE_SECONDS = 3600


def get_cache_directory() -> Path:
    """Return the user's cache directory, which is safe to delete."""
    return Path(os.environ.get("GMB_CACHE") or platformdirs.user_cache_path("gmbformer", appauthor=False))


class DiskCache:
    """A directory whose visible files and subdirectories are cache entries. Processes share it without a lock."""

    def __init__(self, directory: Path, max_bytes: int, pattern: str = "[!.]*") -> None:
        """`pattern` is a glob that selects the entries."""
        self.directory = directory
        self.max_bytes = max_bytes
        self._pattern = pattern

    def get_path(self, name: str) -> Path:
        """Return the path of an entry, which need not exist, and mark the entry as recently used."""
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self.directory / name
        with suppress(OSError):
            os.utime(path)
        return path

    def evict_entries(self, *, reserved_bytes: int = 0, protected_path: Path | None = None) -> None:
        """Remove the least recently used entries until the others fit, and the temporary files of killed writers.

        Args:
            reserved_bytes: Space to leave free for entries that are about to be written.
            protected_path: An entry that is kept, whatever its size.
        """
        with suppress(OSError):  # another process may be evicting too
            remove_temporary_files(self.directory, min_age_seconds=_STALE_WRITE_SECONDS)
            if protected_path:
                reserved_bytes += get_disk_usage(protected_path)
            paths = [path for path in self.directory.glob(self._pattern) if path != protected_path]
            evict_lru_files(paths, self.max_bytes - reserved_bytes)


def evict_lru_files(paths: Iterable[Path], max_bytes: int) -> None:
    """Remove the files and directories with the oldest modification times until the others fit in `max_bytes`."""
    with suppress(OSError):
        for path in sorted(paths, key=os.path.getmtime, reverse=True):
            max_bytes -= get_disk_usage(path)
            if max_bytes >= 0:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
