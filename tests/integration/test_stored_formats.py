"""Files written by a released version open with the same values. See tests/data/README.md."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import gmb
from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.areas.config import AreaConfig
from gmb.experiments.study import Study
from gmb.geo.scene import Scene
from gmb.inference.backends.base import open_backend
from gmb.inference.prediction_raster import PredictionRaster
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.progress import ignore_progress
from gmb.training.run_directory import RunDirectory
from gmb.workspace.annotation_store import AnnotationStore
from gmb.workspace.area_service import open_area_service
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import Workspace
from tests.support.factories import read_raster

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "format-1"
ORIGINAL_ROOT = "/srv/format-1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())
EXPECTED_ARRAYS = dict(np.load(FIXTURE_DIRECTORY / "expected.npz"))


def extract_archive(name, directory):
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text("utf-8").replace(ORIGINAL_ROOT, directory.as_posix()), "utf-8")
    return directory


@pytest.fixture
def root(tmp_path):
    return extract_archive("mapping", tmp_path)


@pytest.fixture
def workspace(root):
    return Workspace.from_directory(root / "workspace")


@pytest.fixture
def prediction_store(workspace):
    scene = workspace.scene_catalog.load_entries()[workspace.get_selection("Scene")]
    model = workspace.load_model_entries()[workspace.get_selection("Model")]
    with Scene(scene.source_paths, scene.reader_config) as opened_scene:
        yield PredictionStore(
            scene, model, SlidingWindowPredictor(opened_scene, open_backend(model.source_paths[0])), workspace.queue
        )


def compute_logits(root, checkpoint):
    model = gmb.load_model(checkpoint)
    pixels = np.dstack(read_raster(root / "scene.tif", (1, 2, 3)))[None, :64, :64]
    with torch.no_grad():
        return model(model.normalize_pixels(torch.from_numpy(pixels)))[0, :, ::4, ::4].numpy()


def assert_same_records(records, expected_records):
    """Later versions may add keys and rows."""
    by_key = {(record["zone"], record["class"]): record for record in records}
    for expected in expected_records:
        record = by_key[expected["zone"], expected["class"]]
        assert {key: record[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["plain", "published", "voting", "taught"])
def test_checkpoint_gives_same_logits(name, root):
    checkpoint = root / "checkpoints" / f"{name}.safetensors"
    assert gmb.load_model(checkpoint).card.display_name == EXPECTED["titles"][name]
    np.testing.assert_allclose(compute_logits(root, checkpoint), EXPECTED_ARRAYS[name], atol=1e-4)


@pytest.mark.slow
def test_checkpoint_gives_same_map(root):
    checkpoint = root / "checkpoints" / "voting.safetensors"
    prediction = gmb.predict(root / "scene.tif", root / "new.tif", checkpoint, precision="float32")
    assert np.mean(read_raster(prediction.path) == read_raster(root / "map.tif")) > 0.9999


def test_map_gives_same_metadata_and_hectares(root):
    stored_map = PredictionRaster.from_file(root / "map.tif")
    assert stored_map.shares() == EXPECTED["map"]["shares"]
    assert stored_map.account() == EXPECTED["map"]["account"]
    assert_same_records(gmb.measure_areas(root / "map.tif").records(), EXPECTED["map"]["records"])


@pytest.mark.slow
def test_interrupted_prediction_resumes_from_saved_blocks(root):
    directory = root / "prediction"
    reports = []
    gmb.predict(
        directory / "wide.tif",
        directory / "map.tif",
        root / "checkpoints" / "voting.safetensors",
        precision="float32",
        device="cpu",
        progress=lambda stage, done, total: reports.append((done, total)),
    )
    assert min(done / total for done, total in reports if total) > 2 / 3
    assert np.mean(read_raster(directory / "map.tif") == EXPECTED_ARRAYS["prediction"]) > 0.9999
    assert sorted(path.name for path in directory.iterdir()) == ["map.tif", "wide.tif"]


@pytest.mark.slow
def test_interrupted_run_resumes_to_same_weights(root, cli):
    run = RunDirectory(extract_archive("training", root) / "run")
    assert run.get_status().state == "interrupted"
    np.testing.assert_allclose(
        compute_logits(root, run.latest_checkpoint_path), EXPECTED_ARRAYS["run_interrupted"], atol=1e-5
    )
    assert "from step 3 to 6" in cli("resume", root / "run").err
    assert run.get_status().state == "finished"
    np.testing.assert_allclose(compute_logits(root, run.latest_checkpoint_path), EXPECTED_ARRAYS["run"], atol=1e-3)


@pytest.mark.slow
def test_interrupted_study_resumes_to_same_results(root, cli):
    study = Study(extract_archive("training", root) / "study")
    (finished,), (interrupted,) = study.get_runs_by_variant(study.load_config())
    assert study.list_run_states() == ["finished", "interrupted"]
    finished_time = finished.latest_checkpoint_path.stat().st_mtime_ns
    cli("resume", root / "study")
    assert finished.latest_checkpoint_path.stat().st_mtime_ns == finished_time
    assert "from step 3 to 6" in interrupted.log_path.read_text()
    np.testing.assert_allclose(
        compute_logits(root, interrupted.latest_checkpoint_path), EXPECTED_ARRAYS["study"], atol=1e-3
    )
    results = study.results_path.read_text("utf-8")
    assert list(csv.reader(io.StringIO(results))) == list(csv.reader(io.StringIO(EXPECTED["study"])))


def test_workspace_keeps_entries_and_selections(workspace, root):
    expected = EXPECTED["workspace"]
    assert workspace.scene_catalog.load_entries()[expected["scene"]].name == "district.tif"
    assert workspace.model_catalog.load_entries()[expected["model"]].name == "voting.safetensors"
    assert workspace.zone_catalog.load_entries()[expected["zones"]].source_paths[0].is_file()
    assert [root / "data"] in [entry.source_paths for entry in workspace.dataset_catalog.load_entries().values()]
    assert workspace.get_selection("Model B") == "greenspace-segformer"


def test_workspace_keeps_stored_map(prediction_store):
    (stored_map,) = prediction_store.list_predictions()
    assert stored_map.pixel_bounds == (0, 0, 192, 192)
    assert set(stored_map.get_existing_outputs()) == {"classes", "confidence"}


def test_workspace_keeps_teach_examples(prediction_store):
    annotation_store = AnnotationStore(prediction_store)
    assert list(map(list, annotation_store.point_annotations)) == EXPECTED["workspace"]["examples"]
    assert annotation_store.view_center == (90, 100)


def test_workspace_keeps_labelled_points(prediction_store, workspace):
    expected = EXPECTED["workspace"]
    area_service = open_area_service(workspace, prediction_store, AreaConfig(), ignore_progress)
    reference_sample = ReferenceSample.from_file(area_service.reference_sample_path)
    assert list(map(list, reference_sample.points)) == expected["points"]
    assert list(reference_sample.labels) == expected["labels"]
    assert_same_records(area_service.load_report().records(), expected["records"])
