"""The Map and Library pages."""

import io

import numpy as np
import pyogrio
import pytest
from PIL import Image
from playwright.sync_api import expect

import gmb
from gmb.inference.prediction_raster import PredictionRaster
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import SAMPLE_SCENE_PATH
from tests.support.browser import locate_in_map, locate_loaded_tiles
from tests.support.factories import make_image, read_raster, wait_until, write_raster
from tests.support.page_actions import (
    click_button,
    download_file,
    locate_selectbox,
    open_page,
    project_pixel_to_screen,
    select_segment,
    submit_add_dialog,
    wait_for_map,
    wait_for_rerun,
)
from tests.support.scene_cases import write_png_with_world_file


@pytest.fixture
def map_page(page, dashboard_url, workspace):
    for selection_name in ("Scene", "Model"):
        workspace.set_selection(selection_name, "")
    page.goto(dashboard_url)
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    wait_for_map(page)
    return page


def get_screen_color(page, point):
    screenshot = page.screenshot(clip={"x": point[0], "y": point[1], "width": 1, "height": 1})
    return np.array(Image.open(io.BytesIO(screenshot)).getpixel((0, 0))[:3])


def download_latest_bounds(page, tmp_path):
    return list(PredictionRaster.from_file(download_file(page, "Map (GeoTIFF)", tmp_path / "latest.tif")).area)


def test_map_opens_with_prediction_and_click_predicts_patch(map_page, tmp_path):
    assert "token" not in map_page.url
    assert download_latest_bounds(map_page, tmp_path) == [150, 150, 450, 450]
    park_position = project_pixel_to_screen(map_page, 560, 60)
    image_color = get_screen_color(map_page, park_position)
    map_page.mouse.click(*park_position)
    wait_for_map(map_page)
    assert download_latest_bounds(map_page, tmp_path) == [300, 0, 600, 300]
    expected_classes = read_raster(gmb.predict(SAMPLE_SCENE_PATH, tmp_path / "whole.tif").path)
    np.testing.assert_array_equal(read_raster(tmp_path / "latest.tif"), expected_classes[300:, :300])
    class_color = [(0xBB, 0xBB, 0xBB), (0xF0, 0xE4, 0x42), (0, 0x9E, 0x73)][expected_classes[560, 60]]
    wait_until(
        lambda: (
            np.abs(get_screen_color(map_page, park_position) - (0.4 * image_color + 0.6 * np.array(class_color))).max()
            < 6
        )
    )
    expect(map_page.locator(".gmb-legend")).to_contain_text(f"tree{np.mean(expected_classes[300:, :300] == 2):.1%}")


@pytest.mark.slow
def test_drawn_box_is_predicted(map_page, tmp_path):
    select_segment(map_page, "Draw a box")
    expect(locate_in_map(map_page, "#map_div")).to_have_attribute("data-tool", "box")
    map_page.mouse.move(*project_pixel_to_screen(map_page, 20, 400))
    map_page.mouse.down()
    map_page.mouse.move(*project_pixel_to_screen(map_page, 120, 580), steps=3)
    map_page.mouse.up()
    wait_for_map(map_page)
    np.testing.assert_allclose(download_latest_bounds(map_page, tmp_path), [20, 400, 120, 580], atol=6)


@pytest.mark.slow
def test_layers_differ_and_view_survives_reload(map_page):
    lawn_position = project_pixel_to_screen(map_page, 340, 290)
    seen_colors = []
    for layer in ("Image", "Confidence", "NDVI"):
        select_segment(map_page, layer)
        expect(map_page.locator(".gmb-ends")).to_have_count(int(layer != "Image"))
        if layer == "Image":
            expect(locate_loaded_tiles(map_page, "results")).to_have_count(0)
        wait_until(lambda: tuple(get_screen_color(map_page, lawn_position)) not in seen_colors)
        seen_colors.append(tuple(get_screen_color(map_page, lawn_position)))
    assert len(set(seen_colors)) == 3
    frame = locate_in_map(map_page, "#map_div")
    frame.evaluate("() => void window.map.setZoom(19.5, {animate: false})")
    map_page.reload()
    expect(locate_loaded_tiles(map_page, "image").first).to_be_visible()
    assert frame.evaluate("() => window.map.getZoom()") == 19.5


@pytest.mark.slow
def test_scene_is_uploaded_with_world_file_and_removed(map_page, tmp_path, workspace, clean_map):
    write_png_with_world_file(tmp_path)
    name = "![x](x) **é** <b>"
    files = [
        {"name": f"{name}.{suffix}", "mimeType": "", "buffer": (tmp_path / f"a.{suffix}").read_bytes()}
        for suffix in ("png", "pgw")
    ]
    submit_add_dialog(map_page, "scene", files=files)
    expect(locate_selectbox(map_page, "Scene")).to_have_value(f"{name}.png")
    expect(map_page.get_by_text("The whole scene", exact=True)).to_be_visible()
    np.testing.assert_array_equal(
        read_raster(download_file(map_page, "Map (GeoTIFF)", tmp_path / "map.tif")), clean_map
    )
    entry_directory = workspace.scene_catalog.load_entries()[workspace.get_selection("Scene")].directory
    open_page(map_page, "Library")
    card = map_page.locator(f".st-key-card-{entry_directory.name}")
    expect(card.get_by_text(f"{name}.png", exact=True)).to_be_visible()
    expect(card.locator("img")).to_have_count(1)
    click_button(card, "Remove")
    click_button(map_page, "Yes, remove it")
    expect(card).to_have_count(0)
    assert not entry_directory.exists()


@pytest.mark.slow
def test_invalid_checkpoint_is_named_and_valid_checkpoint_loads(map_page, tmp_path, workspace):
    gmb.save_model(gmb.build_model("segformer-b0", ["roofs", "<i>lawns</i>"]), tmp_path / "mine.safetensors")
    (tmp_path / "bad.pth").write_bytes(b"not a checkpoint")
    expect(
        submit_add_dialog(map_page, "model", files=[tmp_path / "bad.pth"]).get_by_test_id("stAlert")
    ).to_contain_text("bad.pth")
    map_page.keyboard.press("Escape")
    expect(map_page.get_by_role("dialog")).to_have_count(0)
    submit_add_dialog(map_page, "model", path=f'"{tmp_path / "mine.safetensors"}"')
    expect(map_page.locator(".gmb-legend")).to_contain_text("<i>lawns</i>")
    assert [entry.name for entry in workspace.model_catalog.load_entries().values()][3:] == ["mine.safetensors"]


@pytest.mark.slow
def test_mmsegmentation_checkpoint_is_uploaded(map_page, reference):
    submit_add_dialog(map_page, "model", files=[reference / "gmbformer_tiny.pth"])
    expect(map_page.locator(".gmb-legend")).to_contain_text("low_vegetation")


@pytest.mark.slow
def test_ambiguous_band_order_prompts_with_previews(map_page, tmp_path, clean_map):
    submit_add_dialog(
        map_page,
        "scene",
        path=write_raster(tmp_path / "a.tif", make_image(band_count=4)[[2, 1, 0, 3]] * np.uint16(257)),
    )
    expect(map_page.get_by_test_id("stImage")).to_have_count(3)
    click_button(map_page, "blue, green, red, nir")
    np.testing.assert_array_equal(
        read_raster(download_file(map_page, "Map (GeoTIFF)", tmp_path / "map.tif")), clean_map
    )


@pytest.mark.slow
def test_scene_setting_is_stored_and_cleared(map_page, workspace):
    for text, expected in (("256", 256), ("", None)):
        click_button(map_page, "Settings")
        map_page.get_by_role("textbox", name="Window").fill(text)
        click_button(map_page, "Apply")
        expect(map_page.get_by_role("dialog")).to_have_count(0)
        wait_for_rerun(map_page)
        assert workspace.scene_catalog.load_entries()["sample"].manifest.settings.window == expected


@pytest.mark.slow
def test_large_scene_prediction_continues_after_tab_closes(page, dashboard_url, workspace, tmp_path):
    entry = import_scene(workspace, str(write_raster(tmp_path / "large.tif", make_image(4200, 4100))))
    workspace.set_selection("Scene", entry.id)
    workspace.set_selection("Model", "")
    page.goto(dashboard_url)
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    assert list(entry.directory.glob("overviews/*.tif"))
    select_segment(page, "Polygons")
    wait_for_rerun(page)
    click_button(page, "Map the whole scene")
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.goto("about:blank")
    wait_until(lambda: not workspace.queue.get_active_jobs(), 300)
    page.goto(dashboard_url)
    expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
    assert read_raster(download_file(page, "Map (GeoTIFF)", tmp_path / "map.tif")).shape == (4200, 4100)
    assert pyogrio.read_info(download_file(page, "Polygons", tmp_path / "green.gpkg"))["features"] > 100
    locate_in_map(page, "#map_div").click()
    click_button(page, "Back to the whole scene")
    expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
