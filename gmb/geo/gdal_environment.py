"""Configure GDAL: the options for reading, the size of the block cache, and rasterio's warnings."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import rasterio
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NotGeoreferencedWarning

from gmb.geo.gdal_errors import translate_errors
from gmb.geo.remote import GDAL_HTTP_OPTIONS, RasterPath

# Without these GDAL fills the missing part of a JPEG or a PNG with gray or black, and reports nothing.
_STRICT_DECODING_OPTIONS = {"GDAL_ERROR_ON_LIBJPEG_WARNING": True, "GDAL_PNG_WHOLE_IMAGE_OPTIM": False}
_NO_PYTHON_OPTIONS = {"GDAL_VRT_ENABLE_PYTHON": "NO"}
_GEOREFERENCE_WARNING_FILTER = ("ignore", None, NotGeoreferencedWarning, None, 0)

_block_cache_lock = threading.Lock()


@contextmanager
def configure_gdal_read(path: RasterPath, *, allow_jpeg_warnings: bool = False) -> Iterator[None]:
    """Set GDAL's options for reading `path`, and raise its errors as SceneError."""
    options = _STRICT_DECODING_OPTIONS | {"GDAL_ERROR_ON_LIBJPEG_WARNING": not allow_jpeg_warnings}
    environment = rasterio.Env(**options, **_NO_PYTHON_OPTIONS, **GDAL_HTTP_OPTIONS)
    with environment, ignore_missing_georeference(), translate_errors(path):
        yield


@contextmanager
def ignore_missing_georeference() -> Iterator[None]:
    """Suppress rasterio's NotGeoreferencedWarning, because rasters without coordinates are supported."""
    # warnings.catch_warnings is not thread-safe: overlapping uses can leave a filter installed.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _GEOREFERENCE_WARNING_FILTER)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread reset the filters
            filters.remove(_GEOREFERENCE_WARNING_FILTER)


@contextmanager
def limit_block_cache(size_bytes: int) -> Iterator[None]:
    """Limit GDAL's cache of decoded pixels, whose default size is 5% of the machine's memory.

    The limit is process-wide, so the outermost entry point sets it. Calls within that one have no effect.
    """
    if not _block_cache_lock.acquire(blocking=False):
        yield
        return
    previous_size = get_gdal_config("GDAL_CACHEMAX")
    try:
        set_gdal_config("GDAL_CACHEMAX", size_bytes)
        yield
    finally:
        set_gdal_config("GDAL_CACHEMAX", previous_size)
        _block_cache_lock.release()
