"""Model comparisons: metrics, cached maps, class merges and caveats."""

import json
from pathlib import Path

import numpy as np
import pytest

import gmb
from gmb.classes import BINARY_CLASSES
from gmb.datasets.dataset import SegmentationDataset
from gmb.evaluation.comparison import compare_models
from gmb.evaluation.comparison_result import ComparisonResult
from gmb.evaluation.evaluate import evaluate_model
from gmb.evaluation.tables import build_confusion_table, build_metrics_table
from gmb.inference.backends.openvino import OpenVinoSession
from tests.support.factories import TINY_TRAINING_OPTIONS, write_labeled_dataset
from tests.support.stub_backend import StubBackend

STORED_COMPARISON_PATH = Path(__file__).with_name("comparison_format_1.json")


@pytest.mark.slow
def test_compare_matches_evaluate_and_reuses_maps(cli, tmp_path, monkeypatch):
    root = write_labeled_dataset(tmp_path / "data", size=600)
    command = ("compare", root, "--maps", tmp_path / "maps", "--split=train", "--json")
    result = json.loads(cli(*command).out)
    for model in result["models"]:
        evaluation = json.loads(cli("evaluate", root, "--model", model["name"], "--split=train", "--json").out)
        assert model["mIoU"] == evaluation["mIoU"]
        assert model["kappa"] == evaluation["kappa"]
        assert np.sum(model["confusion"]) == 2 * 600**2
    assert result["difference"] == pytest.approx(result["models"][0]["mIoU"] - result["models"][1]["mIoU"])
    assert result["resampled"] == {"unit": "blocks of 512 pixels", "count": 8}
    assert result["interval"][0] < result["difference"] < result["interval"][1]
    monkeypatch.delattr(OpenVinoSession, "__call__")
    assert json.loads(cli(*command).out) == result


def test_compare_models_matches_evaluate_model_and_reuses_maps(dataset, tmp_path):
    samples = SegmentationDataset(dataset)
    backend = StubBackend()
    backends = {"A": backend, "B": StubBackend("other digest")}
    result = compare_models(samples, "train", backends, tmp_path)
    assert result.models[0].miou == evaluate_model(samples, backend, "train").miou
    backend.inferred_shapes.clear()
    assert compare_models(samples, "train", backends, tmp_path) == result
    assert backend.inferred_shapes == []


def test_identical_models_have_no_difference(cli, dataset):
    result = json.loads(cli("compare", dataset, *["--model=greenspace-gmbformer"] * 2, "--json").out)
    assert result["difference"] == 0
    assert result["disagreement"] == 0
    assert result["models"][0]["wins"] == []
    assert result["interval"] is None
    assert "an interval needs 5" in result["verdict"]


def test_stored_comparison_serializes_to_the_same_json():
    text = STORED_COMPARISON_PATH.read_text()
    assert json.loads(ComparisonResult.model_validate_json(text).model_dump_json()) == json.loads(text)


def test_tables_contain_the_stored_values():
    values = json.loads(STORED_COMPARISON_PATH.read_text())
    comparison = ComparisonResult.model_validate(values)
    first, second = values["models"]
    expected = ["mIoU", first["mIoU"], second["mIoU"], values["difference"], *values["interval"]]
    assert list(build_metrics_table(comparison).rows[0].values()) == pytest.approx(expected)
    expected = [second["name"], "green space", *second["confusion"][1]]
    assert list(build_confusion_table(comparison).rows[-1].values()) == expected


@pytest.mark.slow
def test_different_classes_require_explicit_merges(cli, dataset, tmp_path):
    gmb.save_model(gmb.build_model("segformer-b0", 2), tmp_path / "two.safetensors")
    command = ("compare", dataset, "--model=greenspace-gmbformer", "--model", tmp_path / "two.safetensors")
    merge = "low vegetation=green space,tree=green space"
    cli(*command, fails=f'--merge "{merge}"')
    output = cli(*command, "--merge", merge, "--json")
    assert json.loads(output.out)["classes"] == list(BINARY_CLASSES)
    assert "does not record how it was trained" in output.err


@pytest.mark.slow
def test_compare_reports_recipe_differences_and_training_images(cli, dataset, tmp_path):
    for steps in (1, 2):
        cli("train", dataset, "--out", tmp_path / str(steps), f"--steps={steps}", *TINY_TRAINING_OPTIONS)
    stderr = cli("compare", dataset, "--model", tmp_path / "1", "--model", tmp_path / "2", "--split=train").err
    assert "The recipes differ: steps 1 and 2." in stderr
    assert stderr.count("was trained on at least 2 of these 2 images") == 2
