"""Write a raster block by block, so that an interrupted job can resume, and merge the blocks into a COG."""

import itertools
import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from PIL import Image
from rasterio.errors import RasterioError

from gmb.errors import OutputError
from gmb.geo.gdal_environment import ignore_missing_georeference, limit_block_cache
from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.raster_io import get_decimated_shape
from gmb.storage.atomic import remove_temporary_files, write_atomically
from gmb.storage.hashing import compute_short_digest
from gmb.storage.locks import acquire_lock

# By default GDAL lists the directory for each block file that it opens, and keeps 100 of them open.
_BLOCK_READ_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_MAX_DATASET_POOL_SIZE": 8,
}
_BLOCK_CACHE_BYTES = 2**23
_TILE_SIZE = 512
_MAX_EMPTY_PIXELS = 10**9
"""Above this, empty tiles are left out of the file. Some readers other than GDAL cannot open such a sparse TIFF."""


class _Level(NamedTuple):
    """The full resolution of an output, or one of its overviews."""

    vrt_path: Path
    grid: RasterGrid
    data_blocks: list[PixelBounds]


@dataclass(frozen=True)
class OutputSpec:
    """An output file and the bands of the block files that it contains."""

    path: Path
    bands: Mapping[int, str]
    """Band descriptions, by zero-based band index in the block files."""
    tags: Mapping[str, str] = field(default_factory=dict)
    nodata: int | None = None
    palette: NDArray[np.uint8] | None = None
    resampling: Literal["nearest", "average"] = "nearest"
    rpc_tags: Mapping[str, str] = field(default_factory=dict)


def encode_block(bands: NDArray[np.uint8], counts: Sequence[int] = ()) -> bytes:
    """Encode (bands, rows, columns) as a GeoTIFF. `counts` are block statistics for `BlockWriter.sum_counts`."""
    count, height, width = bands.shape
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "interleave": "band"}
    options = layout | {"compress": "zstd", "zstd_level": 1, "photometric": "minisblack"}
    with ignore_missing_georeference(), rasterio.MemoryFile() as memory:
        with memory.open("GTiff", width, height, count, dtype="uint8", **options) as dataset:
            dataset.write(bands)
            dataset.update_tags(COUNTS=json.dumps(counts))
        return bytes(memory.getbuffer())


class BlockWriter:
    """Stores one file per finished block. The file of a block that is all nodata is empty."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def has_block(self, block: PixelBounds) -> bool:
        """Return whether `block` is saved and can be decoded."""
        try:
            if self._get_block_path(block).stat().st_size:
                with _configure_block_reads(), rasterio.open(self._get_block_path(block)) as dataset:
                    dataset.read()
                    return "COUNTS" in dataset.tags()
        except FileNotFoundError, RasterioError:
            return False
        return True

    def save_block(self, block: PixelBounds, data: bytes) -> None:
        """Save the result of `encode_block`, or empty `data` for a block that is all nodata."""
        with write_atomically(self._get_block_path(block)) as temporary_path:
            temporary_path.write_bytes(data)  # GDAL would only log a full disk, and not raise

    def sum_counts(self, blocks: Sequence[PixelBounds]) -> list[int]:
        """Return the element-wise sum of the `counts` that `blocks` were encoded with."""
        counts = []
        for block in self._filter_nonempty(blocks):
            with _configure_block_reads(), rasterio.open(self._get_block_path(block)) as dataset:
                counts.append(json.loads(dataset.tags()["COUNTS"]))
        return [sum(column) for column in zip(*counts, strict=True)]

    def write_cog(self, blocks: Sequence[PixelBounds], area: PixelBounds, grid: RasterGrid, spec: OutputSpec) -> None:
        """Merge `blocks` into a Cloud Optimized GeoTIFF that covers `area`. `grid` is the grid of `area`."""
        data_blocks = [block.translate(-area.top, -area.left) for block in self._filter_nonempty(blocks)]
        empty_pixels = math.prod(area.shape) - sum(math.prod(block.shape) for block in data_blocks)
        options = {"compress": "deflate", "level": 4, "bigtiff": "if_safer", "num_threads": "all_cpus"}
        temporary_directory = self.directory if spec.path.parent == self.directory.parents[1] else None
        with (
            write_atomically(spec.path, temporary_directory) as temporary_path,
            _configure_block_reads(),
            limit_block_cache(_BLOCK_CACHE_BYTES),
        ):
            levels = [_Level(self.write_vrt(blocks, area, grid, spec), grid, data_blocks)]
            while max(levels[-1].grid.pixel_bounds.shape) > _TILE_SIZE:
                levels.append(self._write_overview(levels[-1], len(levels), spec))
            vrt_path = self.write_vrt(blocks, area, grid, spec, [level.vrt_path for level in levels[1:]])
            rasterio.shutil.copy(
                vrt_path, temporary_path, driver="COG", sparse_ok=empty_pixels > _MAX_EMPTY_PIXELS, **options
            )
            _verify_cog(temporary_path, levels)

    def _write_overview(self, source: _Level, number: int, spec: OutputSpec) -> _Level:
        """Downsample `source` by 2. GDAL's overview builder takes time per empty pixel and memory per column."""
        writer = BlockWriter(self.directory / f"overview-{number}")
        writer.directory.mkdir(exist_ok=True)
        grid = source.grid.get_subgrid(source.grid.pixel_bounds, get_decimated_shape(source.grid.pixel_bounds, 2))
        size = 4 * _TILE_SIZE
        block_origins = {
            corner
            for (top, left, bottom, right) in source.data_blocks
            for corner in itertools.product(
                range(top - top % size, bottom, size), range(left - left % size, right, size)
            )
        }
        blocks = []
        with rasterio.open(source.vrt_path) as dataset:
            for top, left in sorted(block_origins):
                window = PixelBounds(top, left, min(top + size, dataset.height), min(left + size, dataset.width))
                values = _downsample(dataset.read(window=window.axis_ranges), spec.resampling)
                blocks.append(PixelBounds(0, 0, *values.shape[1:]).translate(top // 2, left // 2))
                writer.save_block(blocks[-1], encode_block(values))
        overview = replace(spec, bands=dict(enumerate(spec.bands.values())), tags={})
        return _Level(writer.write_vrt(blocks, grid.pixel_bounds, grid, overview), grid, blocks)

    def _get_block_path(self, block: PixelBounds) -> Path:
        return self.directory / f"{block.top}-{block.left}.tif"

    def _filter_nonempty(self, blocks: Sequence[PixelBounds]) -> list[PixelBounds]:
        return [block for block in blocks if self._get_block_path(block).stat().st_size]

    def write_vrt(
        self,
        blocks: Sequence[PixelBounds],
        area: PixelBounds,
        grid: RasterGrid,
        spec: OutputSpec,
        overviews: Sequence[Path] = (),
    ) -> Path:
        """Write a VRT over `blocks` with the pixels and metadata of `spec`, and return its path."""
        root = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
        if grid.crs:
            SubElement(root, "SRS").text = grid.crs.to_wkt()
        if not grid.transform.is_identity:
            SubElement(root, "GeoTransform").text = ", ".join(map(str, grid.transform.to_gdal()))
        for domain, tags in (("", spec.tags), ("RPC", spec.rpc_tags)):
            metadata = SubElement(root, "Metadata", domain=domain)
            for key, value in tags.items():
                SubElement(metadata, "MDI", key=key).text = value
        data_blocks = self._filter_nonempty(blocks)
        for number, (band_index, description) in enumerate(spec.bands.items(), 1):
            band = SubElement(root, "VRTRasterBand", dataType="Byte", band=str(number))
            SubElement(band, "Description").text = description
            if spec.nodata is not None:
                SubElement(band, "NoDataValue").text = str(spec.nodata)
            if spec.palette is not None:
                SubElement(band, "ColorInterp").text = "Palette"
                table = SubElement(band, "ColorTable")
                for color in spec.palette:
                    SubElement(table, "Entry", {f"c{index}": str(level) for index, level in enumerate(color, 1)})
            for path in overviews:
                overview = SubElement(band, "Overview")
                relative_path = path.relative_to(self.directory).as_posix()
                SubElement(overview, "SourceFilename", relativeToVRT="1").text = relative_path
                SubElement(overview, "SourceBand").text = str(number)
            for block in data_blocks:
                source = SubElement(band, "SimpleSource")
                size = {"ySize": str(block.shape[0]), "xSize": str(block.shape[1])}
                SubElement(source, "SourceFilename", relativeToVRT="1").text = self._get_block_path(block).name
                SubElement(source, "SourceBand").text = str(band_index + 1)
                SubElement(source, "SrcRect", size, xOff="0", yOff="0")
                SubElement(source, "DstRect", size, xOff=str(block.left - area.left), yOff=str(block.top - area.top))
        ElementTree(root).write(self.directory / "index.vrt", "utf-8")
        return self.directory / "index.vrt"


@contextmanager
def _configure_block_reads() -> Iterator[None]:
    with rasterio.Env(**_BLOCK_READ_OPTIONS), ignore_missing_georeference():
        yield


def _downsample(bands: NDArray[np.uint8], resampling: Literal["nearest", "average"]) -> NDArray[np.uint8]:
    if resampling == "nearest":
        return bands[:, ::2, ::2]
    return np.stack([np.asarray(Image.fromarray(band).reduce(2)) for band in bands])


def _verify_cog(path: Path, levels: Sequence[_Level]) -> None:
    """Compare the COG's pixels with the block files, because the COG driver does not report a full disk."""
    for number, level in enumerate(levels):
        options = {"OVERVIEW_LEVEL": number - 1} if number else {}
        with rasterio.open(path, **options) as copy, rasterio.open(level.vrt_path) as source:
            for block in level.data_blocks:
                if not np.array_equal(copy.read(window=block.axis_ranges), source.read(window=block.axis_ranges)):
                    raise OSError("the written file is incomplete")


@contextmanager
def open_block_writer(output: Path, job_id: str) -> Iterator[BlockWriter]:
    """Yield a writer for `output`. After a failure the blocks remain, and a call with the same `job_id` resumes."""
    work_directory = output.with_name(f".gmb-parts-{compute_short_digest(output.name)[:8]}")
    should_remove = False
    try:
        (work_directory / job_id).mkdir(parents=True, exist_ok=True)
        with acquire_lock(work_directory / "lock", OutputError(f"Another process is writing {output}.")):
            for stale_directory in [path for path in work_directory.iterdir() if path.is_dir() and path.name != job_id]:
                shutil.rmtree(stale_directory)
            remove_temporary_files(work_directory / job_id)
            try:
                yield BlockWriter(work_directory / job_id)
                should_remove = True
            finally:
                should_remove = should_remove or not any((work_directory / job_id).glob("*.tif"))
    except (OSError, RasterioError, GdalError) as error:
        cause = error.__cause__ or error
        raise OutputError(
            f"{output} cannot be written; is the disk full? ({cause}) Run the same command again to resume."
        ) from error
    finally:
        if should_remove:
            shutil.rmtree(work_directory, ignore_errors=True)
