"""File locks, which the operating system releases when a process exits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gmb.errors import GmbError
from gmb.operating_system import is_file_locked

_TIMEOUT_SECONDS = 1
"""Not 0, because `is_locked` briefly takes the lock."""


@contextmanager
def acquire_lock(lock_path: Path, timeout_error: GmbError) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, or raise `timeout_error` if another process has it."""
    from filelock import FileLock, Timeout  # imports asyncio, which is slow

    try:
        lock = FileLock(lock_path).acquire(timeout=_TIMEOUT_SECONDS)
    except Timeout:
        raise timeout_error from None
    with lock:
        yield


@contextmanager
def acquire_blocking_lock(path: Path) -> Iterator[None]:
    """Wait for, then hold, the lock that guards a read-modify-write of the file or directory `path`."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")).acquire(poll_interval=0.005):
        yield


def is_locked(lock_path: Path) -> bool:
    """Return whether any process holds the lock."""
    try:
        return is_file_locked(lock_path)
    except FileNotFoundError, NotADirectoryError:
        return False
