"""Zones across the antimeridian, exclusions, populations, and the areas of traced polygons."""

import geopandas
import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine

from gmb.areas.config import ZoneConfig
from gmb.areas.raster_info import read_raster_info
from gmb.areas.zones import build_zones, get_extent_polygon, read_exclusions
from gmb.config import ReaderConfig
from gmb.errors import VectorError
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.inference.polygons import write_polygons
from gmb.progress import ignore_progress
from tests.support.factories import make_image, write_raster

SPLIT = shapely.MultiPolygon([shapely.box(179.99, -16.81, 180, -16.79), shapely.box(-180, -16.81, -179.99, -16.79)])
UNWRAPPED = shapely.box(179.99, -16.81, 180.01, -16.79)
JUMPING = shapely.box(179.99, -16.81, -179.99, -16.79)
ZONE_AREA = pyproj.Geod(ellps="WGS84").geometry_area_perimeter(UNWRAPPED)[0]


def write_map(path, crs, transform, shape=(20, 20)):
    return write_raster(path, np.ones(shape, np.uint8), crs=f"EPSG:{crs}", transform=transform)


def write_antimeridian_map(path, crs, longitude):
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(longitude, -16.8)
    size = 1e-4 if crs == 4326 else 10
    return write_map(path, crs, Affine(size, 0, x - 10 * size, 0, -size, y + 10 * size))


def write_lon_lat_zones(path, shapes, crs=4326, **fields):
    geopandas.GeoDataFrame(fields, geometry=shapes, crs=4326).to_crs(crs).to_file(path)
    return path


def get_covered_pixels(shapes, raster_info):
    return shapely.intersection(shapes, get_extent_polygon(raster_info.grid))[0].area


@pytest.mark.parametrize(
    ("map_crs", "longitude"),
    [
        (4326, 180),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((4326, -180), (32760, 180), (3857, 180), (3832, 180))
        ),
    ],
)
@pytest.mark.parametrize(
    ("shape", "crs"),
    [(SPLIT, 4326), (UNWRAPPED, 4326), (JUMPING, 4326), (SPLIT, 3857), (UNWRAPPED, 32760), (SPLIT, 3460)],
    ids=["split", "unwrapped", "jumping", "Mercator", "UTM", "other datum"],
)
def test_zone_covers_a_map_across_the_antimeridian(tmp_path, map_crs, longitude, shape, crs):
    path = write_lon_lat_zones(tmp_path / "a.gpkg", [shape], crs)
    raster_info = read_raster_info(write_antimeridian_map(tmp_path / "map.tif", map_crs, longitude))
    zones = build_zones(ZoneConfig(zones=path), raster_info)
    assert get_covered_pixels(zones.shapes, raster_info) == pytest.approx(400, rel=1e-4)
    assert zones.areas[0] == pytest.approx(ZONE_AREA, rel=1e-4)


@pytest.mark.parametrize("west", [-180, 0])
@pytest.mark.parametrize(
    ("shape", "crs", "expected"),
    [
        (shapely.box(-1, 10, 1, 12), 4326, 4),
        (shapely.box(179, 10, 181, 12).segmentize(0.1), 32660, 4),
        (shapely.box(-180, -90, 180, 90), 4326, 64800),
        (shapely.box(-179, -89, 179, 89), 4326, 358 * 178),
    ],
)
def test_zone_is_counted_once_on_a_global_map(tmp_path, west, shape, crs, expected):
    path = write_lon_lat_zones(tmp_path / "a.gpkg", [shape], crs)
    raster_info = read_raster_info(write_map(tmp_path / "map.tif", 4326, Affine(1, 0, west, 0, -1, 90), (180, 360)))
    zones = build_zones(ZoneConfig(zones=path), raster_info)
    assert get_covered_pixels(zones.shapes, raster_info) == pytest.approx(expected, rel=1e-4)


def test_large_neighboring_zones_still_tile_after_reprojection(tmp_path):
    shapes = [
        shapely.Polygon([(1, 50), (5, 52), (5, 53), (1, 53)]),
        shapely.Polygon([(1, 50), (1, 45), (5, 45), (5, 52)]),
    ]
    path = write_lon_lat_zones(tmp_path / "a.gpkg", shapes)
    raster_info = read_raster_info(write_map(tmp_path / "map.tif", 32631, Affine(5e4, 0, 0, 0, -5e4, 5.95e6)))
    union = shapely.union_all(zones := build_zones(ZoneConfig(zones=path), raster_info).shapes)
    assert union.area == pytest.approx(shapely.area(zones).sum(), rel=1e-10)
    assert union.convex_hull.length == pytest.approx(union.exterior.length, rel=1e-2)


def test_exclusion_covers_a_map_across_the_antimeridian(tmp_path):
    path = write_lon_lat_zones(tmp_path / "a.geojson", [SPLIT])
    raster_info = read_raster_info(write_antimeridian_map(tmp_path / "map.tif", 4326, 180))
    assert get_covered_pixels(read_exclusions(path, None, raster_info), raster_info) == pytest.approx(400)


def test_line_among_exclusions_is_rejected(tmp_path):
    path = write_lon_lat_zones(tmp_path / "a.geojson", [SPLIT, UNWRAPPED.boundary])
    raster_info = read_raster_info(write_antimeridian_map(tmp_path / "map.tif", 4326, 180))
    with pytest.raises(VectorError, match=r"Feature 2 .* is a line"):
        read_exclusions(path, None, raster_info)


def read_populations(directory, values):
    path = write_lon_lat_zones(directory / "a.gpkg", [UNWRAPPED] * len(values), population=values)
    raster_info = read_raster_info(write_antimeridian_map(directory / "map.tif", 4326, 180))
    return build_zones(ZoneConfig(zones=path), raster_info).populations


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,234,567", "1,200", "12,34,567"], [1234567, 1200, 1234567]),
        (["1.234.567", "1.200", "12,5"], [1234567, 1200, 12.5]),
        (["1\u202f200", "1’200", " 1200 ", "1.2E+03", "1,200.0"], [1200] * 5),
        (["<5", "..", "", None, "−99"], [np.nan] * 5),
    ],
)
def test_typed_populations_are_parsed(tmp_path, values, expected):
    np.testing.assert_array_equal(read_populations(tmp_path, values), expected)


@pytest.mark.parametrize("value", ["1.200", "1200 2020", "12k", "1200-1300"])
def test_ambiguous_population_is_rejected(tmp_path, value):
    with pytest.raises(VectorError, match="Zone 2"):
        read_populations(tmp_path, ["7", value])


def test_polygons_are_traced_only_in_blocks_with_data(tmp_path, monkeypatch):
    monkeypatch.setattr("gmb.inference.polygons.STRIP_ROWS", 8)
    values = np.full((64, 64), 255, np.uint8)
    blocks = [
        PixelBounds(0, 16, 16, 32),
        PixelBounds(16, 16, 32, 32),
        PixelBounds(16, 32, 32, 48),
        PixelBounds(48, 0, 56, 16),
    ]
    for block in blocks:
        values[block.top : block.bottom, block.left : block.right] = 1
    source = write_raster(tmp_path / "map.tif", values)
    with Scene(write_raster(tmp_path / "a.tif", make_image(64, 64))) as scene:
        write_polygons(
            source, tmp_path / "a.gpkg", ("background", "tree"), scene, scene.grid.pixel_bounds, ignore_progress, blocks
        )
    assert sorted(geopandas.read_file(tmp_path / "a.gpkg")["pixels"]) == [128, 768]


def test_polygon_areas_follow_georeferencing_despite_pixel_size(tmp_path):
    source = write_raster(tmp_path / "map.tif", np.ones((64, 64), np.uint8))
    with Scene(write_raster(tmp_path / "a.tif", make_image(64, 64)), ReaderConfig(pixel_size=0.3)) as scene:
        write_polygons(
            source, tmp_path / "a.gpkg", ("background", "tree"), scene, scene.grid.pixel_bounds, ignore_progress
        )
    assert geopandas.read_file(tmp_path / "a.gpkg")["area_m2"].sum() == pytest.approx(32 * 32, rel=1e-3)
