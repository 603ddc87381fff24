"""The frozen DINOv2 encoder: its download, its feature cache, and distillation from a DINOv2 model."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from affine import Affine

import gmb
from gmb.datasets.dataset import SegmentationDataset
from gmb.models.dinov2_hub import fetch_dinov2_weights
from gmb.training.config import TrainingConfig, make_training_config
from gmb.training.distillation import compute_feature_loss
from gmb.training.feature_cache import FeatureCache
from gmb.training.sampler import CropSampler
from gmb.training.throughput import Throughput, measure_throughput
from tests.support.factories import (
    TINY_TRAINING_OPTIONS,
    UTM_PROFILE,
    make_image,
    read_raster,
    write_labeled_dataset,
    write_raster,
)
from tests.support.options import make_tiny_options


def run_python(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.network
def test_first_use_downloads_weights_with_progress(tmp_path):
    code = (
        "from gmb.models.dinov2_hub import *; fetch_dinov2_weights(print); print('again'); fetch_dinov2_weights(print)"
    )
    *first, last = run_python(code, HF_HUB_CACHE=str(tmp_path)).stdout.splitlines()
    assert first[-1] == "Downloading facebook/dinov2-small, once 88249960 88249960"
    assert last == "again"


@pytest.mark.slow
@pytest.mark.network
def test_offline_weights_directory_is_verified_and_used(tmp_path):
    scene = write_raster(tmp_path / "a.tif", make_image(64, 64))
    directory = tmp_path / "encoder"
    arguments = ["predict", str(scene), "-o", str(tmp_path / "map.tif"), "--model=greenspace-dino"]
    code = f"from gmb.cli.main import main; main({arguments})"
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "GMB_CACHE": str(tmp_path / "cache")}
    assert "set GMB_DINOV2 to a directory" in run_python(code, **offline).stderr
    directory.mkdir()
    (directory / "model.safetensors").write_bytes(b"other weights")
    assert "is not the model.safetensors of" in run_python(code, **offline, GMB_DINOV2=str(directory)).stderr
    shutil.copyfile(fetch_dinov2_weights(), directory / "model.safetensors")
    assert "% of pixels" in run_python(code, **offline, GMB_DINOV2=str(directory)).stdout


@pytest.mark.parametrize("shape", [(128, 256), (101, 203)])
@pytest.mark.slow
@pytest.mark.network
def test_openvino_matches_pytorch(shape, tmp_path):
    model = gmb.load_model("greenspace-dino")
    scene = write_raster(tmp_path / "scene.tif", make_image(*shape))
    with torch.no_grad():
        expected = (
            model(model.normalize_pixels(torch.from_numpy(np.dstack(make_image(*shape))[None]))).softmax(1)[0].numpy()
        )
    prediction = gmb.predict(
        scene, tmp_path / "map.tif", "greenspace-dino", probabilities=tmp_path / "p.tif", precision="float32"
    )
    assert "OpenVINO" in prediction.metadata.backend_description
    assert np.abs(read_raster(tmp_path / "p.tif", None) - 100 * expected).max() < 1


class CountingExtractor:
    image_count = 0

    def __call__(self, images):
        self.image_count += len(images)
        return images.repeat(1, 8, 1, 1) * 3


def test_feature_cache_computes_once_limits_size_and_recovers_from_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path))
    extractor = CountingExtractor()
    images = torch.rand(40, 3, 8, 8)
    cache = FeatureCache(20_000)
    first = cache.get_or_compute(images[[0, 1, 0]], extractor)
    torch.testing.assert_close(first, images[[0, 1, 0]].repeat(1, 8, 1, 1) * 3, atol=0.08, rtol=0)
    assert torch.equal(FeatureCache(20_000).get_or_compute(images[:2], extractor), first[:2])
    assert extractor.image_count == 2
    next((tmp_path / "features").iterdir()).write_bytes(b"truncated")
    assert torch.equal(cache.get_or_compute(images[:2], extractor), first[:2])
    assert extractor.image_count == 3
    cache.get_or_compute(images, extractor)
    assert 15_000 < sum(path.stat().st_size for path in (tmp_path / "features").iterdir()) <= 20_000


@pytest.mark.slow
@pytest.mark.network
def test_study_and_later_run_share_cached_features(cli, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path / "cache"))
    options = ["--arch=gmbformer-dino", "--steps=6", "--set=pool=2", *TINY_TRAINING_OPTIONS]
    output = cli("ablate", dataset, "--out", tmp_path / "study", "--seeds=1", *options).out
    assert output.index("segformer-dino") < output.index("gmbformer-dino (voting memory)")
    cached = set((tmp_path / "cache/features").iterdir())
    cli("train", dataset, "--out", tmp_path / "run", "--seed=7", *options)
    assert set((tmp_path / "cache/features").iterdir()) == cached
    assert (tmp_path / "run/best.safetensors").stat().st_size < 5e6


def test_feature_loss_is_zero_for_linearly_related_features():
    student = torch.randn(4, 8, 16, 16)
    mixed = torch.nn.functional.conv2d(student, torch.randn(20, 8, 1, 1)) + 5
    assert compute_feature_loss(student, mixed) < 0.001
    assert compute_feature_loss(student, torch.randn_like(mixed)) > 0.95


@pytest.mark.slow
@pytest.mark.network
def test_student_learns_teacher_prediction_on_unlabeled_imagery(cli, dataset, tmp_path):
    """The dataset's labels are inverted, cover another region, and have a low weight."""
    for mask in dataset.glob("*/labels/*.tif"):
        write_raster(mask, 1 - read_raster(mask), crs=None, transform=None)
    extra = write_raster(tmp_path / "more/a.tif", make_image(256, 256)[:, 128:])
    settings = {
        "unlabelled": extra.parent,
        "pool": 48,
        "teacher_weight": 20,
        "batch": 4,
        "warm_up": 10,
        "colours": "none",
    }
    options = ["--recipe=distil", "--arch=segformer-b0", *make_tiny_options(**settings)]
    cli("train", dataset, "--out", tmp_path / "run", "--steps=80", *options)
    teacher_mask, student_mask = (
        read_raster(gmb.predict(extra, tmp_path / f"{index}.tif", model).path) > 0
        for index, model in enumerate(("greenspace-dino", tmp_path / "run"))
    )
    assert min(student_mask[teacher_mask].mean(), 1 - student_mask[~teacher_mask].mean()) > 0.6
    assert str(tmp_path) not in gmb.load_model(tmp_path / "run").card.origin.model_dump_json()


@pytest.mark.slow
def test_resume_rejects_changed_teacher(cli, dataset, tmp_path):
    teacher = tmp_path / "teacher.safetensors"
    gmb.save_model(gmb.build_model("segformer-b0"), teacher)
    cli("train", dataset, "--out", tmp_path / "run", "--steps=1", f"--set=teacher={teacher}", *TINY_TRAINING_OPTIONS)
    (tmp_path / "run/status.json").unlink()
    gmb.save_model(gmb.build_model("segformer-b0"), teacher, overwrite=True)
    cli("resume", tmp_path / "run", fails="teacher or the unlabelled imagery has changed")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        pytest.param("--labels=sand,water", "The teacher has the classes", marks=pytest.mark.network),
        ("--set=teacher=none --set=unlabelled=.", "needs a teacher"),
        ("--set=teacher=no.pth", "Failed to load"),
    ],
)
def test_incompatible_teacher_is_rejected(cli, dataset, tmp_path, option, message):
    cli("train", dataset, "--out", tmp_path / "run", "--recipe=distil", *option.split(), fails=message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("factor", [3, 1 / 6])
def test_image_with_outlier_pixel_size_is_rescaled(factor, tmp_path):
    root = write_labeled_dataset(tmp_path / "data")
    other = {"transform": UTM_PROFILE["transform"] @ Affine.scale(factor)}
    write_raster(root / "train/images/2.tif", make_image(128, 128), **other)
    write_raster(root / "train/labels/2.tif", np.eye(128, dtype=np.uint8), **other)
    ungeoreferenced = write_raster(tmp_path / "unplaced.tif", make_image(), crs=None, transform=None)
    recipe = TrainingConfig(arch="segformer-b0", teacher="greenspace-dino", unlabelled=str(ungeoreferenced))
    assert CropSampler(
        SegmentationDataset(root), recipe, recipe.resolve_architecture()
    ).pixel_size_range == pytest.approx((0.375, 1.5), rel=0.03)


@pytest.mark.slow
def test_time_estimate_counts_frozen_encoder_once_per_pooled_crop(tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_DINOV2", str(tmp_path))  # and needs none of its weights
    assert (
        min(measure_throughput(make_training_config("distil", {"arch": "gmbformer-dino", "crop": 64, "batch": 2}))) > 0
    )
    recipe = make_training_config("quick", {"arch": "gmbformer-dino", "pool": 100})
    assert Throughput(0, 0, 1).estimate_seconds(recipe, 7) == 100 * 256**2 + 7
