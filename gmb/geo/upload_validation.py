"""Validate uploaded rasters before GDAL opens them, because many of its formats can refer to other files or URLs."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from gmb.errors import SceneError, format_list
from gmb.geo import tiff
from gmb.geo.raster_io import DatasetPool
from gmb.geo.source_files import GEOREFERENCE_SUFFIXES

_SIGNATURES = (*tiff.SIGNATURES, b"\x89PNG", b"\xff\xd8\xff", b"\0\0\0\x0cjP", b"EHFA_HEADER_TAG")
_METADATA_SUFFIXES = (".xml", *GEOREFERENCE_SUFFIXES)
_AUXILIARY_RASTER_SUFFIXES = (".ovr", ".msk", ".aux", ".rrd")
_MAX_VRT_BYTES = 2**26


def validate_uploaded_rasters(files: Sequence[Path]) -> list[Path]:
    """Return the rasters among `files`, excluding sidecars and the sources of an uploaded VRT.

    Raises:
        SceneError: If a file refers to anything that is not in `files`, or there is no raster.
    """
    images = [file for file in files if file.suffix.lower() not in _METADATA_SUFFIXES]
    names = {file.name for file in images}
    referenced_names = set()
    for file in images:
        sources = _list_referenced_names(file)
        if missing_names := sorted(sources - names):
            raise SceneError(
                f"{file} refers to {format_list(missing_names)}. Upload them with it, or add it by its path."
            )
        referenced_names |= sources
    for file in files:
        if file not in images and b"overview_file" in file.read_bytes().lower():
            raise SceneError(f"{file} refers to another file. Remove it from the upload.")
    if not (
        rasters := [
            file
            for file in images
            if file.name not in referenced_names and file.suffix.lower() not in _AUXILIARY_RASTER_SUFFIXES
        ]
    ):
        raise SceneError(f"{format_list(files)} contains no raster. Upload sidecars together with their image.")
    with DatasetPool() as dataset_pool:  # TIFF tags can also name another file
        for raster in rasters:
            if any(Path(os.path.normpath(part)) not in files for part in dataset_pool.list_dataset_files(raster)):
                raise SceneError(f"{raster} refers to a file that was not uploaded with it. Add it by its path.")
    return rasters


def _list_referenced_names(file: Path) -> set[str]:
    with file.open("rb") as stream:
        header = stream.read(64)
        # GDAL looks for the signatures of its text formats up to the first zero byte.
        if not header or (
            header.startswith(_SIGNATURES) and b"\0" in header and b"<" not in header.partition(b"\0")[0][6:]
        ):
            return set()
        text = header + stream.read(_MAX_VRT_BYTES)
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError:
        root = None
    if root is None or root.tag != "VRTDataset":
        raise SceneError(f"{file} is not a raster that can be uploaded: a TIFF, JPEG 2000, PNG, JPEG, IMG or VRT.")
    sources = set()
    for element in root.iter():
        attributes = {name.lower(): value.lower() for name, value in element.items()}
        if attributes.get("subclass", "vrtsourcedrasterband") != "vrtsourcedrasterband" or (
            "key" in attributes and "file" in attributes["key"]
        ):
            raise SceneError(f"{file} is more than a mosaic of rasters. Add it by its path.")
        if element.tag.lower().endswith(("sourcefilename", "sourcedataset")):
            is_relative = attributes.get("relativetovrt") == "1"
            name = (element.text or "").removeprefix("./")
            sources.add(name if is_relative else f"{Path(name).name} in another directory")
    if not sources:
        raise SceneError(f"{file} refers to no raster.")
    return sources
