"""Validate mask and metadata sidecars. GDAL ignores corrupt ones, which would turn nodata into data."""

import re
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from rasterio.errors import RasterioError

from gmb.errors import SceneError
from gmb.geo import tiff
from gmb.geo.discovery import is_raster_name
from gmb.geo.gdal_environment import configure_gdal_read
from gmb.geo.raster_io import DatasetPool
from gmb.geo.remote import RasterPath, RemotePath

_MASK_TAG = "INTERNAL_MASK_FLAGS_1"
_TRANSFER_ERROR = re.compile(r"HTTP response code\D*(408|429|5\d\d)|CURL error|TIFF")


def check_metadata(path: Path, dataset_pool: DatasetPool) -> None:
    """Raise SceneError if a local raster's TIFF directories, .aux.xml or .msk are truncated or corrupt."""
    if tiff.has_truncated_directory(path):
        raise SceneError(f"{path} is truncated: part of its metadata, mask or overviews lies past the end of the file.")
    auxiliary_path = Path(f"{path}.aux.xml")
    if auxiliary_path.is_file():
        try:
            # GDAL writes metadata in any encoding, and Latin-1 decodes every byte.
            ElementTree.fromstring(auxiliary_path.read_text("latin-1").removeprefix("ï»¿"))
        except ElementTree.ParseError as error:
            raise SceneError(
                f"{auxiliary_path} is truncated or corrupt ({error}), and may declare nodata or georeferencing. "
                "Restore it, or delete it if it holds only statistics."
            ) from error
    for mask_path in filter(Path.is_file, (Path(f"{path}.msk"), Path(f"{path}.MSK"))):
        with dataset_pool.acquire_dataset(path) as dataset:
            shape = dataset.shape
        with configure_gdal_read(mask_path), rasterio.open(mask_path) as mask:
            if tiff.has_truncated_directory(mask_path) or _MASK_TAG not in mask.tags() or mask.shape != shape:
                raise SceneError(f"{mask_path} is truncated, or is not a mask of {path.name}. Restore or delete it.")


def find_remote_mask(remote_path: RemotePath) -> RasterPath | None:
    """Return the .msk sidecar of a remote raster, if it has one. GDAL looks for none if the URL has a query."""
    if not is_raster_name(Path(remote_path.name)):
        return None
    base, separator, query = remote_path.url.partition("?")
    mask_path = RemotePath(f"{base}.msk{separator}{query}")
    with configure_gdal_read(mask_path):
        try:
            with rasterio.open(mask_path) as mask:
                return mask_path if _MASK_TAG in mask.tags() else None
        except RasterioError as error:
            if _TRANSFER_ERROR.search(str(error)):
                raise
    return None
