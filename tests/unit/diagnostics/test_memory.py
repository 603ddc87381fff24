"""Memory diagnostics, on banks with known properties."""

import json

import numpy as np
import pytest
import torch

import gmb
from gmb.diagnostics.attention_layers import build_slot_attention_layer, build_top_slot_layer
from gmb.diagnostics.memory_inspection import MemoryInspection, sample_probes
from gmb.diagnostics.memory_probe import DISABLED_MEMORY, MemoryAblation
from gmb.diagnostics.results import MemoryDiagnostics
from gmb.geo.scene import Scene
from gmb.models.memory.statistics import (
    compute_effective_slot_count,
    compute_mean_similarity,
    compute_normalized_entropy,
)
from gmb.progress import ignore_progress
from gmb.training.metrics_log import read_metric_curves
from tests.support.factories import make_image, write_raster
from tests.support.options import make_tiny_options


def inspect_memory(model, path):
    return MemoryInspection(model, list(sample_probes(model, Scene(path), 4, ignore_progress, resample=True)))


def get_verdicts(inspection):
    return [finding.verdict for finding in inspection.diagnostics.get_findings()]


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_image(band_count=4), band_names=("red", "green", "blue", "nir"))


@pytest.fixture
def selective_model():
    """A model whose memory is evenly written, selectively read, and affects the prediction."""
    model = gmb.load_model()
    model.memory.writes.fill_(3)
    return model


def test_statistics_match_hand_calculation():
    assert [
        compute_effective_slot_count(np.array(counts)) for counts in ([5, 5, 0, 0], [9, 0], [0, 0])
    ] == pytest.approx([2, 1, 0])
    assert compute_normalized_entropy(np.array([[0.25] * 4, [0.5, 0.5, 0, 0], [1, 0, 0, 0]])) == pytest.approx(
        [1, 0.5, 0]
    )
    assert compute_mean_similarity(np.array([[1, 0], [0, 1], [1, 0]])) == pytest.approx(1 / 3)


def test_diagnostics_distinguish_inert_from_effective_memory(scene, selective_model):
    inert_model = gmb.build_model("gmbformer-b0")
    for tensor in (inert_model.memory.query.weight, inert_model.memory.value.weight, inert_model.memory.writes):
        tensor.data.zero_()
    inspection = inspect_memory(inert_model, scene)
    assert get_verdicts(inspection) == ["No", "No", "No"]
    assert (
        len(
            np.unique(
                build_slot_attention_layer(inspection.probes[0], 3).render_rgba(None, 1)[0].reshape(-1, 4), axis=0
            )
        )
        == 1
    )
    assert not build_top_slot_layer(inspection.probes[0]).render_rgba(None, 1)[0][..., 3].any()
    assert get_verdicts(inspect_memory(selective_model, scene)) == ["Yes", "Yes", "Yes"]


def test_probe_predicts_like_model_without_modifying_it(scene, selective_model, tmp_path):
    before = selective_model.memory.bank.clone()
    (probe,) = inspect_memory(selective_model, scene).probes
    with torch.no_grad():
        expected = selective_model(selective_model.normalize_pixels(torch.from_numpy(np.dstack(make_image())[None])))[
            0
        ].argmax(0)
    np.testing.assert_array_equal(probe.predict_classes(), expected)
    np.testing.assert_array_equal(
        probe.predict_classes(MemoryAblation(removed_slots=tuple(range(64)))), probe.predict_classes(DISABLED_MEMORY)
    )
    top_slot = int(probe.attention.mean(axis=(0, 1)).argmax())
    assert (probe.predict_classes(MemoryAblation(removed_slots=(top_slot,))) != probe.predict_classes()).any()
    assert torch.equal(selective_model.memory.bank, before)


def test_slot_summary_shows_source_cell(scene):
    model = gmb.load_model()
    (probe,) = inspect_memory(model, scene).probes
    ndvi = probe.downsample_to_cells(probe.image_data.spectral_index)
    model.memory.bank[:2] = torch.from_numpy(probe.features[[ndvi.argmax(), ndvi.argmin()]])
    green, bare, *_ = inspect_memory(model, scene).slot_summaries
    np.testing.assert_array_equal(green.crops[0], probe.crop_cell(int(ndvi.argmax())))
    np.testing.assert_array_equal(green.class_votes, model.memory.class_mix[0])
    assert green.mean_ndvi > bare.mean_ndvi + 0.2
    assert green.class_fractions[0] < bare.class_fractions[0]


def test_diagnostics_json_round_trips_in_order():
    stored = {
        "model": "gmbformer-b0",
        "split": "val",
        "slots": 64,
        "writes": 900,
        "effective_slots_written": 3.5,
        "effective_slots_read": 2.0,
        "attention_entropy": 0.9,
        "mIoU": 80.5,
        "mIoU_memory_off": 80.25,
        "mIoU_random_bank": 80.0,
        "pixels_changed_memory_off": 0.2,
        "pixels_changed_random_bank": 0.1,
    }
    diagnostics = MemoryDiagnostics.model_validate(stored)
    assert json.dumps(diagnostics.model_dump()) == json.dumps(stored)
    assert [finding.verdict for finding in diagnostics.get_findings()] == ["Unevenly", "A little", "Hardly"]


@pytest.mark.slow
def test_memory_command_miou_matches_evaluate(cli, dataset, tmp_path, selective_model):
    gmb.save_model(selective_model, tmp_path / "on.safetensors")
    selective_model.memory.strength.data.zero_()
    gmb.save_model(selective_model, tmp_path / "off.safetensors")
    diagnostics = json.loads(cli("memory", dataset, "--model", tmp_path / "on.safetensors", "--json").out)
    for key, name in (("mIoU", "on"), ("mIoU_memory_off", "off")):
        evaluation = cli(
            "evaluate", dataset, "--model", tmp_path / f"{name}.safetensors", "--precision=float32", "--json"
        )
        assert diagnostics[key] == pytest.approx(json.loads(evaluation.out)["mIoU"], abs=0.02)
    assert len({diagnostics["mIoU"], diagnostics["mIoU_memory_off"], diagnostics["mIoU_random_bank"]}) == 3
    assert diagnostics["slots"] == 64
    assert diagnostics["effective_slots_written"] == pytest.approx(64)


@pytest.mark.slow
def test_checkpoint_without_write_counts_reports_read_statistics(cli, dataset, reference):
    output = cli("memory", dataset, "--model", reference / "gmbformer_tiny.pth").out
    assert "written? Unknown" in output
    assert "entropy is 0." in output


def test_model_without_memory_is_rejected(cli, dataset):
    cli("memory", dataset, "--model=greenspace-segformer", fails="has no memory")


@pytest.mark.slow
def test_run_logs_memory_metrics(cli, dataset, tmp_path):
    cli("train", dataset, "--out", tmp_path / "run", "--steps=4", *make_tiny_options(gate="open", validate_every=2))
    curves = read_metric_curves(tmp_path / "run/metrics.jsonl")
    assert curves["slots_read"][0] == curves["attention_entropy"][0] == [2, 4]
    assert curves["slots_written"][1][-1] == pytest.approx(
        compute_effective_slot_count(gmb.load_model(tmp_path / "run/latest.safetensors").memory.writes.numpy())
    )
