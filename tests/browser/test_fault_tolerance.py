"""The dashboard with concurrent users, a read-only workspace and deleted files."""

import os
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect

from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.browser import locate_loaded_tiles, run_dashboard
from tests.support.commands import GMB_COMMAND
from tests.support.factories import make_image, read_raster, write_raster
from tests.support.page_actions import (
    download_file,
    locate_selectbox,
    open_monitored_page,
    open_page,
    select_option,
    select_segment,
    serve_workspace,
    submit_add_dialog,
    wait_for_rerun,
)

DROP_PRIVILEGE_COMMAND = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

pytestmark = pytest.mark.slow


def test_five_browsers_on_two_servers_get_separate_predictions(browser, tmp_path, clean_map):
    workspace = Workspace.from_directory(tmp_path / "workspace")
    for name, pixels in {"a.tif": make_image(), "b.tif": make_image()[:, :200]}.items():
        import_scene(workspace, str(write_raster(tmp_path / name, pixels)))
    with ExitStack() as stack:
        urls = [stack.enter_context(run_dashboard(workspace.root)) for _ in range(2)]
        pages = [stack.enter_context(open_monitored_page(browser)) for _ in range(5)]
        for index, page in enumerate(pages):  # all five request the same first patch
            page.goto(urls[index % 2], wait_until="commit", timeout=120_000)
        for page in pages:
            expect(locate_loaded_tiles(page, "results").first).to_be_visible()
        for page, name in zip(pages, "aabba", strict=True):
            select_option(page, "Scene", f"{name}.tif")
        for page, name in zip(pages, "aabba", strict=True):
            expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
            classes = read_raster(download_file(page, "Map (GeoTIFF)", tmp_path / "map.tif"))
            if name == "a":
                np.testing.assert_array_equal(classes, clean_map)
            else:
                assert classes.shape == (200, 256)
            expect(page.get_by_test_id("stAlert")).to_have_count(0)


def test_deleted_scene_is_reported_and_prediction_stays_available(page, tmp_path):
    with serve_workspace(page, Workspace.from_directory(tmp_path / "workspace")) as url:
        page.goto(url)
        submit_add_dialog(page, "scene", path=write_raster(tmp_path / "mine.tif", make_image()))
        expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
        wait_for_rerun(page)
        (tmp_path / "mine.tif").unlink()
        select_segment(page, "Confidence")
        expect(page.get_by_test_id("stAlert")).to_contain_text(f"There is no file {tmp_path / 'mine.tif'}")
        open_page(page, "Library")
        expect(page.get_by_role("button", name="Map by")).to_be_visible()


def test_read_only_workspace_shows_predictions_and_rejects_import(page, tmp_path):
    workspace = Workspace.from_directory(tmp_path / "workspace")
    with serve_workspace(page, workspace) as url:
        page.goto(url)
        expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    subprocess.run(["chmod", "-R", "a-w", workspace.root], check=True)
    with run_dashboard(workspace.root, [*DROP_PRIVILEGE_COMMAND, *GMB_COMMAND]) as url:
        page.goto(url)
        expect(locate_loaded_tiles(page, "results").first).to_be_visible()
        alert = submit_add_dialog(page, "scene", path=write_raster(tmp_path / "mine.tif", make_image())).get_by_test_id(
            "stAlert"
        )
        expect(alert).to_contain_text("cannot be written, as it is read-only")
        expect(locate_selectbox(page, "Scene")).to_have_value("Rotterdam (sample)")
        page.goto("about:blank")
    subprocess.run(["chmod", "-R", "u+w", workspace.root], check=True)
