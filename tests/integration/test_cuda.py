"""Prediction and training on a GPU match the CPU's results. Skipped without a GPU."""

import numpy as np
import pytest
import torch

import gmb
from gmb.config import DeviceConfig
from gmb.inference.backends.base import open_backend
from gmb.training.run_directory import RunDirectory
from tests.support.architectures import SMALL_ARCHITECTURES
from tests.support.factories import TINY_TRAINING_OPTIONS, make_image, read_raster, write_raster

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make_windows(count, size=128):
    return np.stack(np.split(np.dstack(make_image(size, size * count)), count, axis=1))


def compute_cpu_logits(model, windows):
    with torch.no_grad():
        return model.forward_inference(model.normalize_pixels(torch.from_numpy(windows))).numpy()


@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_trained_model_gives_cpu_logits_on_gpu(architecture, cli, dataset, tmp_path):
    cli("train", dataset, "--out", tmp_path / "run", "--arch", architecture, "--steps=4", *TINY_TRAINING_OPTIONS[:2])
    assert RunDirectory(tmp_path / "run").read_manifest().device == "cuda"
    model = gmb.load_model(tmp_path / "run")
    windows = make_windows(4)
    session = open_backend(model, DeviceConfig(device="cuda", precision="float32")).create_session((128, 128), 1000)
    session(windows[::-1].copy())  # the second call replays the CUDA graph on other pixels
    class_count = len(model.card.classes)
    expected = compute_cpu_logits(model, windows)[:, :class_count]
    np.testing.assert_allclose(session(windows)[:, :class_count], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("precision", "min_agreement"), [("float32", 0.9999), ("auto", 0.995)])
def test_gpu_map_agrees_with_cpu(precision, min_agreement, tmp_path):
    model = gmb.load_model()
    with torch.no_grad():
        expected = model(model.normalize_pixels(torch.from_numpy(make_windows(1, 512)))).argmax(1)[0].numpy()
    scene = write_raster(tmp_path / "scene.tif", make_image(512, 512))
    prediction = gmb.predict(scene, tmp_path / "map.tif", device="cuda", precision=precision)
    assert np.mean(read_raster(prediction.path) == expected) >= min_agreement


@pytest.mark.parametrize("size", [1500, 4500])
def test_area_matches_full_scene_on_gpu(size, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_image(size, size))
    full_map = read_raster(gmb.predict(scene, tmp_path / "whole.tif", device="cuda").path)
    area_map = read_raster(gmb.predict(scene, tmp_path / "part.tif", device="cuda", area=(100, 600, 400, 900)).path)
    np.testing.assert_array_equal(area_map, full_map[100:400, 600:900])


def test_distillation_runs_on_gpu(cli, dataset, tmp_path):
    cli(
        "train",
        dataset,
        "--out",
        tmp_path / "run",
        "--steps=4",
        "--set=teacher=greenspace-gmbformer",
        *TINY_TRAINING_OPTIONS,
    )
    assert RunDirectory(tmp_path / "run").get_status().state == "finished"
