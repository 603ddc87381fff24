"""Render any layer as Web Mercator XYZ tiles, so that a browser can display a scene of any size."""

import io
import math
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Protocol

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.transform import from_bounds
from rasterio.warp import transform

from gmb.geo.gdal_errors import GdalError
from gmb.geo.grid import WGS84, PixelBounds, RasterGrid, get_lat_lon_corners
from gmb.geo.image_data import warp_array

if TYPE_CHECKING:
    from morecantile import TileMatrixSet

TILE_SIZE = 512
MAX_ZOOM = 30
_MERCATOR = CRS.from_epsg(3857)
_EQUATOR_LENGTH = 2 * math.pi * 6378137
_RESOLUTION_TOLERANCE = 1.007
"""A zoom level that is coarser than a grid by less than this factor counts as its native one."""


class Layer(Protocol):
    cache_key: str
    """Changes whenever the rendered image would."""
    grid: RasterGrid
    """A georeferenced grid, as returned by `get_display_grid`."""
    is_imagery: bool

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        """Return `box` as RGBA (rows, columns, 4), decimated by about `decimation_factor`, and its grid."""


def get_display_grid(grid: RasterGrid) -> RasterGrid:
    """Return `grid` if it is georeferenced, or else a grid at 0°, 0° whose pixels match those of a tile."""
    if grid.is_georeferenced:
        return grid
    size = _EQUATOR_LENGTH / TILE_SIZE / 2**17
    return RasterGrid(grid.height, grid.width, Affine.scale(size, -size), _MERCATOR)


def get_native_zoom(grid: RasterGrid) -> int:
    """Return the lowest zoom level whose tiles have at least the resolution of `grid`."""
    center_pixel = PixelBounds(0, 0, 1, 1).translate(grid.height // 2, grid.width // 2)
    xs, ys = transform(WGS84, _MERCATOR, *np.transpose(get_lat_lon_corners(grid, center_pixel))[::-1])
    size = np.hypot(np.diff(xs), np.diff(ys)).min()
    return _get_tile_matrix_set().zoom_for_res(size * _RESOLUTION_TOLERANCE, zoom_level_strategy="upper")


def render_tile(layer: Layer, zoom: int, x: int, y: int) -> tuple[bytes, str]:
    """Return the encoded tile and its media type."""
    from morecantile import Tile

    tile_transform = from_bounds(*_get_tile_matrix_set().xy_bounds(Tile(x, y, zoom)), TILE_SIZE, TILE_SIZE)
    tile = RasterGrid(TILE_SIZE, TILE_SIZE, tile_transform, _MERCATOR)
    bands = np.zeros((4, 1, 1), np.uint8)
    with suppress(GdalError):  # a hemisphere-sized tile fails to transform; the layer is subpixel there
        footprint = layer.grid.compute_footprint(tile)
        if box := footprint.expand(2).intersect(layer.grid.pixel_bounds):
            rgba, grid = layer.render_rgba(box, max(1, min(footprint.shape) / TILE_SIZE / math.sqrt(2)))
            resampling = Resampling.bilinear if layer.is_imagery else Resampling.nearest
            bands = warp_array(np.ascontiguousarray(np.moveaxis(rgba, 2, 0)), grid, tile, None, resampling)
    image = Image.merge("RGBA", [Image.fromarray(band) for band in bands])
    buffer = io.BytesIO()
    if layer.is_imagery and bands[3].min() == 255:
        image.convert("RGB").save(buffer, "JPEG", quality=90)
        return buffer.getvalue(), "image/jpeg"
    image.save(buffer, "PNG", compress_level=int(not layer.is_imagery))
    return buffer.getvalue(), "image/png"


def render_thumbnail(layer: Layer, size: int = 320) -> Image.Image:
    """Render the center of `layer` as a square image of `size` pixels."""
    height, width = layer.grid.pixel_bounds.shape
    length = min(height, width, 8 * size)
    box = PixelBounds(0, 0, length, length).translate((height - length) // 2, (width - length) // 2)
    return Image.fromarray(layer.render_rgba(box, max(1, length / size / 2))[0]).resize((size, size))


@cache
def _get_tile_matrix_set() -> TileMatrixSet:
    """Return Web Mercator's tiling, with larger tiles and more zoom levels than the standard WebMercatorQuad."""
    import pyproj  # these take 0.1 s, which `gmb area` does not need
    from morecantile import TileMatrixSet

    extent = [-_EQUATOR_LENGTH / 2] * 2 + [_EQUATOR_LENGTH / 2] * 2
    return TileMatrixSet.custom(extent, pyproj.CRS.from_epsg(3857), TILE_SIZE, TILE_SIZE, maxzoom=MAX_ZOOM)
