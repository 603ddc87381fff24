"""The voting memory, and the memory settings that the paper does not specify."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import gmb
from gmb.datasets.dataset import SegmentationDataset
from gmb.models.layers import one_hot_encode
from gmb.models.memory.prototype import PrototypeMemory
from gmb.models.memory.statistics import compute_effective_slot_count
from gmb.models.memory.voting import VotingMemory
from gmb.models.registry import VOTING_MEMORY_CONFIG, MemoryConfig
from gmb.training.config import TrainingConfig
from gmb.training.sampler import CropSampler
from tests.support.factories import TINY_TRAINING_OPTIONS, make_image, write_raster

CLUSTER_CENTERS = torch.eye(16)[:3] * 4


def make_batch(*, ignored=False):
    """Return nearly parallel features in three clusters, one per class. Only class 2 passes the gate."""
    labels = torch.randint(3, (4, 8, 8))
    features = (CLUSTER_CENTERS[labels] + 10 + 0.3 * torch.randn(4, 8, 8, 16)).permute(0, 3, 1, 2)
    return features, (labels == 2).float(), one_hot_encode(labels + 255 * ignored, 3)


def make_written_memory(steps=60, **overrides):
    torch.manual_seed(0)
    memory = VotingMemory(16, VOTING_MEMORY_CONFIG.model_copy(update={"slots": 16} | overrides), 3)
    for _ in range(steps):
        memory.write_slots(*make_batch())
    return memory


def test_slots_fill_evenly_and_vote_for_their_class():
    memory = make_written_memory(300)
    features, _, labels = make_batch()
    assert compute_effective_slot_count(memory.writes.numpy()) > 12
    assert torch.equal(memory.compute_votes(features).argmax(1), labels.argmax(1))


def test_quarter_of_slots_is_reserved_for_cells_that_pass_gate():
    assert make_written_memory().class_mix[:4, 2].min() > 0.99
    assert make_written_memory(gate="open").class_mix[:4, 2].min() < 0.5
    strict = make_written_memory(threshold=2)
    assert not strict.writes[:4].any()
    assert strict.writes[4:].all()


def test_bank_is_unchanged_by_ignored_cells_nan_index_or_shut_gate():
    memory = make_written_memory(steps=0)
    before = memory.bank.clone()
    memory.write_slots(*make_batch(ignored=True))
    features, index, labels = make_batch()
    memory.write_slots(features, index * torch.nan, labels)
    for untouched in (memory, make_written_memory(gate="shut")):
        assert torch.equal(untouched.bank, before)
        assert not untouched.writes.any()


def test_training_without_labels_raises():
    with pytest.raises(gmb.GmbError, match="labels"):
        gmb.build_model("gmbformer-vote-b0").train()(torch.zeros(2, 3, 64, 64), torch.ones(2))


def test_voting_bank_grows_to_cluster_count():
    memory = make_written_memory(gate="open", grow_below=0.5)
    assert memory.active_slot_mask.sum() == 3
    assert not memory.compute_attention(make_batch()[0])[..., ~memory.active_slot_mask].any()


def test_prototype_bank_grows_up_to_slot_limit():
    crops = torch.eye(8)[[0, 0, 1, 0, 2, 3]][:, :, None, None]
    memory = PrototypeMemory(8, MemoryConfig(slots=3, grow_below=0.5), class_count=2)
    assert memory.write_slots(crops[:4], torch.ones(4)) == [0, 0, 1, 0]
    assert not memory.compute_attention(crops)[..., 2].any()
    assert memory.write_slots(crops[4:], torch.ones(2))[0] == 2
    torch.testing.assert_close(memory.bank[1:], normalize(torch.eye(8)[1:3]), atol=0.02, rtol=0)


@pytest.mark.parametrize("arch", ["gmbformer-b0", "gmbformer-vote-b0"])
@pytest.mark.slow
def test_growing_memory_at_three_stages_trains_and_is_diagnosed(arch, cli, dataset, tmp_path):
    overrides = ["--set=extra_stages=4+2", "--set=grow_below=0.3", "--set=gate=open"]
    output = cli(
        "train", dataset, "--arch", arch, "--out", tmp_path / "run", "--steps=3", *TINY_TRAINING_OPTIONS, *overrides
    ).out
    assert "grow_below 0.3, extra_stages 2+4" in output
    model = gmb.load_model(tmp_path / "run")
    assert set(model.memories_by_stage) == {1, 2, 3}
    for memory in model.memories_by_stage.values():
        assert memory.writes.any()
    diagnostics = json.loads(cli("memory", dataset, "--model", tmp_path / "run", "--json").out)
    assert 1 <= diagnostics["slots"] == model.memory.active_slot_mask.sum() <= 6


def write_constant_band_dataset(root, nir, names=("red", "green", "blue", "nir", "SWIR 1")):
    bands = np.concatenate([make_image(64, 64), np.stack([nir, np.full_like(nir, 150)])])
    bands[:2] = np.array([40, 60])[:, None, None]
    for split in ("train", "val"):
        write_raster(root / split / "images/0.tif", bands, band_names=names)
        write_raster(root / split / "labels/0.tif", np.eye(64, dtype=np.uint8))
    return SegmentationDataset(root)


def sample_gate_index(dataset, **settings):
    config = TrainingConfig(crop=64, smallest_scale=1, largest_scale=1, **settings)
    return (
        CropSampler(dataset, config, config.resolve_architecture(dataset.spectral_indices)).sample_crop(0, 0).gate_index
    )


@pytest.mark.parametrize(("gate", "expected"), [("ndvi", 60 / 140), ("ndwi", -40 / 160), ("ndbi", 50 / 250)])
def test_gate_index_uses_matching_bands(gate, expected, tmp_path):
    dataset = write_constant_band_dataset(tmp_path, np.full((64, 64), 100, np.uint8))
    np.testing.assert_allclose(sample_gate_index(dataset, gate=gate), expected, atol=1e-6)


def test_downsampled_gate_index_loses_small_tree_and_keeps_mean(tmp_path):
    nir = np.full((64, 64), 40, np.uint8)
    nir[28:36, 28:36] = 160  # 4 m wide, with an NDVI of 0.6
    dataset = write_constant_band_dataset(tmp_path, nir)
    sharp = sample_gate_index(dataset)
    coarse = sample_gate_index(dataset, gate_pixel_size=10)
    assert sharp.max() == pytest.approx(0.6)
    assert coarse.max() < 0.2
    assert coarse.mean() == pytest.approx(sharp.mean(), rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set=gate=ndbi"], "swir and nir"),
        (["--set=extra_stages=5"], "extra_stages"),
        (["--arch=gmbformer-dino", "--set=extra_stages=4"], "only 3 stages"),
        (["--arch=segformer-b0", "--set=slots=8"], "has none"),
    ],
)
def test_invalid_memory_setting_is_rejected(cli, dataset, tmp_path, options, message):
    cli("train", dataset, "--out", tmp_path / "run", *options, fails=message)
    assert not (tmp_path / "run").exists()
