"""Areas in zones, against pyproj's geodesic areas and hand counts."""

import csv
import json
import zipfile

import geopandas
import numpy as np
import openpyxl
import pytest
import shapely
from affine import Affine
from hypothesis import assume, given, settings, strategies
from pyproj import Geod, Transformer
from scipy import ndimage

import gmb
from gmb.workspace.workspace import SAMPLE_SCENE_PATH
from tests.support.area_factories import (
    AREA_SCALE,
    make_striped_map,
    to_map_coordinates,
    write_zones,
)
from tests.support.factories import NO_GEOREFERENCE, UTM_PROFILE, make_offset_profile, read_raster, write_raster

NAMES = ["North", "North", "", "北区", '=HYPERLINK("x")', "<b>&</b>", "{=1+1}", "http://a.b/"]


def compute_geodesic_hectares(shape, crs="EPSG:32631", transform=UTM_PROFILE["transform"]):
    """Return the ellipsoidal area of `shape`, which is in pixel coordinates."""
    transformer = Transformer.from_crs(crs, 4326, always_xy=True)
    shape = shapely.transform(
        to_map_coordinates(shape.segmentize(2), transform), transformer.transform, interleaved=False
    )
    return Geod(ellps="WGS84").geometry_area_perimeter(shapely.orient_polygons(shape))[0] / 1e4


@pytest.fixture
def map_path(tmp_path):
    return write_raster(tmp_path / "map.tif", make_striped_map(), nodata=255)


@pytest.fixture
def run_area(cli):
    return lambda *arguments: json.loads(cli("area", *arguments, "--json").out)


def get_column(records, key):
    return [record[key] for record in records]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32631", UTM_PROFILE["transform"]),
        ("EPSG:2229", Affine(2, 0, 6.5e6, 0, -2, 1.8e6)),
        ("EPSG:3857", Affine(1, 0, 1.45e6, 0, -1, 6.87e6)),
        ("EPSG:3857", Affine(2000, 0, 1.45e6, 0, -2000, 9e6)),
        ("EPSG:4326", Affine(1e-5, 0, 104, 0, -1e-5, 30.6)),
        ("EPSG:4326", Affine(0.01, 0, 10, 0, -0.01, 60)),
        ("EPSG:2154", Affine(0.2, 0, 7e5, 0, 0.2, 6.3e6) @ Affine.rotation(25)),
    ],
    ids=["metres", "feet", "Mercator", "wide Mercator", "degrees", "wide degrees", "rotated and south-up"],
)
def test_areas_are_on_the_ellipsoid(tmp_path, run_area, crs, transform):
    path = write_raster(tmp_path / "map.tif", make_striped_map(), crs=crs, transform=transform)
    bands = [shapely.box(0, top, 120, top + 40) for top in (0, 40, 80)]
    circle = shapely.Point(55.3, 61).buffer(50)
    for zone, options in (
        (shapely.box(0, 0, 120, 120), []),
        (circle, ["--shape", to_map_coordinates(circle, transform).wkt]),
    ):
        expected = [compute_geodesic_hectares(zone & band, crs, transform) for band in bands]
        records = run_area(path, *options)
        assert get_column(records, "hectares") == pytest.approx(expected, rel=3e-4)
        assert get_column(records, "share") == pytest.approx(np.divide(expected, sum(expected)), rel=3e-4)
    assert get_column(records, "class") == ["background", "low vegetation", "tree"]
    assert set(get_column(records, "basis")) == {"raw count"}


@pytest.mark.parametrize(
    ("name", "crs"), [("a.gpkg", 3857), ("a b#1.GeoJSON", 4326), ("a.kml", 4326), ("a.shp", 28992), ("a.zip", 3035)]
)
def test_zones_support_holes_parts_and_self_intersections_in_every_format(tmp_path, map_path, run_area, name, crs):
    holed = shapely.box(10.5, 85.25, 50.5, 115.25) - shapely.box(20, 90, 30, 100)
    parts = shapely.box(0, 90, 10.25, 100) | shapely.box(60, 90, 70, 100)
    bowtie = shapely.Polygon([(0, 80), (40, 120), (40, 80), (0, 120)])
    path = write_zones(tmp_path / name.replace(".zip", ".shp"), [holed, parts, bowtie], crs, name=list("abc"))
    if name.endswith(".zip"):  # the layout of a directory zipped on macOS
        with zipfile.ZipFile(path := tmp_path / name, "w") as archive:
            archive.writestr("__MACOSX/wijken/._a.shp", b"")
            for part in set(tmp_path.glob("a.*")) - {path}:
                archive.write(part, f"wijken/{part.name}")
    trees = run_area(map_path, "--zones", path)[2::3]
    assert get_column(trees, "zone") == list("abc")
    assert get_column(trees, "hectares") == pytest.approx(np.array([1100, 202.5, 800]) * 0.25e-4 * AREA_SCALE, rel=1e-4)
    assert get_column(trees, "mapped_share") == pytest.approx([1] * 3, abs=1e-3)


def test_zip_with_several_shapefiles_and_no_cpg_is_read(tmp_path, map_path, run_area, cli):
    for name in ("levels0", "levels1"):
        write_zones(tmp_path / f"{name}.shp", [shapely.box(0, 0, 9, 9)], name=[f"Центр {name[-1]}"])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("metadata.json", "{}")
        for part in (file for file in tmp_path.glob("levels*") if file.suffix != ".cpg"):
            archive.write(part, part.name)
    assert run_area(map_path, "--zones", tmp_path / "a.zip", "--layer=levels1")[0]["zone"] == "Центр 1"
    geopandas.read_file(tmp_path / "levels0.shp").to_file(tmp_path / "old.shp", encoding="cp1251")
    assert run_area(map_path, "--zones", tmp_path / "old.shp")[0]["zone"] == "Центр 0"
    (tmp_path / "old.cpg").unlink()
    cli("area", map_path, "--zones", tmp_path / "old.shp", fails=".cpg")


@pytest.mark.parametrize(
    ("labels", "expected_fraction"),
    [("water,shrubland,Vegetated", 2 / 3), ("land=0+1,water=2", None), ("non-green=0+1,wood=2", 1 / 3)],
)
def test_vegetation_cover_sums_only_vegetation_classes(map_path, labels, expected_fraction):
    total = {
        row["class"]: row["%"] / 100 for row in gmb.measure_areas(map_path, labels=labels).build_summary_table().rows
    }
    assert total.get("vegetation cover") == (expected_fraction and pytest.approx(expected_fraction))


def test_all_kml_layers_are_read(tmp_path, map_path, run_area):
    ring = " ".join(f"{x},{y}" for x, y in [(4, 51), (5, 51), (5, 52), (4, 52), (4, 51)])
    ring = f"<LinearRing><coordinates>{ring}</coordinates></LinearRing>"
    shape = f"<Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon>"
    point = "<Point><coordinates>4,51</coordinates></Point>"
    placemarks = (
        f"<Placemark><name>{name}</name><MultiGeometry>{point}{shape}</MultiGeometry></Placemark>" for name in "ab"
    )
    kml_layers = "".join(
        f"<Folder><name>{index}</name>{placemark}</Folder>" for index, placemark in enumerate(placemarks)
    )
    (tmp_path / "a.kml").write_text(
        f"<kml xmlns='http://www.opengis.net/kml/2.2'><Document>{kml_layers}</Document></kml>"
    )
    records = run_area(map_path, "--zones", tmp_path / "a.kml")
    assert get_column(records, "zone") == list("aaabbb")
    assert get_column(records, "share") == pytest.approx([1 / 3] * 6)


def test_fractions_use_mapped_area_and_unmapped_zones_have_no_values(tmp_path, run_area):
    values = make_striped_map()
    values[:, :20] = 255
    shapes = [shapely.box(-40, 80, 60, 120), shapely.box(0, 0, 20, 120), shapely.box(500, 0, 600, 50), None]
    path = write_zones(tmp_path / "a.gpkg", shapes, population=[10, 10, 10, 10])
    antipodes = geopandas.GeoDataFrame(geometry=[shapely.box(-180, -10, -80, 10)], crs=4326)
    antipodes.to_file(path, mode="a")
    trees = run_area(write_raster(tmp_path / "map.tif", values, nodata=255), "--zones", path)[2::3]
    assert trees[0]["share"] == pytest.approx(1, rel=1e-3)
    assert trees[0]["mapped_share"] == pytest.approx(0.4, rel=1e-3)
    assert get_column(trees[1:], "share") == [None] * 4
    assert get_column(trees[1:], "hectares") == [None] * 4
    assert get_column(trees[1:], "basis") == ["not mapped"] * 4
    assert get_column(trees, "square_metres_per_resident") == [None] * 5


def test_exports_preserve_every_zone_and_escape_names(tmp_path, map_path, run_area):
    path = write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 9, 9)] * len(NAMES), Label=NAMES)
    outputs = [f"-o{tmp_path / 'out'}.{suffix}" for suffix in ("csv", "xlsx", "gpkg", "html", "tex")]
    assert get_column(run_area(map_path, "--zones", path, "--name-field=label", *outputs)[::3], "zone") == NAMES
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert get_column(csv.DictReader(file), "zone") == [
            f"'{name}" if name.startswith("=") else name for name in NAMES
        ]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx")["Zones"]["B"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(name, "s", None) for name in NAMES]
    features = geopandas.read_file(tmp_path / "out.gpkg")
    assert features["zone"].tolist() == NAMES
    assert features["background (%)"].tolist() == [100] * len(NAMES)
    assert "&lt;b&gt;&amp;&lt;/b&gt;" in (tmp_path / "out.html").read_text("utf-8")
    assert r"\textless{}b\textgreater{}\&" in (tmp_path / "out.tex").read_text("utf-8")


def test_population_may_be_text_missing_or_suppressed(tmp_path, map_path, run_area, cli):
    shapes = [shapely.box(0, 0, 120, 120)] * 4
    path = write_zones(tmp_path / "a.gpkg", shapes, Population=["1 200", "n/a", "-99999", "0"], typed=["1,200"] * 4)
    records = get_column(run_area(map_path, "--zones", path)[2::3], "square_metres_per_resident")
    assert records == [pytest.approx(AREA_SCALE, rel=1e-4), None, None, None]
    cli("area", map_path, "--zones", path, "--population-field=typed", fails=["Zone 1", "'1,200'"])


def test_grid_cells_tile_map(map_path, run_area):
    records = run_area(map_path, "--grid=25")
    assert get_column(records[::3], "zone")[::4] == ["Row 1, column 1", "Row 2, column 2", "Row 3, column 3"]
    assert records[0]["mapped_hectares"] == pytest.approx(0.0625)
    assert sum(get_column(records, "hectares")) == pytest.approx(compute_geodesic_hectares(shapely.box(0, 0, 120, 120)))


def test_exclusions_are_removed_from_fractions(tmp_path, map_path, run_area):
    farms = write_zones(tmp_path / "farms.gpkg", [shapely.box(-9, 40, 130, 70), shapely.box(-9, 60, 130, 90.5)], 32631)
    assert get_column(run_area(map_path, "--exclude", farms), "share") == pytest.approx([40 / 69.5, 0, 29.5 / 69.5])


def test_sieve_merges_patches_across_blocks(tmp_path):
    values = (ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1300, 2200)), 3) > 0.01).astype(np.uint8)
    values[::2] *= 2
    patches = ndimage.label(values)[0]
    expected = np.where(np.bincount(patches.ravel())[patches] * 0.25 * AREA_SCALE < 500, 0, values)
    gmb.measure_areas(write_raster(tmp_path / "map.tif", values), [tmp_path / "sieved.tif"], least_patch=500)
    assert np.array_equal(read_raster(tmp_path / "sieved.tif"), expected)
    assert 0.2 < expected.sum() / values.sum() < 0.8


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    strategies.lists(
        strategies.tuples(strategies.integers(-40, 4400), strategies.integers(-40, 440)),
        min_size=3,
        max_size=7,
        unique=True,
    )
)
def test_class_areas_are_exact_for_any_polygon(tmp_path_factory, corners):
    shape = shapely.make_valid(shapely.Polygon(np.divide(corners, 4)), method="structure", keep_collapsed=False)
    assume(shape.area > 0)
    values = np.tile((np.arange(1100) // 275 % 3).astype(np.uint8), (90, 1))
    path = write_raster(tmp_path_factory.mktemp("any") / "map.tif", values, **NO_GEOREFERENCE)
    strips = [(shape & shapely.box(left, 0, left + 275, 90)).area for left in range(0, 1100, 275)]
    areas = gmb.measure_areas(path, shape=shape.wkt, pixel_size=1).total_result.error_matrix.mapped_areas
    assert areas == pytest.approx([strips[0] + strips[3], *strips[1:3]], rel=1e-5, abs=1e-3)


def test_map_without_crs_needs_pixel_size_for_hectares(tmp_path, run_area, cli):
    path = write_raster(tmp_path / "map.tif", make_striped_map(), **NO_GEOREFERENCE)
    records = run_area(path)
    assert get_column(records, "hectares") == [None] * 3
    assert get_column(records, "share") == pytest.approx([1 / 3] * 3)
    assert get_column(run_area(path, "--pixel-size=2"), "hectares") == pytest.approx([1.92] * 3)
    cli("area", path, "--grid=10", fails="--pixel-size")


@pytest.mark.slow
def test_prediction_is_measured_and_confidence_raster_is_rejected(tmp_path, run_area, cli):
    prediction = gmb.predict(SAMPLE_SCENE_PATH, tmp_path / "map.tif", confidence=tmp_path / "certainty.tif")
    assert get_column(run_area(prediction.path), "share") == pytest.approx(list(prediction.shares().values()))
    cli("area", tmp_path / "certainty.tif", fails="confidence")
    cli("area", SAMPLE_SCENE_PATH, fails="not a class raster")


def test_invalid_options_report_their_cause(tmp_path, map_path, cli):
    path = write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 9, 9)], wijk=["a"])
    cli("area", map_path, "--zones", path, "--name-field=naam", fails=["'naam'", "wijk"])
    cli("area", map_path, "--zones", path, "-o", path, "--overwrite", fails="is an input")
    cli("area", map_path, "-o", path, fails="--overwrite")
    cli("area", map_path, "-o", tmp_path / "a.doc", fails=".xlsx")
    cli("area", map_path, "--zones", path, "--grid=5", fails="only one")
    cli("area", map_path, "--grid=0.01", fails="limit")
    cli("area", map_path, "--shape=POLYGON((0 0, 1 1", fails="encloses nothing")
    cli("area", map_path, "--vegetation=moss", fails="low vegetation")
    cli("area", map_path, "--zones", write_zones(tmp_path / "b.gpkg", [shapely.Point(1, 1)]), fails="no polygons")
    geopandas.read_file(path).to_file(path, layer="streets")
    cli("area", map_path, "--zones", path, fails="a, streets")
    cli("area", map_path, "--zones", path, "--layer=streets")


def test_vector_vrt_with_geojson_suffix_is_rejected(tmp_path, map_path, cli):
    target_path = write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 9, 9)])
    layer = f"<OGRVRTLayer name='a'><SrcDataSource>{target_path}</SrcDataSource></OGRVRTLayer>"
    (tmp_path / "b.geojson").write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.write(tmp_path / "b.geojson", "b.geojson")
    for name in ("b.geojson", "b.zip"):
        cli("area", map_path, "--zones", tmp_path / name, fails="refers to other files")


def make_blob_map():
    return (ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(200, 1200)), 4) > 0).astype(np.uint8)


@pytest.mark.parametrize("shift", [(0, 1), (2, -2)])
def test_misregistration_of_two_pixels_is_not_change(tmp_path, run_area, shift):
    earlier = write_raster(tmp_path / "earlier.tif", make_blob_map(), **make_offset_profile(*shift))
    records = run_area(write_raster(tmp_path / "later.tif", make_blob_map()), "--earlier", earlier)
    assert [(record["class"], record["hectares"]) for record in records[2:]] == [("gain", 0), ("loss", 0)]
    assert records[0]["mapped_hectares"] == pytest.approx((200 - shift[0]) * (1200 - abs(shift[1])) * 0.25e-4, rel=1e-3)


def test_change_is_exact_between_different_grids(tmp_path, run_area, cli):
    earlier_classes = np.zeros((100, 100), np.uint8)
    earlier_classes[20:60, 20:60] = 1
    later_classes = np.zeros((240, 240), np.uint8)
    later_classes[40:120, 60:160] = 2
    earlier = write_raster(
        tmp_path / "earlier.tif", earlier_classes, transform=UTM_PROFILE["transform"] @ Affine.scale(2)
    )
    records = run_area(later := write_raster(tmp_path / "later.tif", later_classes), "--earlier", earlier)
    assert get_column(records, "hectares") == pytest.approx(
        np.array([7600, 1200, 800, 400]) * 1e-4 * AREA_SCALE, rel=1e-4
    )
    cli(
        "area",
        later,
        "--earlier",
        write_raster(tmp_path / "far.tif", earlier_classes, **make_offset_profile(5000)),
        fails="do not overlap",
    )
