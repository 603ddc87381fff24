"""Few-shot correction of a model from point annotations."""

import json

import numpy as np
import pyogrio.raw
import pytest
import shapely
import torch
from rasterio.warp import transform

import gmb
from gmb.config import ReaderConfig, WindowConfig
from gmb.correction.annotations import PointAnnotation, read_annotations
from gmb.correction.corrector import FewShotCorrector, find_most_uncertain_pixel
from gmb.diagnostics.memory_inspection import MemoryInspection, sample_probes
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.inference.backends.base import open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.hub import DEFAULT_MODEL, locate_model
from gmb.progress import ignore_progress
from gmb.workspace.annotation_store import AnnotationStore
from gmb.workspace.importers import import_scene
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import Workspace
from tests.support.factories import (
    NO_GEOREFERENCE,
    UTM_PROFILE,
    make_image,
    make_offset_profile,
    read_raster,
    write_raster,
)

CLASSES = ("background", "low vegetation", "tree")


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_image())


def write_features(path, shapes, values, field="class", crs="EPSG:4326"):
    """Write `shapes`, whose coordinates are the scene's (column, row), to a vector file in `crs`."""
    projected = shapely.transform(
        shapes, lambda xy: np.transpose(transform(UTM_PROFILE["crs"], crs, *(UTM_PROFILE["transform"] @ tuple(xy.T))))
    )
    column = np.array(values, object if isinstance(values[0], str) else None)
    pyogrio.raw.write(
        path,
        shapely.to_wkb(projected),
        [column],
        [field],
        crs=crs,
        geometry_type="Unknown",
        driver={".kml": "LIBKML"}.get(path.suffix),
    )
    return path


@pytest.mark.parametrize(
    ("name", "windows", "pixel_size"),
    [
        pytest.param(DEFAULT_MODEL, {"window": 128, "stride": 96}, None, marks=pytest.mark.slow),
        pytest.param("greenspace-segformer", {}, 1.0, marks=pytest.mark.slow),
        pytest.param("greenspace-dino", {}, None, marks=[pytest.mark.slow, pytest.mark.network]),
    ],
)
def test_annotated_pixels_get_their_class_in_preview_and_exported_model(name, windows, pixel_size, scene, tmp_path):
    corrector = FewShotCorrector(
        gmb.load_model(name), Scene(scene, ReaderConfig(pixel_size=pixel_size)), WindowConfig(**windows)
    )
    before = corrector.base_predictor.predict_classes()
    generator = np.random.default_rng(0)
    pixels = [(0, 0), (255, 255), (100, 110), (100, 122), (104, 122), *generator.integers(256, size=(25, 2)).tolist()]
    annotations = [PointAnnotation(*pixel, (before[*pixel] + 1 + index % 2) % 3) for index, pixel in enumerate(pixels)]
    annotations[4] = annotations[4]._replace(class_index=(annotations[3].class_index + 1) % 3)
    preview = corrector.create_predictor(annotations).predict_classes()
    gmb.save_model(corrector.build_corrected_model(annotations), tmp_path / "taught.safetensors")
    prediction = gmb.predict(
        scene, tmp_path / "map.tif", tmp_path / "taught.safetensors", pixel_size=pixel_size, **windows
    )
    for classes in (preview, read_raster(prediction.path)):
        assert [classes[point[:2]] for point in annotations] == [point.class_index for point in annotations]
    assert np.mean(preview == read_raster(prediction.path)) > 0.999
    assert "taught 30 examples" in prediction.metadata.model_name


def test_similar_pixels_are_corrected_and_removing_annotation_restores_prediction(tmp_path):
    tiled_scene = write_raster(tmp_path / "twice.tif", np.tile(make_image(), (1, 1, 2)))
    corrector = FewShotCorrector(gmb.load_model(), Scene(tiled_scene))
    before = corrector.base_predictor.predict_classes()
    first, second = (
        PointAnnotation(row, column, (before[row, column] + 1) % 3) for row, column in ((140, 120), (40, 200))
    )
    corrected = corrector.create_predictor([first]).predict_classes()
    assert corrected[140, 120 + 256] == first.class_index
    assert np.mean(corrected != before) < 0.3
    assert (corrector.create_predictor([second, first]).predict_classes() != corrected).any()
    np.testing.assert_array_equal(corrector.create_predictor([first]).predict_classes(), corrected)
    np.testing.assert_array_equal(
        FewShotCorrector(gmb.load_model(), Scene(tiled_scene)).create_predictor([first]).predict_classes(), corrected
    )
    np.testing.assert_array_equal(corrector.create_predictor([]).predict_classes(), before)


def test_conflicting_classes_on_identical_features_are_rejected(tmp_path):
    corrector = FewShotCorrector(
        gmb.load_model(),
        Scene(write_raster(tmp_path / "a.tif", np.tile(make_image(128, 128), (1, 1, 2)))),
        WindowConfig(window=128, stride=128),
    )
    with pytest.raises(gmb.GmbError, match="cannot distinguish the example at row 60"):
        corrector.fit_head([PointAnnotation(60, 60, 1), PointAnnotation(60, 188, 2)])


def test_most_uncertain_pixel_is_in_largest_unannotated_region():
    confidence = np.full((100, 100), 99, np.uint8)
    confidence[10:30, 10:30] = 50
    confidence[70:76, 70:76] = 50
    confidence[50, 50] = 34
    confidence[:, 90:] = 255
    area = PixelBounds(1000, 0, 1100, 100)
    assert find_most_uncertain_pixel(confidence, area, []) == pytest.approx((1020, 20), abs=3)
    assert find_most_uncertain_pixel(confidence[40:], area, [PointAnnotation(1032, 72, 0)]) != pytest.approx(
        (1032, 72), abs=5
    )


@pytest.mark.parametrize(
    ("file", "values", "field", "crs"),
    [
        ("a.geojson", ["Low_Vegetation ", "0"], "class", "EPSG:4326"),
        ("a.gpkg", [1, 0], "Class", "EPSG:3857"),
        ("a.shp", [1.0, 0.0], "CLASS", "EPSG:28992"),
        ("a.kml", ["low vegetation", "background"], "class", "EPSG:4326"),
    ],
)
def test_vector_formats_give_same_annotations(file, values, field, crs, scene, tmp_path):
    points = write_features(tmp_path / file, shapely.points([(30.5, 20.5), (200.5, 99.5)]), values, field, crs)
    assert read_annotations(points, Scene(scene), CLASSES) == [(20, 30, 1), (99, 200, 0)]


def test_polygon_points_avoid_nodata_and_smaller_polygons(tmp_path):
    values = make_image()
    values[:, :, 128:] = 0
    park = shapely.box(0, 0, 90, 90)
    crown = shapely.box(25, 25, 56, 56)
    partly_outside = shapely.MultiPolygon([shapely.box(100, 200, 250, 215), shapely.box(900, 0, 950, 50)])
    file = write_features(tmp_path / "a.gpkg", [park, crown, None, partly_outside], [1, 2, 0, 0])
    annotations = read_annotations(file, Scene(write_raster(tmp_path / "a.tif", values, nodata=0)), CLASSES)
    assert {point.class_index for point in annotations} == {0, 1, 2}
    assert all(
        crown.contains(shapely.Point(point.column, point.row)) == (point.class_index == 2) for point in annotations
    )
    with pytest.raises(gmb.GmbError, match="Feature 4"):
        read_annotations(
            write_features(tmp_path / "b.gpkg", [park, crown, None, crown], [1, 2, 0, 7]),
            Scene(tmp_path / "a.tif"),
            CLASSES,
        )


@pytest.mark.slow
def test_annotations_keep_coordinates_when_mosaic_grows_and_can_be_undone(tmp_path):
    workspace = Workspace.from_directory(tmp_path / "workspace")
    tiles = [write_raster(tmp_path / "a.tif", make_image(64, 64))]
    entries = import_scene(workspace, str(tiles[0])), workspace.model_catalog.load_entries()[DEFAULT_MODEL]

    def open_store():
        return AnnotationStore(
            PredictionStore(*entries, SlidingWindowPredictor(Scene(tiles), open_backend()), workspace.queue)
        )

    for label in (2, 1):
        open_store().add_annotation(PointAnnotation(5, 7, label))
    tiles.append(write_raster(tmp_path / "b.tif", make_image(64, 64), **make_offset_profile(-64, -64)))
    assert open_store().point_annotations == [(69, 71, 2), (69, 71, 1)]
    assert (
        FewShotCorrector(gmb.load_model(), Scene(tiles))
        .create_predictor(open_store().point_annotations)
        .predict_classes()[69, 71]
        == 1
    )
    open_store().remove_annotation(PointAnnotation(69, 71, 1))
    assert open_store().point_annotations == [(69, 71, 2)]


def test_corrected_checkpoint_predicts_annotated_class_and_drops_its_score(scene, tmp_path):
    model = gmb.load_model()
    corrector = FewShotCorrector(model, Scene(scene))
    class_index = (int(corrector.predict_base_classes()[140, 120]) + 1) % 3
    gmb.save_model(
        corrector.build_corrected_model([PointAnnotation(140, 120, class_index)]), tmp_path / "a.safetensors"
    )
    corrected = gmb.load_model(tmp_path / "a.safetensors")
    logits = corrected(corrected.normalize_pixels(torch.from_numpy(np.dstack(make_image())[None])))
    assert logits[0, :, 140, 120].argmax() == class_index
    assert corrected.card.origin.model_dump().keys() == model.card.origin.model_dump().keys() - {"val mIoU"}


@pytest.mark.slow
def test_teach_writes_copy_that_can_be_corrected_again_and_inspected(cli, scene, tmp_path, clean_map):
    original = locate_model(DEFAULT_MODEL).read_bytes()
    ring = shapely.box(100, 100, 300, 220).difference(shapely.box(140, 140, 180, 180))
    annotations = read_annotations(write_features(tmp_path / "a.gpkg", [ring], ["tree"]), Scene(scene), CLASSES)
    assert len(annotations) == 8
    assert all(ring.contains(shapely.Point(point.column, point.row)) for point in annotations)
    assert max(point.column for point in annotations) < 256
    cli("teach", scene, tmp_path / "a.gpkg", "-o", tmp_path / "one.safetensors")
    label = int(clean_map[20, 30] + 1) % 3
    point = write_features(tmp_path / "b.gpkg", [shapely.Point(30.5, 20.5)], [label])
    arguments = ["teach", scene, point, "--model", tmp_path / "one.safetensors", "-o"]
    cli(*arguments, tmp_path / "one.safetensors", "--overwrite", fails="is an input")
    assert "taught 9 examples" in cli(*arguments, tmp_path / "two.safetensors").out
    classes = read_raster(gmb.predict(scene, tmp_path / "map.tif", tmp_path / "two.safetensors").path)
    assert classes[20, 30] == label
    assert {classes[point[:2]] for point in annotations} == {2}
    assert locate_model(DEFAULT_MODEL).read_bytes() == original
    model = gmb.load_model(tmp_path / "two.safetensors")
    inspection = MemoryInspection(model, list(sample_probes(model, Scene(scene), 1, ignore_progress, resample=True)))
    assert [summary.label for summary in inspection.annotation_summaries] == [2] * 8 + [label]
    assert str(tmp_path) not in json.dumps(model.card.model_dump())


@pytest.mark.parametrize(
    ("shape", "value", "field", "fragments"),
    [
        (shapely.Point(9, 9), "hedge", "class", ["Feature 2", "'hedge'", "2 tree"]),
        (shapely.Point(9, 9), "3", "class", ["Feature 2", "'3'"]),
        (shapely.Point(9, 9), None, "class", ["Feature 2", "no class"]),
        (shapely.Point(-40, 9), "tree", "class", ["Feature 2", "592980", "lies outside"]),
        (shapely.box(300, 0, 400, 50), "tree", "class", ["Feature 2", "lies outside"]),
        (shapely.LineString([(0, 0), (9, 9)]), "tree", "class", ["Feature 2", "is a line"]),
        (shapely.Point(50.5, 50.5), "background", "class", ["Feature 2", "another feature"]),
        (shapely.Point(9, 9), "tree", "kind", ["no field called class", "kind"]),
    ],
)
def test_error_names_invalid_feature(shape, value, field, fragments, cli, scene, tmp_path):
    points = write_features(tmp_path / "a.gpkg", [shapely.Point(50.5, 50.5), shape], ["tree", value], field)
    cli("teach", scene, points, "-o", tmp_path / "model.safetensors", fails=fragments)
    assert not (tmp_path / "model.safetensors").exists()


def test_teach_rejects_scene_without_georeference(cli, tmp_path):
    points = write_features(tmp_path / "a.gpkg", [shapely.Point(5, 5)], ["tree"])
    cli(
        "teach",
        write_raster(tmp_path / "a.tif", make_image(), **NO_GEOREFERENCE),
        points,
        "-o",
        tmp_path / "m",
        fails="no coordinates",
    )
