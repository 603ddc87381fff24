"""Write and open a downsampled copy of a large scene, for display at low zoom levels."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gmb.config import ReaderConfig
from gmb.geo.bands import RGB_ROLES
from gmb.geo.block_writer import OutputSpec, encode_block, open_block_writer
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.grid import PixelBounds
from gmb.geo.raster_io import get_decimated_shape
from gmb.geo.scene import Scene, list_data_blocks
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.outputs import check_suffix, reserve_outputs
from gmb.storage.paths import StrPath, parse_path

OVERVIEW_FACTOR = 4
_MAX_PIXELS_WITHOUT_OVERVIEW = 2**24


def needs_overview(scene: Scene) -> bool:
    """Return whether `scene` is too large to decode for each low-zoom tile."""
    has_internal_overviews = len(scene.raster_sources) <= 8 and all(
        source.has_overviews for source in scene.raster_sources
    )
    return math.prod(scene.grid.pixel_bounds.shape) > _MAX_PIXELS_WITHOUT_OVERVIEW and not has_internal_overviews


def open_overview(path: Path, *, has_ndvi: bool) -> Scene:
    return Scene(path, ReaderConfig(bands=",".join(_list_band_roles(has_ndvi=has_ndvi)), collar=False))


def write_overview(
    sources: Iterable[StrPath],
    output: Path,
    reader_config: ReaderConfig,
    *,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Write the scene's scaled RGB, NDVI and mask as a COG, decimated by `OVERVIEW_FACTOR`."""
    output = parse_path(output)
    check_suffix(output, "GeoTIFF", (".tif", ".tiff"))
    with (
        Scene(sources, reader_config) as scene,
        reserve_outputs([output], scene.source_files, overwrite=overwrite),
        limit_block_cache(min(2**25 + scene.estimate_cache_bytes(min(2048, scene.grid.height)), 2**29)),
    ):
        grid = scene.grid.get_subgrid(
            scene.grid.pixel_bounds, get_decimated_shape(scene.grid.pixel_bounds, OVERVIEW_FACTOR)
        )
        scene.check_size(scene.grid.pixel_bounds)
        boxes = list_data_blocks(scene, scene.grid.pixel_bounds, (512 * OVERVIEW_FACTOR, 1024 * OVERVIEW_FACTOR))
        blocks = [PixelBounds(*(math.ceil(edge / OVERVIEW_FACTOR) for edge in box)) for box in boxes]
        with open_block_writer(output, scene.fingerprint) as writer:
            for block_index, (block, box) in enumerate(zip(blocks, boxes, strict=True)):
                progress("Preparing the scene for display", block_index, len(blocks))
                if not writer.has_block(block):
                    pixels = scene.read_image(
                        box, spectral_index="ndvi" if scene.has_ndvi else None, decimation_factor=OVERVIEW_FACTOR
                    )
                    bands = np.moveaxis(np.dstack([pixels.to_model_input(), pixels.valid_mask * np.uint8(255)]), 2, 0)
                    writer.save_block(block, encode_block(bands))
            descriptions = dict(enumerate(_list_band_roles(has_ndvi=scene.has_ndvi)))
            spec = OutputSpec(output, descriptions, {"GMB_PRODUCT": "overview"}, resampling="average")
            writer.write_cog(blocks, grid.pixel_bounds, grid, spec)


def _list_band_roles(*, has_ndvi: bool) -> list[str]:
    return [*RGB_ROLES, "ndvi", "alpha"] if has_ndvi else [*RGB_ROLES, "alpha"]
