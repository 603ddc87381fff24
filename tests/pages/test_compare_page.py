"""The Compare page."""

import json

import pytest

from gmb.jobs.queue import JobStatus
from gmb.storage.process_state import ExecutionState
from tests.support.app_actions import click_button, get_chart_traces, get_page_text, get_widget, set_widgets
from tests.support.stub_backend import StubBackend


def test_identical_predictions_of_scene_have_no_disagreement(open_page, monkeypatch):
    monkeypatch.setattr("gmb.workspace.model_service.open_backend", lambda *arguments: StubBackend())
    page = open_page("compare")
    assert page.metric[0].value == "0.0%"
    assert get_widget(page, "View").options == ["Side by side", "Swipe", "Disagreement"]
    set_widgets(page, {"View": "Disagreement"})
    assert any("they disagree" in element.proto.body for element in page.get("html"))


@pytest.mark.slow
def test_dataset_comparison_shows_result_of_its_job(open_page, workspace, dataset_entry, cli):
    page = open_page("compare")
    assert get_widget(page, "Split").options == ["val", "train", "all"]
    click_button(page, "Map and score with both")
    (job,) = workspace.queue.list_jobs()
    cli(*job.job_spec.command)
    (result_path,) = workspace.comparisons_directory.glob("*.json")
    models = json.loads(result_path.read_bytes())["models"]
    assert not page.run().exception
    assert page.metric.values == [f"{model['mIoU']:.2f}" for model in models]
    assert len(get_chart_traces(page)) == 2
    for view in ("Errors", "Labels", "Disagreement"):
        set_widgets(page, {"View": view})
    next(button for button in page.button if str(button.key).startswith("win-")).click().run()
    assert page.session_state["session"].focused_patch.image_index == 0

    result_path.write_text("{}")
    assert not page.run().metric


@pytest.mark.parametrize(("error_code", "is_offered"), [("PixelSizeError", True), ("SceneError", False)])
def test_error_code_decides_whether_resampling_can_be_disabled(
    open_page, workspace, dataset_entry, error_code, is_offered
):
    page = open_page("compare")
    click_button(page, "Map and score with both")
    (job,) = workspace.queue.list_jobs()
    status = JobStatus(state=ExecutionState.FAILED, error="Pass --no-resample.", error_code=error_code)
    status.to_file(job.directory / "standing.json")
    labels = [button.label for button in page.run().button]
    assert ("Map it without resampling" in labels) == is_offered


def test_link_to_unknown_study_shows_error(open_page, dataset_entry):
    assert "no finished study with two variants named 'removed'" in get_page_text(open_page("compare", study="removed"))
