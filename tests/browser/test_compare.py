"""The Compare page."""

import pytest
from PIL import Image
from playwright.sync_api import expect

import gmb
from gmb.workspace.importers import import_dataset
from tests.support.browser import locate_in_map, locate_loaded_tiles
from tests.support.factories import wait_until, write_labeled_dataset
from tests.support.page_actions import (
    click_button,
    fill_input,
    locate_selectbox,
    select_option,
    select_segment,
    submit_add_dialog,
    wait_for_map,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def compare_page(page, dashboard_url, workspace):
    for selection_name in ("Model", "Model B", "Subject"):
        workspace.set_selection(selection_name, "")
    page.goto(dashboard_url.replace("/?", "/compare?"))
    expect(locate_in_map(page, ".gmb-twin .leaflet-other-pane img.leaflet-tile-loaded").first).to_be_visible()
    wait_for_map(page)
    return page


def get_map_view(page):
    return locate_in_map(page, "#map_div").evaluate("() => [map.getZoom(), map.getCenter().lat, map.getCenter().lng]")


def test_compare_opens_bundled_pair_in_synchronized_maps(compare_page):
    names = ["A: greenspace-gmbformer (gmbformer-vote-b0)", "B: greenspace-segformer (segformer-b0)"]
    expect(locate_in_map(compare_page, ".gmb-title")).to_have_text(names)
    second_map = locate_in_map(compare_page, ".gmb-twin").bounding_box()
    before = get_map_view(compare_page)
    compare_page.mouse.move(second_map["x"] + 200, second_map["y"] + 200)
    compare_page.mouse.down()
    compare_page.mouse.move(second_map["x"] + 280, second_map["y"] + 200, steps=4)
    compare_page.mouse.up()
    wait_until(lambda: get_map_view(compare_page)[2] < before[2])

    select_segment(compare_page, "Swipe")
    handle = locate_in_map(compare_page, ".gmb-handle")
    pane = locate_in_map(compare_page, "#map_div .leaflet-other-pane")
    handle.hover()
    clip = pane.evaluate("pane => pane.style.clipPath")
    compare_page.mouse.down()
    compare_page.mouse.move(300, 400, steps=3)
    compare_page.mouse.up()
    assert handle.bounding_box()["x"] == pytest.approx(286, abs=3)
    assert pane.evaluate("pane => pane.style.clipPath") != clip
    select_segment(compare_page, "Disagreement")
    expect(compare_page.locator(".gmb-swatches")).to_have_text("they disagree")


def test_dataset_comparison_scores_models_focuses_patch_and_exports(compare_page, workspace, tmp_path):
    import_dataset(workspace, str(write_labeled_dataset(tmp_path / "streets", size=1100)))
    compare_page.reload()
    select_option(compare_page, "Compare on", "streets")
    click_button(compare_page, "Map and score with both")
    expect(compare_page.get_by_text("The 95% interval over 9 blocks")).to_be_visible()
    expect(locate_loaded_tiles(compare_page, "results").first).to_be_visible()
    zoom = get_map_view(compare_page)[0]
    compare_page.locator("[class*=st-key-win-] button").filter(visible=True).first.click()
    wait_until(lambda: get_map_view(compare_page)[0] > zoom)
    select_segment(compare_page, "Errors")
    expect(compare_page.locator(".gmb-swatches")).to_have_text("wrong")
    downloads = {}
    for label in ("PNG", "CSV", "LaTeX"):
        with compare_page.expect_download() as download:
            click_button(compare_page, label)
        downloads[label] = download.value.path()
    assert Image.open(downloads["PNG"]).width > 3000
    assert "kappa" in downloads["CSV"].read_text("utf-8")
    assert "kappa" in downloads["LaTeX"].read_text("utf-8")
    click_button(compare_page, "Measure on this machine")
    expect(compare_page.get_by_role("button", name="Measure again")).to_be_visible()


def test_different_classes_require_confirmed_merges(compare_page, tmp_path):
    path = tmp_path / "{{7}}.safetensors"
    gmb.save_model(gmb.build_model("unet-small", 2), path)
    submit_add_dialog(compare_page, "modelb", path=path)
    expect(locate_selectbox(compare_page, "tree")).to_have_value("green space")
    click_button(compare_page, "Confirm")
    expect(compare_page.locator(".gmb-swatches")).to_have_text("backgroundgreen space")
    expect(locate_in_map(compare_page, ".gmb-title").last).to_have_text("B: {{7}}.safetensors (unet-small)")


def test_b4_pair_is_queued_and_compared_when_finished(compare_page):
    page = compare_page
    click_button(page, "Train a B4 pair")
    page.get_by_role("link", name="not the paper's schedule").click()
    expect(locate_selectbox(page, "Architecture")).to_have_value("gmbformer-b4")
    fill_input(page, "Steps", 2)
    page.get_by_text("All settings").click()
    fill_input(page, "Batch", 2)
    fill_input(page, "Crop", 64)
    click_button(page, "Launch 2 runs")
    page.get_by_role("link", name="Compare the pair").click(timeout=600_000)
    click_button(page, "Map and score with both")
    expect(page.get_by_text("mIoU of A")).to_be_visible(timeout=600_000)
    expect(locate_in_map(page, ".gmb-title")).to_contain_text(["(gmbformer-b4)", "(segformer-b4)"])
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    expect(page.get_by_text("The recipes differ")).to_have_count(0)
