"""Zones that tile a scene add up to the scene, raw or corrected, and their intervals cover the truth."""

import csv
import json
import zlib

import geopandas
import numpy as np
import openpyxl
import pytest
import rasterio
import shapely
from scipy import ndimage

import gmb
from gmb.areas.class_raster import ClassRaster
from gmb.areas.config import AreaConfig
from gmb.areas.results import AreaReport
from gmb.areas.zonal_statistics import compute_zonal_statistics
from tests.support.area_factories import (
    AREA_SCALE,
    make_striped_map,
    write_zones,
)
from tests.support.factories import NO_GEOREFERENCE, UTM_PROFILE, make_image, read_raster, write_raster


def make_noise(rng, shape, sigma):
    noise = ndimage.gaussian_filter(rng.normal(size=shape), sigma)
    return noise / noise.std()


def make_map_and_truth(rng, shape):
    """The map's errors come in patches, and their rate varies across the scene."""
    true_classes = np.digitize(make_noise(rng, shape, 4), [0, 0.8]).astype(np.uint8)
    is_wrong = make_noise(rng, shape, 3) + 0.5 * make_noise(rng, shape, 30) > 1.1
    return np.where(is_wrong, (true_classes + 1) % 3, true_classes), true_classes


def make_tiling(rng, shape, zone_count):
    extent = shapely.box(-5, -5, shape[1] + 5, shape[0] + 5)
    seeds = shapely.multipoints(rng.uniform(0, shape[::-1], (zone_count, 2)))
    return shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=extent)) & extent


def sum_by_class(records):
    return np.reshape([record["hectares"] or 0 for record in records], (-1, 3)).sum(axis=0)


@pytest.mark.parametrize("point_count", [0, 30, 119, 600])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_zones_that_tile_scene_sum_to_scene(tmp_path, seed, point_count):
    rng = np.random.default_rng(seed)
    shape = 70, 1200
    values, true_classes = make_map_and_truth(rng, shape)
    path = write_raster(tmp_path / "map.tif", values)
    districts = write_zones(tmp_path / "a.gpkg", make_tiling(rng, shape, rng.integers(3, 20)), [32631, 4326][seed % 2])
    assessment_settings = (
        {"reference": write_raster(tmp_path / "truth.tif", true_classes), "points": point_count} if point_count else {}
    )
    expected = sum_by_class(gmb.measure_areas(path, **assessment_settings).records())
    for zone_settings in ({"zones": districts}, {"grid": 20}):
        records = gmb.measure_areas(path, **zone_settings, **assessment_settings).records()
        assert sum_by_class(records) == pytest.approx(expected, rel=1e-5)
        assert {record["basis"].startswith("corrected") for record in records} == {point_count >= 50}
        assert all(0 <= record["share"] <= 1 + 1e-9 for record in records)


def test_districts_sum_to_total_in_every_export_of_unfinished_check(tmp_path, cli):
    values, true_classes = make_map_and_truth(np.random.default_rng(0), (120, 120))
    path = write_raster(tmp_path / "map.tif", values)
    sample = gmb.measure_areas(path, reference=write_raster(tmp_path / "truth.tif", true_classes)).reference_sample
    sample.replace_labels(sample.labels[:119]).to_file(tmp_path / "check.json")
    shapes = [shapely.box(left, 0, right, 120) for left, right in ((0, 70), (70, 110), (110, 120))]
    outputs = [f"-o{tmp_path / 'out'}.{suffix}" for suffix in ("csv", "xlsx", "gpkg", "html")]
    options = "--zones", write_zones(tmp_path / "a.gpkg", shapes, 32631), "--check", tmp_path / "check.json"
    records = json.loads(cli("area", path, *options, *outputs, "--json").out)
    header, total_row, *_ = openpyxl.load_workbook(tmp_path / "out.xlsx")["Total"].values
    total = pytest.approx(total_row[header.index("ha")])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert sum(float(row["vegetation cover (ha)"]) for row in csv.DictReader(file)) == total
    assert geopandas.read_file(tmp_path / "out.gpkg")["vegetation cover (ha)"].sum() == total
    assert sum(record["vegetation_hectares"] for record in records[::3]) == total
    assert records[0]["all_zones_vegetation_hectares"] == total
    assert records[0]["all_zones_vegetation_hectares_margin"] == pytest.approx(total_row[header.index("± ha")])
    assert "raw count" not in (tmp_path / "out.html").read_text("utf-8")


def test_districts_sum_to_city_outline_in_same_file(tmp_path):
    values, true_classes = make_map_and_truth(np.random.default_rng(0), (120, 120))
    shapes = [shapely.box(0, 0, 120, 120), shapely.box(0, 0, 30, 120), shapely.box(30, 0, 120, 120)]
    records = gmb.measure_areas(
        write_raster(tmp_path / "map.tif", values),
        zones=write_zones(tmp_path / "a.gpkg", shapes, 32631),
        reference=write_raster(tmp_path / "truth.tif", true_classes),
    ).records()
    assert sum_by_class(records[3:]) == pytest.approx(sum_by_class(records[:3]))


@pytest.mark.slow
@pytest.mark.parametrize("cell_size", [120, 60, 20])
def test_intervals_cover_truth_in_zones_of_any_size(tmp_path, cell_size):
    values, true_classes = make_map_and_truth(np.random.default_rng(0), (240, 240))
    path = write_raster(tmp_path / "map.tif", values, **NO_GEOREFERENCE)
    statistics = compute_zonal_statistics(path, AreaConfig(grid=cell_size, pixel_size=1), tmp_path)
    true_fractions = (true_classes > 0).reshape(240 // cell_size, cell_size, -1, cell_size).mean(axis=(1, 3)).ravel()
    is_covered = []
    for seed in range(cell_size // 2):
        sample = statistics.draw_points(statistics.create_empty_sample(seed), 120)
        report = AreaReport(
            statistics, sample.replace_labels(tuple(int(true_classes[point[:2]]) for point in sample.points))
        )
        for zone_result, true_fraction in zip(report.zone_results, true_fractions, strict=True):
            estimate = zone_result.compute_statistics(statistics.indicators["vegetation cover"])
            is_covered.append(abs(estimate.fraction - true_fraction) <= estimate.fraction_margin)
    assert np.mean(is_covered) > 0.92


@pytest.mark.slow
@pytest.mark.parametrize(
    ("georeferencing", "pixel_area"), [({}, 0.25 * AREA_SCALE), (NO_GEOREFERENCE, 0.09)], ids=["UTM", "none"]
)
def test_polygons_sum_to_measured_area_with_pixel_size_override(tmp_path, cli, georeferencing, pixel_area):
    scene = write_raster(tmp_path / "scene.tif", make_image(), **georeferencing)
    cli("predict", scene, "-o", tmp_path / "map.tif", "--pixel-size=0.3", "--polygons", tmp_path / "green.gpkg")
    expected = pytest.approx(np.count_nonzero(read_raster(tmp_path / "map.tif")) * pixel_area, rel=1e-4)
    assert geopandas.read_file(tmp_path / "green.gpkg")["area_m2"].sum() == expected
    assert gmb.measure_areas(tmp_path / "map.tif").records()[0]["vegetation_hectares"] * 1e4 == expected


def test_json_rows_are_classes_only_and_carry_vegetation_total(tmp_path, cli):
    records = json.loads(cli("area", write_raster(tmp_path / "map.tif", make_striped_map()), "--json").out)
    assert sum(record["share"] for record in records) == pytest.approx(1)
    assert records[0]["vegetation_hectares"] == pytest.approx(0.24 * AREA_SCALE, rel=1e-4)
    assert records[0]["vegetation_hectares_margin"] is None


def test_detailed_zone_is_exact_and_reaches_each_block_clipped(tmp_path, monkeypatch):
    vertex_counts = []
    intersect = shapely.intersection

    def count_vertices(geometries, other):
        vertex_counts.append(shapely.get_num_coordinates(geometries).sum())
        return intersect(geometries, other)

    monkeypatch.setattr(shapely, "intersection", count_vertices)
    xs = np.linspace(0, 65536, 4000)
    zone = shapely.Polygon([(0, 0), *zip(xs, 4 + 3 * np.sin(xs), strict=True), (65536, 0)])
    path = write_raster(tmp_path / "map.tif", np.ones((8, 65536), np.uint8), **NO_GEOREFERENCE)
    assert measure_square_meters(path, shape=zone.wkt, pixel_size=1) == pytest.approx(zone.area, rel=1e-5)
    assert sum(vertex_counts) < 15 * 4000  # two halves at each of log2(64 blocks) levels


def measure_square_meters(path, **settings):
    return gmb.measure_areas(path, **settings).total_result.mapped_area


def write_sparse_map(path, size, patches):
    profile = {
        "crs": UTM_PROFILE["crs"],
        "transform": UTM_PROFILE["transform"],
        "nodata": 255,
        "tiled": True,
        "sparse_ok": True,
    }
    with rasterio.open(path, "w", "GTiff", size, size, 1, dtype="uint8", **profile) as dataset:
        for top, left in patches:
            dataset.write(make_striped_map(), 1, window=((top, top + 120), (left, left + 120)))
    return path


def test_absent_blocks_of_sparse_map_are_not_read(tmp_path, monkeypatch):
    boxes = set()
    read_box = ClassRaster.read_classes
    monkeypatch.setattr(
        ClassRaster, "read_classes", lambda class_raster, box: boxes.add(box) or read_box(class_raster, box)
    )
    path = write_sparse_map(tmp_path / "map.tif", 40_000, [(0, 0), (30_000, 20_000)])
    report = gmb.measure_areas(path, tmp_path / "report.html", grid=5000)
    assert report.total_result.mapped_area == pytest.approx(2 * 3600 * AREA_SCALE, rel=1e-3)
    assert len(boxes) == 2


@pytest.mark.slow
def test_sparse_map_gives_same_checksum_and_patches_as_dense_map(tmp_path):
    path = write_sparse_map(tmp_path / "map.tif", 2100, [(0, 904), (1024, 0), (1980, 1980)])
    values = read_raster(path)
    blocks = (values[top : top + 1024, left : left + 1024] for top in (0, 1024, 2048) for left in (0, 1024, 2048))
    assert gmb.measure_areas(path).zonal_statistics.area_sums.checksum == zlib.crc32(
        b"".join(block.tobytes() for block in blocks)
    )
    for least_patch, expected_fraction in ((2300, 2 / 3), (2500, 0)):  # each patch has 2,401 m²
        report = gmb.measure_areas(path, least_patch=least_patch)
        assert report.records()[0]["vegetation_share"] == pytest.approx(expected_fraction, abs=1e-4)
