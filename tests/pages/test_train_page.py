"""The Train page."""

import pytest

from gmb.training.config import make_training_config
from gmb.training.preflight import sample_gate_scores, validate_run
from gmb.training.throughput import Throughput
from gmb.workspace import dataset_service, run_service
from tests.support.app_actions import click_button, get_chart_traces, get_page_text, get_widget, set_widgets
from tests.support.factories import make_upload


@pytest.fixture(autouse=True)
def sample_few_gate_scores(monkeypatch):
    monkeypatch.setattr(dataset_service, "sample_gate_scores", lambda *arguments: sample_gate_scores(*arguments, 4))


def test_launch_queues_run_that_can_be_cloned(open_page, workspace, dataset_entry):
    page = open_page("train")
    assert "Mean NDVI in training crops" in get_chart_traces(page)
    set_widgets(page, {"Steps": "7", "Name": "first run"})
    click_button(page, "Launch")
    (summary,) = run_service.list_runs(workspace)
    assert summary.name == "first-run"
    assert summary.run.read_config().dataset == str(dataset_entry.source_paths[0])
    assert "[queued] gmbformer-b0 · step 0 of 7" in get_page_text(page)
    click_button(page, "Clone")
    assert get_widget(page, "Steps").value == "7"


def test_invalid_setting_shows_error_and_keeps_name(open_page, dataset_entry):
    page = open_page("train")
    set_widgets(page, {"Crop": "100", "Name": "typed"})
    assert "multiple of 32" in get_page_text(page)
    assert "Launch" not in [button.label for button in page.button]
    assert get_widget(page, "Name").value == "typed"


def test_time_is_measured_once_and_only_on_request(open_page, dataset_entry, monkeypatch):
    timed_configs = []

    def measure_throughput(config):
        timed_configs.append(config)
        return Throughput(training_seconds_per_pixel=1 / (8 * 256**2), validation_seconds_per_pixel=0)  # 1 s per step

    monkeypatch.setattr(run_service, "measure_throughput", measure_throughput)
    page = open_page("train")
    set_widgets(page, {"Steps": "600"})
    assert timed_configs == []
    click_button(page, "Estimate the time")
    assert "About **10 min**" in get_page_text(page)
    set_widgets(page, {"Steps": "1200"})
    click_button(page, "Estimate the time")
    assert "About **20 min**" in get_page_text(page)
    assert len(timed_configs) == 1


def test_imported_curves_are_charted(open_page, workspace, tmp_path):
    path = tmp_path / "scalars.json"
    path.write_text('{"loss": 0.9, "step": 10}\n{"loss": 0.5, "step": 20}\n{"mIoU": 61.5, "step": 20}\n')
    run_service.import_metrics_log(workspace, make_upload(path), "imported")
    page = open_page("train")
    assert get_chart_traces(page)["Loss"][0]["y"] == [0.9, 0.5]
    assert "Clone" not in [button.label for button in page.button]
    set_widgets(page, {"View": "All runs"})
    assert page.dataframe[0].value["best mIoU on val"].tolist() == [61.5]


def test_gate_preview_matches_run_and_is_shared_across_optimizer_settings(workspace, dataset_entry):
    dataset = dataset_service.open_dataset(workspace, dataset_entry)

    def preview_gate(**overrides):
        config = make_training_config("quick", {"steps": 1, "batch": 4, "crop": 64, "threshold": 0.1} | overrides)
        return config, dataset_service.get_gate_preview(workspace, dataset, config)

    config, preview = preview_gate()
    run = validate_run(run_service.build_run_config(dataset_entry, "quick", config))
    assert preview.pass_rate == run.gate_pass_rate
    assert preview_gate(learning_rate=0.1, slots=8)[1].scores is preview.scores
    assert preview_gate(seed=1)[1].scores.tolist() != preview.scores.tolist()
    assert preview_gate(arch="segformer-b0")[1] is None
