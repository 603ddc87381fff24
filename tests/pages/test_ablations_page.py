"""The Ablations page."""

import pytest

from gmb.training.preflight import sample_gate_scores
from gmb.workspace import dataset_service
from gmb.workspace.run_service import list_studies
from tests.support.app_actions import click_button, get_chart_traces, get_page_text, get_widget, set_widgets


@pytest.fixture(autouse=True)
def sample_few_gate_scores(monkeypatch):
    monkeypatch.setattr(dataset_service, "sample_gate_scores", lambda *arguments: sample_gate_scores(*arguments, 4))


def test_grid_study_is_previewed_and_queued(open_page, workspace, dataset_entry):
    page = open_page("ablations")
    assert len(page.dataframe[0].value) == 11
    set_widgets(page, {"Variants": "grid", "Seeds": 2})
    assert page.dataframe[0].value["variant"].tolist() == ["slots=64", "slots=32"]
    click_button(page, "Launch 4 runs")
    (study,) = list_studies(workspace)
    assert list(workspace.queue.get_active_jobs()) == [study.directory]
    assert "4 runs: 4 to do." in get_page_text(page)
    assert not page.get("page_link")


@pytest.mark.parametrize(
    ("template_name", "steps", "learning_rate", "start"),
    [("b4-pair-short", 400, 3e-4, "random"), ("b4-pair-paper", 320_000, 6e-5, "imagenet")],
)
def test_b4_pair_template_queues_two_runs_with_one_recipe(
    open_page, workspace, dataset_entry, template_name, steps, learning_rate, start
):
    click_button(open_page("ablations", template=template_name), "Launch 2 runs")
    (study,) = list_studies(workspace)
    assert study.directory.name == template_name
    baseline, variant = study.load_config().build_training_configs()
    assert variant.arch == "gmbformer-b4"
    assert variant.steps == steps
    assert variant.learning_rate == learning_rate
    assert variant.start == start
    assert baseline == variant.model_copy(update={"arch": "segformer-b4"})


@pytest.mark.slow
def test_finished_pair_from_architecture_grid_opens_on_compare_page(open_page, workspace, dataset, cli):
    """Version 0.1.0 stored a B4 pair as such a grid, with its name in the selection `Pair`."""
    settings = [f"--set={setting}" for setting in ("steps=1", "batch=2", "crop=64", "decoder_width=16")]
    grid = "--grid=arch=segformer-b0,gmbformer-b0"
    cli("ablate", dataset, grid, "--seeds=1", *settings, "--out", workspace.studies_directory / "pair")
    workspace.set_selection("Pair", "pair")
    page = open_page("ablations")
    assert "2 runs: 2 finished." in get_page_text(page)
    assert [len(trace["x"]) for trace in get_chart_traces(page)["mIoU on val"]] == [2, 2]
    (link,) = page.get("page_link")
    assert link.proto.query_string == "study=pair"

    page = open_page("compare", study="pair")
    model_entries = workspace.load_model_entries()
    assert "gmbformer-b0" in model_entries[get_widget(page, "Model A").value].name
    assert "segformer-b0" in model_entries[get_widget(page, "Model B").value].name
    click_button(page, "Map and score with both")
    (job,) = workspace.queue.list_jobs()
    assert job.job_spec.command[:2] == ("compare", str(dataset))
