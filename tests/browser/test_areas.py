"""The Areas page, from an uploaded scene and zones to the report."""

import json
import os
import re

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

import gmb
from gmb.geo.grid import PixelBounds, get_lat_lon_corners
from gmb.geo.scene import Scene
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.area_factories import (
    AREA_SCALE,
    write_zones,
)
from tests.support.browser import locate_in_map, locate_loaded_tiles
from tests.support.factories import make_image, read_raster, wait_until, write_raster
from tests.support.page_actions import (
    click_button,
    fill_input,
    locate_selectbox,
    open_page,
    project_lat_lon_to_screen,
    select_option,
    select_segment,
    serve_workspace,
    submit_add_dialog,
    wait_for_map,
    wait_for_rerun,
)

pytestmark = pytest.mark.slow

NAME = "<img src=//a.invalid/b> *West*"


def locate_summary(page):
    return page.locator(".gmb-areas")


def download_export(page, label, output_directory):
    wait_for_rerun(page)
    page.get_by_test_id("stPopoverButton").filter(has_text="Download").click()
    with page.expect_download() as download_info:
        click_button(page, label)
    page.keyboard.press("Escape")
    download_info.value.save_as(output_directory / download_info.value.suggested_filename)
    return output_directory / download_info.value.suggested_filename


def press_key(page, key, expected_text):
    wait_for_rerun(page)
    page.keyboard.press(key)
    expect(page.get_by_text(expected_text)).to_be_visible()


def click_element(page, locator, x_offset=None, y_offset=None):
    wait_for_rerun(page)
    box = locator.bounding_box()
    page.mouse.click(box["x"] + (x_offset or box["width"] / 2), box["y"] + (y_offset or box["height"] / 2))


def click_pixel(page, scene_path, row, column):
    with Scene(scene_path) as scene:
        latitude, longitude = get_lat_lon_corners(scene.grid, PixelBounds(row, column, row, column))[0]
    page.mouse.click(*project_lat_lon_to_screen(page, latitude, longitude))


def test_zone_selection_and_point_labeling_produce_corrected_report(
    page, dashboard_url, workspace, tmp_path, clean_map
):
    scene = write_raster(tmp_path / "town.tif", make_image())
    halves = [shapely.box(0, 0, 128, 256), shapely.box(128, 0, 256, 256)]
    districts = write_zones(tmp_path / "districts.geojson", halves, name=[NAME, "东区"], population=[100, 50])
    page.goto(dashboard_url)
    open_page(page, "Areas")
    expect(locate_summary(page)).to_contain_text("vegetation cover")
    submit_add_dialog(page, "scene", files=[scene])
    expect(locate_selectbox(page, "Scene")).to_have_value("town.tif")
    submit_add_dialog(page, "zones", files=[districts])
    expect(page.get_by_text("All zones together")).to_be_visible()
    expect(locate_summary(page)).to_contain_text(f"{np.mean(clean_map > 0):.1%}")

    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    wait_for_map(page)
    click_pixel(page, scene, 100, 60)
    expect(page.get_by_text(f"{NAME} · raw count")).to_be_visible()
    expect(locate_summary(page)).to_contain_text(f"{np.sum(clean_map[:, :128] > 0) * 0.25e-4 * AREA_SCALE:.2f} ha")
    page.locator(".gmb-chart .ytick").filter(has_text="东区").wait_for()
    expect(page.locator(".gmb-chart .point path[style*='213, 94, 0']")).to_have_count(1)
    unselected_bar = page.locator(".gmb-chart .point path[style*='152, 163, 155']")
    click_element(page, unselected_bar)
    expect(page.get_by_text("东区 · raw count")).to_be_visible()
    click_element(page, page.get_by_test_id("stDataFrame"), 16, 50)
    expect(page.get_by_text(f"{NAME} · raw count")).to_be_visible()

    select_segment(page, "How sure is it?")
    fill_input(page, "Points to draw", 52)
    click_button(page, "label them by hand")
    sample_path = wait_until(lambda: list(workspace.root.glob("scenes/*/checks/[!.]*.json")))[0]
    points = json.loads(sample_path.read_text())["points"]
    for index, (row, column, _) in enumerate(points):
        expect(page.get_by_text(f"Point {index + 1} of 52")).to_be_visible()
        if index == 3:  # a wrong label survives a reload, and can be undone
            press_key(page, "0", "Point 5 of 52")
            page.reload()
            select_segment(page, "How sure is it?")
            expect(page.get_by_text("Point 5 of 52")).to_be_visible()
            expect(locate_summary(page)).to_have_count(0)
            press_key(page, "u", "Point 4 of 52")
        key = "13"[int(clean_map[row, column] > 0)]  # label all vegetation as tree
        press_key(page, key, f"Point {index + 2} of" if index < 51 else "corrected by 52")
    assert json.loads(sample_path.read_text())["labels"] == [
        2 * int(predicted_class > 0) for _, _, predicted_class in points
    ]

    page.goto(download_export(page, "Report (HTML)", tmp_path).as_uri())
    expect(page.get_by_role("cell", name=NAME).first).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("^tree")).first).to_contain_text(
        f"{100 * np.mean(clean_map > 0):.2f}"
    )
    expect(page.locator("dl")).to_contain_text(re.compile("town.tif.*gmbformer-vote-b0.*Olofsson", re.DOTALL))
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [256, 256]


def test_drawn_shape_grid_and_change_are_measured(page, dashboard_url, tmp_path, clean_map):
    paved = make_image()
    paved[:, :128] = 150
    page.goto(dashboard_url)
    open_page(page, "Areas")
    for scene in (write_raster(tmp_path / "then.tif", make_image()), write_raster(tmp_path / "now.tif", paved)):
        submit_add_dialog(page, "scene", path=scene)
        expect(locate_selectbox(page, "Scene")).to_have_value(scene.name)
    select_option(page, "Zones", "A shape that I draw")
    expect(locate_in_map(page, "#map_div")).to_have_attribute("data-tool", "shape")
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    wait_for_map(page)
    for row, column in (20, 20), (20, 220), (220, 20), (20, 20):
        click_pixel(page, scene, row, column)
    expect(page.get_by_text("Drawn shape · raw count")).to_be_visible()
    csv_row = download_export(page, "CSV", tmp_path).read_text("utf-8-sig").splitlines()[1].split(",")
    assert float(csv_row[3]) == pytest.approx(0.5, rel=0.03)

    select_option(page, "Zones", "A grid")
    page.get_by_text("Change, and what is left out").click()
    select_option(page, "Change since an earlier scene", "then.tif")
    expect(locate_summary(page)).to_contain_text("net change")
    loss_mask = read_raster(download_export(page, "Counted map", tmp_path)) == 3
    min_loss_count = 0.7 * np.sum(clean_map[:128] > 0)
    assert loss_mask[:128].sum() > min_loss_count
    assert 5 * loss_mask[140:].sum() < min_loss_count


def test_page_asks_for_unknown_classes_and_recovers_from_truncated_files(page, tmp_path, clean_map):
    workspace = Workspace.from_directory(tmp_path / "workspace")
    model = gmb.load_model()
    model.card = model.card.model_copy(update={"classes": ("background", "Wiese", "tree")})
    workspace.set_selection("Model", workspace.add_model(model, "custom classes").id)
    workspace.set_selection("Scene", import_scene(workspace, str(write_raster(tmp_path / "town.tif", make_image()))).id)
    expected_percentage = f"{np.mean(clean_map > 0):.1%}"
    with serve_workspace(page, workspace) as dashboard_url:
        page.goto(dashboard_url)
        open_page(page, "Areas")
        expect(locate_selectbox(page, "Scene")).to_have_value("town.tif")
        expect(locate_summary(page)).to_contain_text(f"{np.mean(clean_map == 1):.1%}")
        expect(locate_summary(page)).not_to_contain_text("vegetation cover")
        for name in ("Wiese", "tree"):
            wait_for_rerun(page)
            page.get_by_test_id("stMultiSelect").locator("input").click()
            page.get_by_role("option", name=name).click()
            page.keyboard.press("Escape")
            expect(locate_summary(page)).to_contain_text("vegetation cover")
        expect(locate_summary(page)).to_contain_text(expected_percentage)

        select_segment(page, "How sure is it?")
        click_button(page, "label them by hand")
        expect(page.get_by_text("Point 1 of")).to_be_visible()
        (check_path,) = workspace.root.glob("scenes/*/checks/[!.]*.json")
        cache_paths = list(workspace.root.glob("scenes/*/counts/tally-*.npz"))
        assert cache_paths
        for path in (check_path, *cache_paths):
            os.truncate(path, path.stat().st_size // 2)
        page.reload()
        expect(page.get_by_text("it is truncated")).to_be_visible()
        click_button(page, "start a new check")
        expect(locate_summary(page)).to_contain_text(expected_percentage)
        assert len(list(check_path.parent.glob("*.corrupt"))) == 1
