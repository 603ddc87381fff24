"""Temporary directories that are removed even after their process is killed."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gmb.storage.locks import is_locked

_TEMPORARY_PREFIX = "gmb-temporary-"
_LOCK_CREATION_SECONDS = 60


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield an empty directory that is removed on exit. Those of killed processes are removed first."""
    from filelock import FileLock

    for candidate in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # owned by another user, or removed concurrently
            is_old = time.time() - candidate.stat().st_mtime > _LOCK_CREATION_SECONDS
            if is_old and not is_locked(candidate / ".lock"):
                shutil.rmtree(candidate)
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX) as root, FileLock(Path(root, ".lock")):
        directory = Path(root, "files")
        directory.mkdir()
        yield directory
