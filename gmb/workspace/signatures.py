"""Compute a cache key over all source files of a scene, cheaply enough for every run of a page."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from cachetools import LRUCache

from gmb.geo.source_files import list_source_files
from gmb.storage.hashing import compute_short_digest

_listings: LRUCache[Path, tuple[list[Path], object]] = LRUCache(2**14)
_lock = threading.Lock()


def get_scene_signature(paths: Sequence[Path]) -> str:
    """Return a digest that changes when any source or sidecar file is edited, replaced, added or removed."""
    return compute_short_digest([_get_signatures(_list_files(path)) for path in paths])


def _list_files(path: Path) -> list[Path]:
    """List a raster's source files. This opens them, so the list is cached until a file or its directory changes."""
    with _lock:
        files, signatures = _listings.get(path, ([path], None))
    if signatures != _get_signatures(_add_parents(files)):
        files = [path, *list_source_files(path)]
        with _lock:
            _listings[path] = files, _get_signatures(_add_parents(files))
    return files


def _add_parents(files: Sequence[Path]) -> list[Path]:
    return [*files, *dict.fromkeys(file.parent for file in files)]


def _get_signatures(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    signatures: list[tuple[object, ...]] = []
    for path in paths:
        try:
            status = path.stat()
            signatures.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
        except OSError:
            signatures.append((str(path),))
    return signatures
