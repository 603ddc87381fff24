"""The Train and Ablations pages, across a restart of the server."""

import csv
from itertools import chain

import psutil
import pytest
from playwright.sync_api import expect

from gmb.workspace.run_service import list_runs, list_studies
from tests.support.browser import locate_loaded_tiles
from tests.support.factories import wait_until
from tests.support.page_actions import (
    click_button,
    fill_input,
    get_chart_x_values,
    locate_selectbox,
    open_page,
    select_option,
    select_segment,
    serve_workspace,
    submit_add_dialog,
    wait_for_rerun,
)

pytestmark = pytest.mark.slow


def fill_small_config(page, steps):
    fill_input(page, "Steps", steps)
    page.get_by_text("All settings").click()
    for label, value in {"Crop": 64, "Batch": 2, "Decoder width": 16, "Threads": 1}.items():
        fill_input(page, label, value)


def get_last_step(page):
    return max(chain.from_iterable(get_chart_x_values(page, "Loss")), default=0)


def find_job_process(workspace):
    (job,) = workspace.queue.get_active_jobs().values()
    return next(
        process for process in psutil.process_iter(["cmdline"]) if str(job.directory) in (process.info["cmdline"] or ())
    )


def locate_state_badge(page):
    return page.locator(".stMarkdownBadge").first


def test_run_launches_stops_resumes_and_opens_on_map(page, workspace):
    with serve_workspace(page, workspace) as dashboard_url:
        page.goto(dashboard_url.replace("/?", "/train?"))
        expect(page.get_by_text("labels are derived from NDVI")).to_be_visible()
        fill_small_config(page, 250)
        click_button(page, "Estimate the time")
        expect(page.get_by_text("going by a few steps on this machine")).to_be_visible()
        fill_input(page, "Name", "first run")
        click_button(page, "Launch")
        first_step = wait_until(lambda: get_last_step(page))
        chart = page.locator(".gmb-chart").first
        area = chart.bounding_box()
        page.mouse.move(area["x"] + 120, area["y"] + 70)
        page.mouse.down()
        page.mouse.move(area["x"] + 250, area["y"] + 140, steps=4)
        page.mouse.up()
        wait_until(lambda: chart.evaluate("chart => !chart.layout.xaxis.autorange"))
        zoomed_range = chart.evaluate("chart => chart.layout.xaxis.range")
        step_at_zoom = get_last_step(page)
        wait_until(lambda: get_last_step(page) > step_at_zoom >= first_step)
        assert chart.evaluate("chart => chart.layout.xaxis.range") == zoomed_range
        for title in ("Learning rate", "Gate", "admitted", "Slots"):
            assert get_chart_x_values(page, title), title
        run = find_job_process(workspace)
        run.suspend()  # otherwise the run would finish before the next server starts

    with serve_workspace(page, workspace) as dashboard_url:
        try:
            page.goto(dashboard_url.replace("/?", "/train?"))
            expect(locate_state_badge(page)).to_have_text("running")
            click_button(page, "Stop")
        finally:
            run.resume()
        expect(locate_state_badge(page)).to_have_text("stopped")
        assert 0 < list_runs(workspace)[0].step < 250
        click_button(page, "Resume")
        expect(locate_state_badge(page)).to_have_text("finished", timeout=600_000)
        expect(page.get_by_text("Predicted at step 250")).to_be_visible()
        assert get_chart_x_values(page, "Validation mIoU") == [[50, 100, 150, 200, 250]]
        page.get_by_role("link", name="Map with it").click()
        expect(locate_selectbox(page, "Model")).to_have_value("Run first-run")
        expect(locate_loaded_tiles(page, "results").first).to_be_visible()
        expect(page.locator(".gmb-legend")).to_contain_text("green space")

        open_page(page, "Train")
        click_button(page, "Clone")
        expect(page.get_by_label("Steps", exact=True).and_(page.locator("input"))).to_have_value("250")
        select_segment(page, "Runs")
        click_button(page, "Delete")
        click_button(page, "Yes, delete it")
        wait_until(lambda: not list_runs(workspace))


def test_mmsegmentation_curves_are_imported_and_overlaid(page, workspace, reference):
    with serve_workspace(page, workspace) as dashboard_url:
        page.goto(dashboard_url.replace("/?", "/train?"))
        for name in ("imported", "again"):
            select_segment(page, "Import curves")
            page.locator("input[type=file]").set_input_files(reference / "scalars.json")
            expect(page.get_by_role("button", name="Import", exact=True)).to_be_enabled()
            fill_input(page, "Name", name)
            page.get_by_role("button", name="Import", exact=True).click()
            wait_until(lambda: get_chart_x_values(page, "Validation mIoU") == [[20, 40, 60]])
        page.get_by_test_id("stMultiSelect").locator("input").click()
        page.get_by_role("option", name="imported").click()
        wait_until(lambda: len(get_chart_x_values(page, "Validation mIoU")) == 2)


def test_study_launches_stops_resumes_and_exports(page, workspace, dataset):
    with serve_workspace(page, workspace) as dashboard_url:
        page.goto(dashboard_url.replace("/?", "/ablations?"))
        submit_add_dialog(page, "dataset", path=dataset)
        expect(locate_selectbox(page, "Data set")).to_have_value("data")
        fill_small_config(page, 60)
        select_option(page, "Variants", "A grid")
        fill_input(page, "Seeds", 2)
        fill_input(page, "Crop", 100)
        expect(page.get_by_test_id("stAlert")).to_contain_text("multiple of 32")
        fill_input(page, "Crop", 64)
        click_button(page, "Launch 4 runs")
        first_step = wait_until(lambda: get_last_step(page))
        wait_until(lambda: get_last_step(page) != first_step)

    with serve_workspace(page, workspace) as dashboard_url:
        page.goto(dashboard_url.replace("/?", "/ablations?"))
        click_button(page, "Stop")
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
        assert list_studies(workspace)[0].list_run_states().count("finished") < 4
        click_button(page, "Resume")
        expect(page.get_by_text("4 runs: 4 finished.")).to_be_visible(timeout=600_000)
        wait_until(lambda: [len(points) for points in get_chart_x_values(page, "mIoU on val")] == [4, 2])
        wait_for_rerun(page)
        with page.expect_download() as download:
            click_button(page, "CSV")
        rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
        assert [(row["variant"], row["seeds"], bool(row["95% to"])) for row in rows] == [
            ("slots=64", "2", False),
            ("slots=32", "2", True),
        ]
        open_page(page, "Library")
        select_segment(page, "Data sets")
        expect(page.get_by_text("none found between the splits")).to_have_count(2)
        select_segment(page, "Models")
        click_button(page.locator("[class*=st-key-card-run]"), "Open on the map")
        expect(page.locator(".gmb-legend")).to_contain_text("green space")
