"""A grid converts geometries and measures pixel areas."""

import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from rasterio.crs import CRS

from gmb.geo.grid import PixelBounds, RasterGrid


def test_geometries_convert_between_pixel_and_map_coordinates():
    grid = RasterGrid(10, 10, Affine(2, 0, 100, 0, -4, 500), CRS.from_epsg(32631))
    assert grid.to_map_geometries(np.array([shapely.Point(3, 5)])).tolist() == [shapely.Point(106, 480)]
    assert grid.to_pixel_geometries(np.array([shapely.Point(106, 480)])).tolist() == [shapely.Point(3, 5)]


def test_block_pixel_areas_sum_to_geodesic_area():
    grid = RasterGrid(1000, 10, Affine(0.001, 0, 4, 0, -0.001, 61), CRS.from_epsg(4326))
    expected, _ = pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shapely.box(4, 60, 4.01, 61))
    areas = grid.compute_block_pixel_areas(grid.pixel_bounds, None)
    assert areas.shape == (1000, 10)
    assert areas.sum() == pytest.approx(expected, rel=1e-4)


def test_block_pixel_areas_without_georeference_require_pixel_size():
    grid = RasterGrid(10, 10, Affine.identity(), None)
    assert grid.compute_block_pixel_areas(PixelBounds(0, 0, 5, 5), None) is None
    assert grid.compute_block_pixel_areas(PixelBounds(0, 0, 5, 5), 0.5).tolist() == [[0.25]]
