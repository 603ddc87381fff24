"""After a crash, no output is partially written, and resuming gives the same result as an uninterrupted run."""

from functools import partial

import numpy as np
import pytest
import torch

import gmb
from gmb.cli.main import main
from gmb.experiments.study import Study
from gmb.training.metrics_log import read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.crashes import crash_at_commit_points, crash_with_sigkill
from tests.support.factories import make_image, make_upload, read_raster, write_raster
from tests.support.options import make_tiny_options
from tests.support.stub_backend import install_stub_backend

UPLOAD_COUNT = 3
RECOVERABLE_STATES = {"new", "interrupted", "finished"}
COMMIT_POINTS = pytest.param(crash_at_commit_points, id="commit_points")
SIGKILL = pytest.param(crash_with_sigkill, id="sigkill", marks=pytest.mark.slow)


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def predict_scene(scene, directory):
    run_command("predict", scene, "-o", directory / "map.tif", "--overwrite")


def train_model(source, directory):
    dataset, options = source
    if RunDirectory(directory).manifest_path.exists():
        run_command("resume", directory)
    else:
        run_command("train", dataset, "--out", directory, *options)


def run_study(source, directory):
    dataset, options = source
    run_command("ablate", dataset, "--out", directory, "--seeds=1", *options)


def save_checkpoint(model_name, directory):
    model = gmb.load_model(model_name)
    for _ in range(4):
        gmb.save_model(model, directory / "model.safetensors", overwrite=True)


def upload_scene(scene, directory):
    for _ in range(UPLOAD_COUNT):
        import_scene(Workspace.from_directory(directory), [make_upload(scene)])


def assert_same_weights(model, expected_model):
    weights = gmb.load_model(model).state_dict()
    torch.testing.assert_close(weights, gmb.load_model(expected_model).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("crash", [COMMIT_POINTS, SIGKILL])
def test_prediction_recovers_from_crash(crash, tmp_path, monkeypatch):
    if crash is crash_at_commit_points:
        install_stub_backend(monkeypatch)
    scene = write_raster(tmp_path / "a.tif", make_image(64, 4 * 2048))
    expected = read_raster(gmb.predict(scene, tmp_path / "expected.tif").path)
    for directory, is_complete in crash(predict_scene, scene, tmp_path):
        if is_complete or (directory / "map.tif").exists():
            np.testing.assert_array_equal(read_raster(directory / "map.tif"), expected)


@pytest.mark.parametrize(
    ("crash", "options"),
    [
        pytest.param(
            crash_at_commit_points,
            ["--arch=unet-small", "--steps=2", *make_tiny_options(validate_every=1, threads=1)],
            id="commit_points",
        ),
        pytest.param(
            crash_with_sigkill,
            ["--steps=6", *make_tiny_options(validate_every=2, threads=1)],
            id="sigkill",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.timeout(600)
def test_training_recovers_from_crash(crash, options, tmp_path, dataset):
    reference = RunDirectory(tmp_path / "reference")
    for directory, is_complete in crash(train_model, (dataset, options), tmp_path):
        run = RunDirectory(directory)
        assert run.get_status().state in ({"finished"} if is_complete else RECOVERABLE_STATES)
        if is_complete:
            for name in ("best.safetensors", "latest.safetensors"):
                assert_same_weights(run.path / name, reference.path / name)
            assert read_metric_curves(run.metrics_path)["mIoU"] == read_metric_curves(reference.metrics_path)["mIoU"]
            assert run.get_status() == reference.get_status()


@pytest.mark.parametrize(
    ("crash", "options"),
    [
        pytest.param(
            partial(crash_at_commit_points, pattern="*"),  # the test above covers the files of a run
            ["--arch=unet-small", "--grid=batch=2,3", "--steps=1", "--set=crop=64", "--set=threads=1"],
            id="commit_points",
        ),
        pytest.param(
            crash_with_sigkill,
            ["--grid=slots=64,8", "--steps=2", *make_tiny_options(validate_every=2, threads=1)],
            id="sigkill",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_study_recovers_from_crash(crash, options, tmp_path, dataset):
    reference = Study(tmp_path / "reference")
    for directory, is_complete in crash(run_study, (dataset, options), tmp_path):
        study = Study(directory)
        if is_complete:
            assert study.results_path.read_text() == reference.results_path.read_text()
        elif study.config_path.exists():
            assert set(study.list_run_states()) <= RECOVERABLE_STATES


@pytest.mark.parametrize("crash", [COMMIT_POINTS, SIGKILL])
def test_checkpoint_write_recovers_from_crash(crash, tmp_path):
    for directory, is_complete in crash(save_checkpoint, "greenspace-gmbformer", tmp_path):
        if is_complete or (directory / "model.safetensors").exists():
            assert_same_weights(directory / "model.safetensors", "greenspace-gmbformer")


@pytest.mark.parametrize("crash", [COMMIT_POINTS, SIGKILL])
def test_upload_recovers_from_crash(crash, tmp_path):
    scene = write_raster(tmp_path / "a.tif", make_image(1500, 1500))
    for directory, is_complete in crash(upload_scene, scene, tmp_path):
        catalog = Workspace.from_directory(directory).scene_catalog
        _, *uploaded_entries = catalog.load_entries().values()
        assert catalog.load_errors == []
        if is_complete:
            assert len(uploaded_entries) >= UPLOAD_COUNT
        for entry in uploaded_entries:
            assert entry.source_paths[0].read_bytes() == scene.read_bytes()
