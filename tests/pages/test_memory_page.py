"""The Memory page."""

import pytest

import gmb
from gmb.correction.annotations import PointAnnotation
from gmb.correction.corrector import FewShotCorrector
from gmb.geo.scene import Scene
from gmb.progress import ignore_progress
from gmb.workspace.dataset_service import open_dataset
from gmb.workspace.memory_service import build_slot_table, inspect_memory
from tests.support.app_actions import click_button, get_chart_traces, get_page_text, set_widgets


def test_memory_page_shows_findings_charts_and_layers(open_page, dataset_entry):
    page = open_page("memory")
    assert "Is it read selectively?" in get_page_text(page)
    assert "measured on 1 patch." in get_page_text(page)
    assert "Its mIoU goes from" in get_page_text(page)
    assert len(get_chart_traces(page)["Cosine between slots"][0]["z"]) == 64
    for layer in ("Strongest slot", "Entropy", "What changes", "Changed map"):
        set_widgets(page, {"Layer": layer})


@pytest.mark.slow
def test_split_metrics_replace_patch_findings(open_page, workspace, dataset_entry, cli):
    page = open_page("memory")
    click_button(page, "Score the memory on all of val")
    (job,) = workspace.queue.list_jobs()
    cli(*job.job_spec.command)
    assert "mIoU on all of val: as it is" in get_page_text(page.run())
    assert "measured on all of val." in get_page_text(page)


def test_corrected_model_shows_its_annotations(open_page, workspace, dataset, dataset_entry):
    with Scene(dataset / "val" / "images" / "2.tif") as scene:
        model = FewShotCorrector(gmb.load_model(), scene).build_corrected_model([PointAnnotation(60, 60, 2)])
    workspace.set_selection("Model", workspace.add_model(model, "corrected").id)
    assert any("<b>Taught 1</b> · tree" in element.proto.body for element in open_page("memory").get("html"))


def test_model_without_memory_shows_explanation(open_page, workspace):
    workspace.set_selection("Model", "greenspace-segformer")
    assert "which has no memory" in get_page_text(open_page("memory"))


def test_slot_table_percentages_sum_to_100(workspace, dataset_entry):
    model_entry = workspace.load_model_entries()["greenspace-gmbformer"]
    dataset = open_dataset(workspace, dataset_entry)
    rows = build_slot_table(inspect_memory(workspace, model_entry, dataset, ignore_progress, resample=True)).rows
    assert [row["slot"] for row in rows] == list(range(64))
    assert round(sum(row["% of reads"] for row in rows)) == 100
    assert {round(row["% background"] + row["% low vegetation"] + row["% tree"]) for row in rows} == {100}
