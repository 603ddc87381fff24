"""Recovery on the Library page: relocation, the trash, repair, and failed jobs."""

import os

import numpy as np
import pytest
from playwright.sync_api import expect

from gmb.workspace.importers import import_scene
from gmb.workspace.prediction_store import list_full_scene_predictions
from tests.support.browser import locate_loaded_tiles
from tests.support.factories import make_image, read_raster, wait_until, write_raster
from tests.support.page_actions import click_button, download_file, open_page, select_segment, wait_for_rerun

pytestmark = pytest.mark.slow


def test_scene_keeps_map_through_relocation_trash_and_repair(page, dashboard_url, workspace, tmp_path):
    entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image())))
    workspace.set_selection("Scene", entry.id)
    page.goto(dashboard_url)
    expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
    wait_for_rerun(page)
    (stored_map,) = list_full_scene_predictions(entry)
    expected = read_raster(stored_map.path)

    os.utime((tmp_path / "a.tif").rename(tmp_path / "b.tif"), (1, 1))
    stored_map.path.write_bytes(stored_map.path.read_bytes()[:-100])
    page.reload()
    click_button(page, "Relocate")
    page.get_by_label("New path").fill(str(tmp_path / "b.tif"))
    click_button(page, "Use this path")
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    np.testing.assert_array_equal(read_raster(download_file(page, "Map (GeoTIFF)", tmp_path / "map.tif")), expected)

    open_page(page, "Library")
    card = page.locator(f".st-key-card-{entry.id}")
    click_button(card, "Remove")
    expect(page.get_by_text("Move a.tif to the trash, with 1 map?")).to_be_visible()
    click_button(page, "Yes, remove it")
    expect(card).to_have_count(0)
    select_segment(page, "Trash")
    expect(page.get_by_text("Scene · 1 map")).to_be_visible()
    click_button(page, "Restore")
    expect(page.get_by_text("The trash is empty.")).to_be_visible()

    record_path = entry.directory / "entry.json"
    record_path.write_bytes(record_path.read_bytes()[:-10])
    select_segment(page, "Scenes")
    expect(page.get_by_role("button", name="Repair")).to_be_visible()
    click_button(page, "Repair")
    expect(card.get_by_role("button", name="Map by")).to_be_visible()


def test_failure_of_job_with_no_page_is_shown_and_dismissed(page, dashboard_url, workspace, tmp_path):
    job = workspace.queue.submit_job("mapping", workspace.root / "a.json", ["cost", "--model", tmp_path / "absent.pth"])
    wait_until(lambda: job.get_status().state == "failed")
    page.goto(dashboard_url.replace("/?", "/library?"))
    expect(page.get_by_test_id("stToast")).to_contain_text("A background job has failed")
    select_segment(page, "Jobs")
    expect(page.get_by_test_id("stAlert")).to_contain_text("absent.pth")
    click_button(page, "Dismiss")
    expect(page.get_by_text("none has failed")).to_be_visible()
