"""Digests and signatures for cache keys and stored identifiers."""

import hashlib
from pathlib import Path

from gmb.storage.paths import StrPath


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: StrPath) -> tuple[str, int, int]:
    """Return the absolute path, size and modification time, without reading the file."""
    status = Path(path).stat()
    return str(Path(path).absolute()), status.st_size, status.st_mtime_ns


def compute_short_digest(*parts: object) -> str:
    """Hash the `repr` of `parts` into 20 hexadecimal digits.

    For a digest that is stored, pass only built-in types: renaming a class would change its `repr`.
    """
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
