"""Every difference between Windows and POSIX systems. The Windows branches are untested."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    from filelock import FileLock, Timeout

    _REPLACE_RETRY_COUNT = 40
    _join_arguments = subprocess.list2cmdline
    _DETACHED_CREATION_FLAGS = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP

    def get_open_file_limit() -> int:
        """Return the number of files that this process may have open."""
        return 1024

    def is_file_locked(path: Path) -> bool:
        """Return whether a process holds an exclusive lock on `path`, which must exist."""
        path.stat()
        try:
            # Windows has no shared locks, so another caller of this function may briefly hold this one.
            with FileLock(path).acquire(timeout=0.02, poll_interval=0.004):
                return False
        except Timeout:
            return True

else:
    import fcntl

    _REPLACE_RETRY_COUNT = 0
    _join_arguments = shlex.join
    _DETACHED_CREATION_FLAGS = 0

    def get_open_file_limit() -> int:
        """Return the number of files that this process may have open."""
        return os.sysconf("SC_OPEN_MAX")

    def is_file_locked(path: Path) -> bool:
        """Return whether a process holds an exclusive lock on `path`, which must exist."""
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def replace_file(source: Path, destination: Path) -> None:
    """Rename `source` over `destination`. Windows denies this while a reader has `destination` open, so it retries."""
    for _ in range(_REPLACE_RETRY_COUNT):
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(0.05)
    source.replace(destination)


def quote_command(arguments: Sequence[str]) -> str:
    """Join `arguments` into a command line for this system's shell."""
    return _join_arguments(arguments)


def start_detached_process(command: Sequence[str], log_path: Path) -> None:
    """Start a process that outlives this one and ignores its Ctrl+C. Its output is appended to `log_path`."""
    with log_path.open("ab") as log_file:
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
            creationflags=_DETACHED_CREATION_FLAGS,
        )
