"""The models against outputs recorded from the GMBFormer authors' release."""

import json
import math

import numpy as np
import pytest
import torch

import gmb
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix
from gmb.models.layers import one_hot_encode
from gmb.models.memory.prototype import PrototypeMemory
from gmb.models.registry import MemoryConfig
from gmb.training.losses import compute_segmentation_losses


@pytest.fixture(scope="module")
def expected(reference):
    return np.load(reference / "expected.npz")


def normalize_input(model, pixels):
    return model.normalize_pixels(torch.from_numpy(pixels[None, ..., : model.card.architecture.input_channel_count]))


@pytest.mark.parametrize("name", ["gmbformer", "segformer", "segformer_rgba"])
@pytest.mark.parametrize("image", "abc")
def test_logits_match_the_release(reference, expected, name, image):
    model = gmb.load_model(reference / f"{name}_tiny.pth")
    images = normalize_input(model, expected[f"input_{image}"])
    with torch.no_grad():
        coarse = model.forward_inference(images)[0]
        full = model(images)[0]
    np.testing.assert_allclose(coarse, expected[f"{name}_head_logits_{image}"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(full, expected[f"{name}_logits_{image}"], atol=1e-4, rtol=0)


@torch.no_grad()
def test_memory_reads_as_in_the_release(reference, expected):
    model = gmb.load_model(reference / "gmbformer_tiny.pth")
    features = model.encoder(normalize_input(model, expected["input_a"]))[2]
    attention = model.memory.compute_attention(features)[0].transpose(0, 1)
    np.testing.assert_allclose(features[0], expected["gmbformer_stage3_a"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(attention, expected["gmbformer_memory_attention_a"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(model.memory(features)[0], expected["gmbformer_stage3_enhanced_a"], atol=1e-4, rtol=0)


def test_memory_writes_the_same_slots_in_the_same_order(reference):
    recorded = np.load(reference / "memory_write.npz")
    memory = PrototypeMemory(40, MemoryConfig(slots=16, momentum=0.99, threshold=0.2), class_count=2)
    memory.bank.copy_(torch.from_numpy(recorded["bank_before"]))
    for step, (features, stored_ndvi) in enumerate(zip(recorded["features"], recorded["ndvi"], strict=True)):
        slots = memory.write_slots(torch.from_numpy(features), torch.from_numpy(stored_ndvi * 2 - 1))
        assert slots == recorded["slots"][step].tolist()
        np.testing.assert_allclose(memory.bank, recorded["bank_after_step"][step], atol=1e-6)
    assert memory.writes.sum() == (recorded["slots"] >= 0).sum()


def test_settings_come_from_the_checkpoints_config(reference):
    card = gmb.load_model(reference / "gmbformer_tiny.pth").card
    assert card.classes == ("background", "low_vegetation", "tree")
    assert card.architecture.memory == MemoryConfig(slots=16, heads=4, momentum=0.95, threshold=0.1)


@pytest.mark.parametrize(("name", "count"), [("gmbformer-b4", 61_882_691), ("segformer-b4", 61_370_050)])
def test_b4_has_the_published_number_of_parameters(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in gmb.build_model(name, classes=2).parameters()) == count


@pytest.mark.parametrize("name", ["gmbformer", "segformer"])
@pytest.mark.slow
def test_full_size_checkpoint_of_the_release_loads(reference, tmp_path, name):
    shapes = json.loads((reference / f"{name}_b4_keys.json").read_text())
    head = "SegformerGMBHead" if name == "gmbformer" else "SegformerHead"
    config = (
        "model = dict(backbone=dict(type='MixVisionTransformer', num_heads=[1, 2, 5, 8]),"
        f"decode_head=dict(type='{head}'), data_preprocessor=dict(mean=[1, 2, 3], std=[4, 5, 6]))"
    )
    state = {key: torch.ones(()).expand(shape) for key, shape in shapes.items()}
    torch.save({"meta": {"cfg": config}, "state_dict": state}, tmp_path / "b4.pth")
    model = gmb.load_model(tmp_path / "b4.pth")
    assert model.card.architecture.name == f"{name}-b4"
    loaded = sum(tensor.numel() for key, tensor in model.state_dict().items() if key != "memory.writes")
    assert loaded == sum(math.prod(shape) for shape in shapes.values())


def test_losses_match_the_release_where_nothing_is_ignored(reference):
    recorded = np.load(reference / "loss.npz")
    logits = torch.from_numpy(recorded["clean_logits"]).requires_grad_()
    cross_entropy, dice = compute_segmentation_losses(
        logits, one_hot_encode(torch.from_numpy(recorded["clean_labels"]), logits.shape[1])
    )
    (cross_entropy + 0.5 * dice).backward()
    assert cross_entropy.item() == pytest.approx(recorded["clean_ce"], abs=1e-6)
    assert 0.5 * dice.item() == pytest.approx(recorded["clean_dice"], abs=1e-6)
    np.testing.assert_allclose(logits.grad, recorded["clean_grad"], atol=1e-7)


@pytest.mark.parametrize("case", ["three", "two", "all_ignored"])
def test_ignored_pixels_affect_neither_loss(reference, case):
    recorded = np.load(reference / "loss.npz")
    logits = torch.from_numpy(recorded[f"{case}_logits"]).requires_grad_()
    labels = torch.from_numpy(recorded[f"{case}_labels"])
    cross_entropy, dice = compute_segmentation_losses(logits, one_hot_encode(labels, logits.shape[1]))
    (cross_entropy + dice).backward()
    assert not logits.grad.permute(0, 2, 3, 1)[labels == 255].any()
    # The release divides by all pixels, and gmb by the labeled pixels.
    assert cross_entropy.item() * (labels != 255).float().mean() == pytest.approx(recorded[f"{case}_ce"], abs=1e-6)
    assert dice.isfinite()


@pytest.mark.parametrize("case", ["plain", "absent"])
def test_metrics_match_the_release(reference, case):
    recorded = np.load(reference / "metrics.npz")
    count = int(recorded[f"{case}_num_classes"])
    matrix = compute_confusion_matrix(recorded[f"{case}_labels"], recorded[f"{case}_predictions"], count)
    metrics = SegmentationMetrics.from_confusion_matrix(matrix, list(map(str, range(count)))).model_dump()
    assert metrics["aAcc"] == pytest.approx(recorded[f"{case}_aAcc"], abs=0.0051)
    for name in ("IoU", "Acc", "Dice", "Fscore", "Precision", "Recall"):
        assert metrics[f"m{name}"] == pytest.approx(recorded[f"{case}_m{name}"], abs=0.0051)
        per_class = np.array([class_metrics[name] for class_metrics in metrics["classes"].values()], float)
        np.testing.assert_allclose(per_class / 100, recorded[f"{case}_class_{name}"], atol=1e-6)
