"""List the local files that a raster depends on."""

import os
import re
from contextlib import suppress
from pathlib import Path

import rasterio
from rasterio.errors import RasterioError

from gmb.geo.gdal_environment import configure_gdal_read
from gmb.geo.remote import RasterPath, is_remote_name
from gmb.geo.vrt import list_source_names, parse_vrt

GEOREFERENCE_SUFFIXES = (".prj", ".wld", ".tfw", ".tifw", ".pgw", ".pngw", ".jgw", ".jpgw", ".j2w")


def list_source_files(path: RasterPath) -> list[Path]:
    """Return every local file that a raster reads, itself included: sources at any depth, archives and sidecars.

    A file that does not open as a raster is listed without dependencies. Reading it reports the error.
    """
    files: dict[Path, None] = {}
    pending = [os.fspath(path)]
    visited = set()
    with configure_gdal_read(path, allow_jpeg_warnings=True):
        while pending:
            name = pending.pop()
            if is_remote_name(name) or os.path.realpath(name) in visited:
                continue
            visited.add(os.path.realpath(name))
            file_names = [name, f"{name}.msk", f"{name}.aux.xml"]
            with suppress(RasterioError), rasterio.open(name) as dataset:
                file_names += dataset.files
                root = parse_vrt(dataset)
                sources = [] if root is None else list_source_names(root)
                pending += reversed([*sources, *filter(_is_source_name, dataset.files)])
                if dataset.crs is None:
                    file_names += map(str, find_prj_files(name))
            files |= dict.fromkeys(filter(None, map(_find_local_file, file_names)))
    return list(files)


def find_prj_files(name: str) -> list[Path]:
    """Return the existing .prj sidecars of the GDAL dataset `name`."""
    stem = os.path.splitext(name)[0]  # noqa: PTH122
    return [Path(prj) for prj in (f"{stem}.prj", f"{stem}.PRJ") if os.path.isfile(prj)]  # noqa: PTH113


def _is_source_name(name: str) -> bool:
    return not name.lower().endswith((".xml", ".ovr", ".msk", *GEOREFERENCE_SUFFIXES))


def _find_local_file(name: str) -> Path | None:
    """Return the file that holds a GDAL dataset name: the file itself, or the archive that contains it."""
    path = Path(re.sub(r"^(/vsi(zip|tar|gzip|7z|rar)/)+\{?|\}(?=/)", "", name) if name.startswith("/vsi") else name)
    return next((candidate.absolute() for candidate in (path, *path.parents) if os.path.isfile(candidate)), None)  # noqa: PTH113
