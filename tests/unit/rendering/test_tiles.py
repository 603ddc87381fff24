"""Tests of Web Mercator tiles. The expected values follow from the equator's length, 40,075,016.686 m."""

import io

import numpy as np
import pytest
from affine import Affine
from PIL import Image
from rasterio.crs import CRS

from gmb.geo.grid import RasterGrid
from gmb.rendering.layers import ArrayLayer
from gmb.rendering.tiles import get_native_zoom, render_tile


@pytest.mark.parametrize(("pixel_size", "expected"), [(0.6, 17), (0.595, 17), (0.59, 18), (0.2, 19), (0.001, 27)])
def test_native_zoom_is_first_level_with_enough_resolution(pixel_size, expected):
    grid = RasterGrid(10, 10, Affine.scale(pixel_size, -pixel_size), CRS.from_epsg(3857))
    assert get_native_zoom(grid) == expected  # a tile pixel is 0.597 m at level 17


def test_tile_of_scene_without_georeferencing_has_its_exact_pixels():
    grid = RasterGrid(1024, 1536, Affine.identity(), None)
    image = np.random.default_rng(0).integers(0, 256, (1024, 1536, 4), np.uint8)
    image[..., 3] = 255
    content, media_type = render_tile(ArrayLayer(grid, grid.pixel_bounds, image), 17, 2**16 + 2, 2**16 + 1)
    assert media_type == "image/png"
    np.testing.assert_array_equal(Image.open(io.BytesIO(content)), image[512:, 1024:])
