"""Expand files, directories, glob patterns and URLs to the rasters of a scene."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import rasterio

from gmb.errors import SceneError
from gmb.geo.gdal_environment import configure_gdal_read
from gmb.geo.remote import RasterPath, RemotePath, redact_url
from gmb.storage.hashing import get_file_signature
from gmb.storage.paths import StrPath, expand_user, is_hidden_name, list_files

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg", ".img", ".vrt")
"""Used only to select rasters in a directory. GDAL detects the format from the content."""


def find_rasters(sources: StrPath | Iterable[StrPath]) -> list[RasterPath]:
    """Expand directories and patterns. Among several rasters, gmb's own outputs are left out."""
    paths: list[RasterPath] = []
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        location = RemotePath(str(source)) if RemotePath.is_url(source) else source
        paths += (
            _find_remote_rasters(location)
            if isinstance(location, RemotePath)
            else find_local_rasters(expand_user(location))
        )
    if not paths:
        raise SceneError("No scene was given.")
    paths = list(dict.fromkeys(paths))
    if len(paths) == 1:
        return paths
    return [path for path in paths if isinstance(path, RemotePath) or not _is_gmb_output(path)] or paths


def find_local_rasters(path: Path) -> list[Path]:
    """Return `path` if it is a file, else the imagery in the directory or the matches of the glob pattern."""
    if os.path.isfile(path):  # noqa: PTH113
        return [path.absolute()]
    if os.path.isdir(path):  # noqa: PTH112
        matches = _list_directory_rasters(path)
    elif not (matches := [Path(match) for match in glob.glob(str(path))]):  # noqa: PTH207
        name = redact_url(str(path)) if re.search(r"\w\w:/", path.as_posix()) else path
        raise SceneError(f"There is no file {name}.")
    imagery = [match.absolute() for match in matches if not _is_gmb_output(match)]
    if not imagery:
        raise SceneError(f"The directory {path} contains no rasters{', other than outputs of gmb' if matches else ''}.")
    return sorted(imagery)


def is_raster_name(path: Path) -> bool:
    return path.suffix.lower() in RASTER_SUFFIXES and not path.name.startswith(".")


def _list_directory_rasters(directory: Path) -> list[Path]:
    """List the rasters at any depth. A directory that several symbolic links lead to counts once."""
    rasters: dict[Path, Path] = {}
    for path in filter(is_raster_name, list_files(directory)):
        rasters.setdefault(path.parent.resolve() / path.name, path)
    return list(rasters.values())


def _find_remote_rasters(remote_path: RemotePath) -> list[RemotePath]:
    if "?" in remote_path.url or not remote_path.url.endswith("/"):
        return [remote_path]
    matches = []
    for entry in remote_path.list_files():
        *directories, name = entry.url.removeprefix(remote_path.url).split("/")
        if is_raster_name(Path(name)) and not any(map(is_hidden_name, directories)) and not _is_gmb_output(entry):
            matches.append(entry)
    if not matches:
        raise SceneError(f"The directory {remote_path} contains no rasters, or its server does not list them.")
    return matches


def _is_gmb_output(path: RasterPath) -> bool:
    if Path(path.name).suffix.lower() not in (".tif", ".tiff", ".vrt"):
        return False
    if isinstance(path, RemotePath):
        return _has_gmb_tags.__wrapped__(path, None)
    return path.is_file() and _has_gmb_tags(path, get_file_signature(path))


@lru_cache(maxsize=2**14)
def _has_gmb_tags(path: RasterPath, signature: object) -> bool:
    with (
        suppress(SceneError),  # reported when the file is read as imagery
        configure_gdal_read(path),
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"),
        rasterio.open(path) as dataset,
    ):
        return any(key.startswith("GMB_") for key in dataset.tags())
    return False
