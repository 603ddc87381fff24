"""Detect harmless irregularities in JPEG headers. GDAL can only treat all of libjpeg's warnings as errors, or none."""

import re
from pathlib import Path

import rasterio
from PIL import JpegImagePlugin

from gmb.errors import SceneError
from gmb.geo.gdal_errors import translate_errors

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")

# Markers 0xd0 to 0xd9 lie in the compressed data, where extraneous bytes mean corruption.
_HEADER_WARNING = re.compile(r"extraneous bytes before marker 0x(?!d\d)|Invalid SOS parameters|unknown JFIF revision")


def has_harmless_warning(path: Path) -> bool:
    """Return whether libjpeg warns about the header of a complete JPEG, as it does for padding between segments.

    Raises:
        SceneError: If such a file is also truncated. libjpeg reports only its first warning.
    """
    with rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=False), translate_errors(path) as warnings:
        rasterio.open(path).close()
    if not any(map(_HEADER_WARNING.search, warnings)):
        return False
    try:
        with JpegImagePlugin.JpegImageFile(path) as image:
            image.draft("L", (1, 1))
            image.load()
    except (OSError, SyntaxError) as error:
        raise SceneError(f"{path} is truncated or corrupt: {error}.") from error
    return True
