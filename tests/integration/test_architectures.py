"""Every model family has its published size, trains, and exports to OpenVINO."""

import numpy as np
import pytest
import torch
from transformers import ResNetConfig, ResNetForImageClassification, SwinConfig, SwinForImageClassification

import gmb
from gmb.evaluation.profiling import count_macs
from gmb.experiments.plans import StudyPlan
from gmb.models.checkpoint.serialization import to_checkpoint_key
from gmb.models.hub import DEFAULT_MODEL
from gmb.models.layers import one_hot_encode
from gmb.models.metadata import ModelCard
from gmb.storage.hashing import compute_short_digest
from gmb.training.config import make_training_config
from gmb.training.initialization import initialize_model
from gmb.training.losses import compute_segmentation_losses
from gmb.training.run_directory import RunConfig
from gmb.training.sampler import Batch
from gmb.training.trainer import Trainer
from tests.support.architectures import SMALL_ARCHITECTURES, mark_if_downloaded
from tests.support.factories import make_image, read_raster, write_raster


def build_meta_model(name, classes):
    with torch.device("meta"):
        return gmb.build_model(name, classes)


def initialize_small_model(name, start="random", **overrides):
    config = make_training_config("quick", {"arch": name, "device": "cpu", **overrides})
    card = ModelCard(architecture=config.resolve_architecture(), classes=("other", "green"))
    return initialize_model(card, start, 0), config


def make_batch():
    """Return four 64-pixel crops, labeled green where near-infrared exceeds red."""
    image = np.dstack(make_image(128, 128, band_count=4))
    crops = np.stack([crop for half in np.split(image, 2) for crop in np.split(half, 2, axis=1)])
    labels = (crops[..., 3] > crops[..., 0]).astype(np.uint8)
    return Batch.make_synthetic(np.ascontiguousarray(crops[..., :3]), labels)


@torch.no_grad()
def assert_export_matches_pytorch(checkpoint_path, directory):
    """Return the PyTorch probabilities of `make_image(128, 256)`, after comparing `gmb.predict` with them."""
    image = make_image(128, 256)
    model = gmb.load_model(checkpoint_path)
    expected = model(model.normalize_pixels(torch.from_numpy(np.dstack(image)[None]))).softmax(1)[0].numpy()
    scene = write_raster(directory / "scene.tif", image)
    gmb.predict(scene, directory / "map.tif", checkpoint_path, probabilities=directory / "p.tif", precision="float32")
    assert np.abs(read_raster(directory / "p.tif", None) - 100 * expected).max() < 1
    return expected


@pytest.mark.parametrize(
    ("name", "classes", "millions", "tolerance"),
    [
        ("gformer", 4, 57.36, 0.005),
        ("gformer-b4", 4, 62.33, 0.005),
        ("segformer-original-b4", 4, 63.99, 0.01),
        ("segformer-original-b5", 4, 84.60, 0.01),
        *(
            (name, 2, size, 0.03 * size)
            for name, size in (("swin-upernet", 120.12), ("mask2former", 44), ("deeplabv3", 65.74))
        ),
        ("deeplabv3plus", 4, 26.79, 0.3),
        ("unet", 4, 31.04, 0.01),
    ],
)
def test_parameter_count_matches_publication(name, classes, millions, tolerance):
    assert sum(parameter.numel() for parameter in build_meta_model(name, classes).parameters()) / 1e6 == pytest.approx(
        millions, abs=tolerance
    )


def test_multiply_accumulates_are_counted_as_in_the_paper():
    with torch.device("meta"):
        assert count_macs(build_meta_model("deeplabv3", 2)) / 1e9 == pytest.approx(269.81, rel=0.01)


@pytest.mark.parametrize("name", [mark_if_downloaded(name) for name in SMALL_ARCHITECTURES])
def test_training_step_updates_encoder_and_decoder(name):
    model, config = initialize_small_model(name, weight_decay=0)
    parameters = [next(model.encoder.parameters()), model.decoder.classify.weight]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    losses = Trainer(model, config, torch.device("cpu")).train_step(0, make_batch())
    assert np.isfinite(losses["loss"])
    for parameter, initial_value in zip(parameters, initial_values, strict=True):
        assert parameter.isfinite().all()
        assert not torch.equal(parameter, initial_value)


def test_exported_default_model_matches_pytorch(tmp_path):
    assert_export_matches_pytorch(DEFAULT_MODEL, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [mark_if_downloaded(name) for name in SMALL_ARCHITECTURES])
def test_small_model_overfits_crops_and_export_matches_pytorch(name, tmp_path):
    batch = make_batch()
    step_count = 100 if "mask2former" in name else 60
    learning_rate = 1e-3 if "mask2former" in name else 3e-3
    model, config = initialize_small_model(name, steps=step_count, warm_up=5, learning_rate=learning_rate)
    trainer = Trainer(model, config, torch.device("cpu"))
    for step in range(step_count):
        trainer.train_step(step, batch)
    checkpoint_path = tmp_path / "model.safetensors"
    gmb.save_model(model, checkpoint_path)
    model = gmb.load_model(checkpoint_path)
    with torch.no_grad():
        predicted = model(model.normalize_pixels(torch.from_numpy(batch.pixels))).argmax(1).numpy()
    majority_fraction = max(batch.labels.mean(), 1 - batch.labels.mean())
    assert np.mean(predicted == batch.labels) > max(0.85, majority_fraction + 0.1)

    expected = assert_export_matches_pytorch(checkpoint_path, tmp_path)
    odd_scene = write_raster(tmp_path / "odd.tif", make_image(101, 203))
    classes = read_raster(gmb.predict(odd_scene, tmp_path / "odd map.tif", checkpoint_path).path)
    assert np.mean(classes == expected.argmax(0)[:101, :203]) > 0.7


CHECKPOINT_KEY_DIGESTS = {
    "gmbformer-b0": "00e81b1e",
    "gmbformer-vote-b0": "8d92aa0d",
    "gmbformer-dino": "d692b35e",
    "gformer-b0": "cf32eb20",
    "gformer-memory-b0": "5bba7b09",
    "swin-upernet-small": "8a2e20b3",
    "mask2former-small": "2de0e994",
    "deeplabv3-small": "b81e7828",
    "deeplabv3plus-small": "bac621c2",
    "unet-small": "b690970a",
}


@pytest.mark.parametrize("name", SMALL_ARCHITECTURES)
def test_checkpoint_keys_are_stable(name):
    """If this fails after an upgrade, map the new names to the old in `gmb.models.checkpoint.serialization`."""
    assert (
        compute_short_digest(sorted(map(to_checkpoint_key, build_meta_model(name, 2).state_dict())))[:8]
        == CHECKPOINT_KEY_DIGESTS[name]
    )


def test_mask2former_has_no_gradient_at_ignored_pixels():
    decoder = initialize_small_model("mask2former-small")[0].decoder
    classes = torch.randn(2, 100, 3)
    masks = torch.randn(2, 100, 8, 8, requires_grad=True)
    decoder._predict_queries = lambda stages: [(classes, masks)]
    labels = torch.randint(2, (2, 32, 32), dtype=torch.uint8)
    labels[0, :13] = 255
    labels[1] = 255
    decoder.compute_loss([], labels).backward()
    assert masks.grad[0, :, 4:].any()
    assert not masks.grad[0, :, :4].any()
    assert not masks.grad[1].any()
    assert decoder.compute_loss([], torch.full_like(labels, 255)) == 0


def test_gformer_recipe_matches_paper():
    recipe = make_training_config("paper", {"arch": "gformer"})
    expected = {"optimiser": "sgd", "steps": 100_000, "batch": 32, "crop": 256, "weight_decay": 4e-5}
    assert recipe.model_dump(include=set(expected)) == expected
    rates = [recipe.learning_rate * recipe.get_learning_rate_factor(step) for step in (0, 40_000, 80_000, 99_999)]
    assert rates == pytest.approx([0.5, 0.002 + 0.498 * 0.5**0.9, 0.002, 0.002])
    logits = torch.randn(2, 4, 8, 8)
    labels = torch.randint(4, (2, 8, 8))
    weights = torch.tensor(recipe.get_class_weights(4))
    assert weights.tolist() == pytest.approx([3.894, 5.553, 3.829, 5.526])
    torch.testing.assert_close(
        compute_segmentation_losses(logits, one_hot_encode(labels, 4), weights)[0],
        torch.nn.functional.cross_entropy(logits, labels, weights),
    )


def test_paper_table_uses_family_optimizers_and_same_crops():
    request = RunConfig(
        dataset="", recipe_name="paper", recipe=make_training_config("paper", {"arch": "gmbformer-b4", "steps": 9})
    )
    configs = [
        variant.build_training_config(request) for variant in StudyPlan(name="gmbformer-table").build_variants(request)
    ]
    assert [(config.arch, config.optimiser) for config in configs][2:] == [
        ("swin-upernet", "adamw"),
        ("mask2former", "adamw"),
        ("deeplabv3", "sgd"),
    ]
    assert {(config.steps, config.crop) for config in configs} == {(9, 512)}
    with pytest.raises(gmb.GmbError, match="gformer-paper"):
        StudyPlan(name="gformer-table").build_variants(request)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["gmbformer-table", "gformer-table", "both-ideas"])
def test_study_plan_trains_at_small_size(plan, cli, dataset, tmp_path):
    options = ["--seeds=1", "--steps=1", "--set=crop=64", "--set=batch=2"]
    output = cli("ablate", dataset, "--out", tmp_path / "study", "--plan", plan, *options).out
    assert output.count("one seed gives no interval") == (3 if plan == "both-ideas" else 4)


def test_sgd_resumes_exactly(tmp_path):
    crops = Batch.make_synthetic(
        np.stack([np.dstack(make_image(64, 64))] * 2), np.eye(64, dtype=np.uint8)[None].repeat(2, 0)
    )
    uninterrupted, resumed = (
        Trainer(*initialize_small_model("unet-small", optimiser="sgd"), torch.device("cpu")) for _ in range(2)
    )
    uninterrupted.train_step(0, crops)
    uninterrupted.save_optimizer(tmp_path / "optimiser")
    resumed.model.load_state_dict(uninterrupted.model.state_dict())
    resumed.load_optimizer(tmp_path / "optimiser")
    for trainer in (uninterrupted, resumed):
        trainer.train_step(1, crops)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["deeplabv3-small", "swin-upernet-small"])
@pytest.mark.slow
def test_imagenet_weights_initialize_resnet_and_swin(name, tmp_path):
    classifier = (
        ResNetForImageClassification(
            ResNetConfig(embedding_size=16, hidden_sizes=[64, 128, 256, 512], depths=[1, 1, 2, 1])
        )
        if "deeplab" in name
        else SwinForImageClassification(SwinConfig(embed_dim=32, depths=[2] * 4, num_heads=[1, 2, 4, 8]))
    )
    classifier.save_pretrained(tmp_path)
    torch.testing.assert_close(
        initialize_small_model(name, str(tmp_path))[0].encoder.backbone.state_dict(), classifier.base_model.state_dict()
    )
    with pytest.raises(gmb.GmbError, match="Failed to load"):
        initialize_small_model("gformer-b0" if "deeplab" in name else "deeplabv3plus-small", str(tmp_path))
