"""Open and read rasters through GDAL."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import rasterio
from cachetools import LRUCache
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps

from gmb.errors import Parameter, SceneError
from gmb.geo.gdal_environment import configure_gdal_read
from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.jpeg import JPEG_SUFFIXES, has_harmless_warning
from gmb.geo.orientation import get_orientation
from gmb.geo.remote import RasterPath, RemotePath, redact_url
from gmb.geo.source_files import find_prj_files, list_source_files
from gmb.geo.sparse import get_stored_blocks
from gmb.operating_system import get_open_file_limit

_MIN_SPARSE_READ_PIXELS = 2**26


def get_max_open_files() -> int:
    """Return the pool size for a training dataset, whose tiles take longer to open than to crop."""
    return min(4096, get_open_file_limit() // 8)


class DatasetPool:
    """An LRU cache of open datasets. One thread at a time has access, because GDAL datasets are not thread-safe."""

    def __init__(self, max_open_files: int = 32) -> None:
        self._datasets: LRUCache[tuple[RasterPath, bool | str], DatasetReader] = LRUCache(max_open_files)
        self._lock = threading.RLock()
        self._allows_jpeg_warnings: dict[RasterPath, bool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def acquire_dataset(self, path: RasterPath, *, use_overviews: bool = True) -> Iterator[DatasetReader]:
        """Yield the open dataset. `use_overviews` affects decimated reads; False also hides the band descriptions."""
        options = {} if use_overviews else {"OVERVIEW_LEVEL": "NONE"}
        with self._acquire((path, use_overviews), path, options) as dataset:
            yield dataset

    def acquire_derived_dataset(self, path: RasterPath, xml: str) -> AbstractContextManager[DatasetReader]:
        """Yield the in-memory VRT `xml`, which is derived from `path`. Errors name `path`."""
        return self._acquire((path, xml), xml, {})

    @contextmanager
    def _acquire(
        self, key: tuple[RasterPath, bool | str], name: RasterPath | str, options: dict[str, str]
    ) -> Iterator[DatasetReader]:
        path = key[0]
        with self._lock:
            if path not in self._allows_jpeg_warnings:
                self._allows_jpeg_warnings[path] = _has_harmless_jpeg_warnings(path)
            with configure_gdal_read(path, allow_jpeg_warnings=self._allows_jpeg_warnings[path]):
                if key not in self._datasets:
                    self._datasets[key] = rasterio.open(name, **options)
                try:
                    yield self._datasets[key]
                except RasterioError, GdalError:
                    # GDAL caches the bytes of a broken transfer until the file is closed.
                    if key in self._datasets:
                        self._datasets.pop(key).close()
                    raise

    def list_dataset_files(self, path: RasterPath) -> list[Path]:
        """Return the local files that GDAL lists for `path`, such as a world file or a VRT's direct sources."""
        with self.acquire_dataset(path) as dataset:
            names = dataset.files
        # A GIS writes statistics and overviews beside any file that it shows.
        return [Path(name) for name in names if Path(name).is_file() and not name.endswith((".aux.xml", ".ovr"))]

    def close(self) -> None:
        with self._lock:
            while self._datasets:
                self._datasets.popitem()[1].close()


def _has_harmless_jpeg_warnings(path: RasterPath) -> bool:
    if isinstance(path, RemotePath):
        return False
    files = list_source_files(path) if path.suffix.lower() == ".vrt" else [path]
    with configure_gdal_read(path):
        results = [has_harmless_warning(file) for file in files if file.suffix.lower() in JPEG_SUFFIXES]
    return any(results)


def _read_prj(name: str) -> CRS | None:
    """A GIS writes a .prj file beside a world file, and GDAL reads none for a JPEG, a PNG or a TIFF."""
    for prj in find_prj_files(name):
        try:
            return CRS.from_wkt(prj.read_text("utf-8-sig"))
        except (CRSError, UnicodeDecodeError) as error:
            raise SceneError(t"{prj} contains no valid coordinate system. Set one with {Parameter('crs')}.") from error
    return None


def read_grid(dataset: DatasetReader, crs: CRS | None = None) -> RasterGrid:
    """Return the grid of the pixels as `read_bands` orients them. `crs` overrides the file's and that of its .prj."""
    points, points_crs = dataset.gcps
    if not points or not dataset.transform.is_identity:
        height, width = get_orientation(dataset).convert_shape(dataset.shape)
        return RasterGrid(height, width, dataset.transform, crs or dataset.crs or _read_prj(dataset.name))
    transform = from_gcps(points)
    if transform.is_degenerate or any(math.dist(~transform @ (gcp.x, gcp.y), (gcp.col, gcp.row)) > 1 for gcp in points):
        raise SceneError(
            f"{redact_url(dataset.name)} has ground control points that fit no affine transform. "
            "Warp it first, as with gdalwarp."
        )
    return RasterGrid(dataset.height, dataset.width, transform, crs or points_crs or _read_prj(dataset.name))


def get_decimated_shape(box: PixelBounds, decimation_factor: float) -> tuple[int, int]:
    return math.ceil(box.shape[0] / decimation_factor), math.ceil(box.shape[1] / decimation_factor)


def read_bands(
    dataset: DatasetReader, bands: Sequence[int], box: PixelBounds, shape: tuple[int, int] | None = None
) -> NDArray:
    """Read zero-based `bands` as (bands, rows, columns). A smaller `shape` is sampled by nearest neighbor."""
    if len({dataset.dtypes[band] for band in bands}) > 1:
        return np.concatenate([read_bands(dataset, [band], box, shape) for band in bands])
    is_large = math.prod(box.shape) >= _MIN_SPARSE_READ_PIXELS
    if is_large and shape and shape != box.shape and not dataset.overviews(1):
        stored_blocks = get_stored_blocks(dataset)
        if stored_blocks.is_mostly_absent:
            return stored_blocks.read_decimated(dataset, bands, box, shape)
    return _read_oriented(dataset.read, dataset, bands, box, shape)


def read_masks(
    dataset: DatasetReader, bands: Sequence[int], box: PixelBounds, shape: tuple[int, int] | None = None
) -> NDArray:
    """Return GDAL's mask of each band, in the layout of `read_bands`."""
    return _read_oriented(dataset.read_masks, dataset, bands, box, shape)


def _read_oriented(
    read: Callable[..., NDArray],
    dataset: DatasetReader,
    bands: Sequence[int],
    box: PixelBounds,
    shape: tuple[int, int] | None,
) -> NDArray:
    orientation = get_orientation(dataset)
    window = orientation.to_stored_bounds(box, dataset.shape).axis_ranges
    out_shape = (len(bands), *orientation.convert_shape(shape or box.shape))
    return orientation.to_displayed(read([band + 1 for band in bands], window=window, out_shape=out_shape))


def get_sample_bounds(extent: PixelBounds, patches_per_side: int, size: int) -> list[PixelBounds]:
    """Return evenly spaced patches of `size` pixels, or all of a small raster, independent of the block layout."""

    def get_spans(length: int) -> list[tuple[int, int]]:
        if length <= 2 * patches_per_side * size:
            return [(0, length)]
        starts = [(2 * index + 1) * length // (2 * patches_per_side) - size // 2 for index in range(patches_per_side)]
        return [(start, start + size) for start in starts]

    return [
        PixelBounds(top, left, bottom, right)
        for top, bottom in get_spans(extent.bottom)
        for left, right in get_spans(extent.right)
    ]
