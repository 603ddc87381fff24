"""Accuracy assessment: the estimators against the paper's example, and the coverage of their intervals."""

import json

import numpy as np
import pytest
import shapely

import gmb
from gmb.areas.config import AreaConfig
from gmb.areas.estimators import ErrorMatrix
from gmb.areas.results import AreaReport
from gmb.areas.zonal_statistics import compute_zonal_statistics
from gmb.areas.zone_result import EstimationMethod
from gmb.datasets.label_schema import LABEL_PRESETS
from tests.support.area_factories import (
    AREA_SCALE,
    make_striped_map,
    write_zones,
)
from tests.support.factories import make_offset_profile, read_raster, write_raster


def test_estimators_match_worked_example_of_olofsson_2014():
    """Section 5.2, with table 8."""
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    matrix = ErrorMatrix(counts, np.array([200_000, 150_000, 3_200_000, 6_450_000]) * 0.09)
    published = [(21_158, 6_158), (11_686, 3_756), (285_770, 15_510), (581_386, 16_282)]
    assert [
        (round(matrix.estimate_area(row).value), round(1.96 * matrix.compute_standard_error(row))) for row in np.eye(4)
    ] == published
    assert [round(matrix.estimate_area(row).margin) for row in np.eye(4)[2:]] == [15_510, 16_282]
    users = [[0.88, 0.07], [0.73, 0.10], [0.93, 0.04], [0.96, 0.02]]
    assert np.round([matrix.estimate_users_accuracy(class_index) for class_index in range(4)], 2).tolist() == users
    assert [round(matrix.estimate_producers_accuracy(class_index).value, 2) for class_index in range(4)] == [
        0.75,
        0.85,
        0.93,
        0.96,
    ]
    # Computed from the paper's equation 7 and table 8.
    producers_margins = [matrix.estimate_producers_accuracy(class_index).margin for class_index in range(4)]
    assert producers_margins == pytest.approx([0.213, 0.254, 0.034, 0.018], abs=5e-4)
    assert np.round(matrix.estimate_overall_accuracy(), 2).tolist() == [0.95, 0.02]
    assert matrix.estimate_sample_size(np.eye(4)[2], 15_510 / 2) == pytest.approx(4 * 640, abs=1)


def test_interval_covers_rare_class_when_no_omission_is_sampled():
    mapped_areas = np.array([95, 5])
    vegetation_fractions = np.array([0.01, 0.85])
    samples = np.random.default_rng(0).binomial([73, 27], vegetation_fractions, (1000, 2))
    matrices = [ErrorMatrix(np.c_[[73, 27] - counts, counts], mapped_areas) for counts in samples]
    estimates = [matrix.estimate_area(np.array([0, 1])) for matrix in matrices]
    assert np.mean([abs(value - mapped_areas @ vegetation_fractions) <= margin for value, margin in estimates]) > 0.95


@pytest.mark.slow
def test_intervals_have_95_percent_coverage_on_flair(shared, tmp_path):
    image = max((shared / "data/flair/val/images").glob("town*"), key=lambda path: path.stat().st_size)
    prediction = gmb.predict(image, tmp_path / "map.tif", area=(0, 0, 1024, 1024))
    table = np.array([LABEL_PRESETS["flair"].value_to_class.get(code, 255) for code in range(256)])
    true_classes = table[read_raster(image.parents[1] / "labels" / image.name)][:1024, :1024]
    statistics = compute_zonal_statistics(prediction.path, AreaConfig(grid=102.4), tmp_path)
    parts = [
        true_classes,
        *(
            true_classes[top:bottom, left:expected_fractions]
            for left, top, expected_fractions, bottom in shapely.bounds(statistics.zones.shapes).round().astype(int)
        ),
    ]
    true_fractions = [np.bincount(part[part < 255], minlength=3) / np.sum(part < 255) for part in parts]
    total_coverage = []
    zone_coverage = []
    for seed in range(300):
        sample = statistics.draw_points(statistics.create_empty_sample(seed), 300)
        labels = tuple(
            None if (class_index := int(true_classes[point[:2]])) == 255 else class_index for point in sample.points
        )
        report = AreaReport(statistics, sample.replace_labels(labels))
        for zone_result, expected_fractions in zip(
            [report.total_result, *report.zone_results], true_fractions, strict=True
        ):
            for class_weights in statistics.indicators.values() if zone_result.error_matrix.has_enough_points else ():
                estimate = zone_result.compute_statistics(class_weights)
                coverage = zone_coverage if zone_result.zone_number else total_coverage
                coverage.append(abs(estimate.fraction - expected_fractions @ class_weights) <= estimate.fraction_margin)
    assert 0.93 < np.mean(total_coverage) < 0.97
    assert 0.92 < np.mean(zone_coverage) < 0.98


def test_zone_is_corrected_by_points_inside_zone(tmp_path, cli):
    true_classes = make_striped_map()
    true_classes[:, 60:][true_classes[:, 60:] == 1] = 2  # the map is wrong in the east alone
    shapes = [shapely.box(0, 0, 60, 120), shapely.box(60, 0, 120, 120), shapely.box(0, 0, 9, 120)]
    files = (
        write_raster(tmp_path / "map.tif", make_striped_map()),
        "--zones",
        write_zones(tmp_path / "a.gpkg", shapes, 32631),
    )
    output = cli(
        "area", *files, "--reference", write_raster(tmp_path / "truth.tif", true_classes), "--json", "--margin=0.5"
    )
    west, east, small = json.loads(output.out)[2::3]
    assert west["share"] == pytest.approx(1 / 3, abs=west["share_margin"])
    assert east["share"] == pytest.approx(2 / 3, abs=east["share_margin"])
    assert east["share_margin"] < 0.05
    assert east["raw_hectares"] == pytest.approx(0.06 * AREA_SCALE, rel=1e-4)
    assert east["basis"].startswith("corrected by")
    assert small["basis"].startswith("corrected by")
    assert small["share_margin"] > 3 * west["share_margin"]
    assert "more points" in output.err


def test_estimated_sample_size_achieves_margin(tmp_path):
    true_classes = np.where(np.random.default_rng(0).random((120, 120)) < 0.3, 0, make_striped_map()).astype(np.uint8)
    path = write_raster(tmp_path / "map.tif", make_striped_map())
    reference = write_raster(tmp_path / "truth.tif", true_classes)
    first = gmb.measure_areas(path, reference=reference)
    second = gmb.measure_areas(
        path, reference=reference, points=300 + first.estimate_additional_points(first.total_result, 0.01)
    )
    assert second.build_summary_table().rows[0]["± %"] == pytest.approx(1, abs=0.1)


def test_net_change_is_corrected(tmp_path):
    """The earlier map missed the trees, so that they seem to be new."""
    later = write_raster(tmp_path / "later.tif", make_striped_map())
    earlier = write_raster(tmp_path / "earlier.tif", make_striped_map() % 2)
    net_change = (
        gmb.measure_areas(later, earlier=earlier, reference=later, earlier_reference=later)
        .build_summary_table()
        .rows[0]
    )
    assert net_change["class"] == "net change"
    assert net_change["ha"] == 0
    assert net_change["raw ha"] == pytest.approx(0.12, rel=1e-3)


def test_sample_or_reference_of_another_region_is_rejected(tmp_path, cli):
    path = write_raster(tmp_path / "map.tif", make_striped_map())
    gmb.measure_areas(path, reference=path).reference_sample.to_file(tmp_path / "check.json")
    assert "corrected by 300 points" in cli("area", path, "--check", tmp_path / "check.json").out
    cli(
        "area",
        write_raster(tmp_path / "b.tif", make_striped_map()[::-1]),
        "--check",
        tmp_path / "check.json",
        fails="another map",
    )
    cli(
        "area",
        path,
        "--reference",
        write_raster(tmp_path / "far.tif", make_striped_map(), **make_offset_profile(500)),
        fails="any of the points",
    )
    part = gmb.measure_areas(
        path, reference=write_raster(tmp_path / "part.tif", make_striped_map()[:, :90]), grid=30, points=900
    )
    methods = {zone.estimation_method for zone in (*part.zone_results, part.total_result)}
    assert methods == {EstimationMethod.RAW_COUNT}
    covered = write_zones(tmp_path / "covered.gpkg", [shapely.box(0, 0, 90, 120)], 32631)
    report = gmb.measure_areas(path, reference=tmp_path / "part.tif", zones=covered)
    assert report.total_result.estimation_method is EstimationMethod.CORRECTED
    cli(
        "area",
        path,
        "--reference",
        write_raster(tmp_path / "two.tif", make_striped_map() % 2),
        fails="--reference-labels",
    )
