"""Write a file under a temporary name and rename it, so that no reader sees a partial file."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gmb.errors import OutputError, Parameter
from gmb.operating_system import replace_file
from gmb.storage.hashing import compute_short_digest, get_file_signature

TEMPORARY_PREFIX = ".draft-"
_SIDECAR_SUFFIXES = {
    **dict.fromkeys((".tif", ".tiff"), (".aux.xml", ".ovr", ".msk")),
    ".gpkg": ("-wal", "-shm"),
}
"""A GIS leaves these beside a file. GDAL and SQLite would apply them to the file that replaces it."""


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Create the parent directory of `path`, and raise `OutputError` if `path` cannot be written."""
    if path.is_dir():
        raise OutputError(f"{path} is a directory. Give a file name.")
    if path.exists() and not overwrite:
        raise OutputError(
            t"{path} already exists. Choose another name, or pass {Parameter('overwrite')} to replace it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise OutputError(f"The directory {path.parent} is read-only. Choose another one.")


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write. On success, flush it to disk and rename it to `path`.

    Args:
        path: The final path.
        temporary_directory: A directory on the same file system. The default is the parent of `path`.
    """
    temporary_name = f"{get_temporary_prefix(path)}{os.urandom(6).hex()}{path.suffix}"
    temporary_path = (temporary_directory or path.parent) / temporary_name
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if (journal_path := get_journal_path(path)).exists():
            with journal_path.open("a") as journal:
                journal.write(f"{compute_short_digest(get_file_signature(temporary_path)[1:])}\n")
        for suffix in _SIDECAR_SUFFIXES.get(path.suffix.lower(), ()):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def get_temporary_prefix(path: Path) -> str:
    """Return the prefix of the temporary files that `write_atomically` creates for `path`."""
    return f"{TEMPORARY_PREFIX}{compute_short_digest(path.name)[:8]}-"


def get_journal_path(path: Path) -> Path:
    """Return the file that lists the versions of `path` written by an unfinished command. See `reserve_outputs`."""
    return path.with_name(f".gmb-{compute_short_digest(path.name)[:8]}.journal")


def remove_temporary_files(directory: Path, *, min_age_seconds: float | None = None) -> None:
    """Remove the temporary files that killed processes left in `directory`.

    The caller must hold the directory's lock, or give a `min_age_seconds` that no running write can reach.
    """
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(FileNotFoundError):
            if min_age_seconds is None or time.time() - path.stat().st_mtime > min_age_seconds:
                path.unlink()
