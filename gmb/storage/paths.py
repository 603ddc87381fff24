"""Parse, sanitize and list paths."""

import os
import re
from pathlib import Path

StrPath = str | os.PathLike[str]

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
RESOURCE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "_resources" if (_PACKAGE_DIRECTORY / "_resources").is_dir() else _PACKAGE_DIRECTORY.parent
)
"""The directory that holds `assets`, `pages` and `dashboard`: inside the package in a wheel, else the checkout."""
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def expand_user(path: StrPath) -> Path:
    """Expand `~`. An unknown `~user` is left unchanged, whereas `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_path(path: StrPath) -> Path:
    """Expand `~` and make the path absolute."""
    return expand_user(path).absolute()


def list_files(root: Path) -> list[Path]:
    """List the files under `root` in sorted order, following symbolic links and skipping hidden and system entries."""
    paths = []
    visited = set()
    for directory, subdirectory_names, filenames in root.walk(on_error=_raise_error, follow_symlinks=True):
        real_path = directory.resolve()
        if real_path in visited and any(parent.resolve() == real_path for parent in directory.parents):
            subdirectory_names.clear()  # a link cycle
            continue
        visited.add(real_path)
        subdirectory_names[:] = [name for name in subdirectory_names if not is_hidden_name(name)]
        paths += [directory / name for name in filenames if not is_hidden_name(name)]
    return sorted(paths)


def _raise_error(error: OSError) -> None:
    """By default, `Path.walk` skips an unreadable directory, which would drop tiles or samples silently."""
    raise error


def is_hidden_name(name: str) -> bool:
    """Return whether `name` is that of a hidden entry, or of a directory that an archiver or a system creates."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def get_disk_usage(path: Path) -> int:
    """Return the size in bytes of a file, or of all files under a directory."""
    return sum(map(get_disk_usage, path.iterdir())) if path.is_dir() else path.stat().st_size


def sanitize_filename(name: str) -> str:
    """Convert `name` to a file name that is valid on every file system."""
    filename = re.sub(r"[^\w.=+-]+", "-", name).strip("-.")[:60].strip("-.") or "unnamed"
    return f"{filename}-" if re.fullmatch(r"(?i)con|prn|aux|nul|com\d|lpt\d", filename) else filename
