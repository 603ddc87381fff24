"""Teach mode, from a click to a saved model."""

import numpy as np
import pytest
from playwright.sync_api import expect

import gmb
from gmb.geo.scene import Scene
from gmb.inference.backends.base import open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.hub import DEFAULT_MODEL
from gmb.workspace.annotation_store import AnnotationStore
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import SAMPLE_ENTRY_ID, SAMPLE_SCENE_PATH
from tests.support.browser import locate_in_map, locate_loaded_tiles
from tests.support.factories import read_raster
from tests.support.page_actions import (
    click_button,
    download_file,
    locate_selectbox,
    open_page,
    project_pixel_to_screen,
    select_option,
    select_segment,
    serve_workspace,
    wait_for_map,
)

pytestmark = pytest.mark.slow


def get_overlay_urls(page):
    """Return the overlays' tile URLs, each of which contains a digest of its pixels."""
    wait_for_map(page)
    return locate_in_map(page, "#map_div").evaluate(
        "() => [...window.map.tileLayers.keys()].filter(key => key.startsWith('results'))"
    )


def click_pixel(page, row, column, expected_marker_count):
    page.mouse.click(*project_pixel_to_screen(page, row, column))
    expect(locate_in_map(page, ".gmb-pin")).to_have_count(expected_marker_count)
    return get_overlay_urls(page)


def open_teach_tool(page, dashboard_url, expected_annotation_count):
    page.goto(dashboard_url)
    expect(locate_loaded_tiles(page, "results").first).to_be_visible()
    select_segment(page, "Teach")
    expect(locate_in_map(page, ".gmb-hint")).to_have_count(1)
    expect(page.locator(".gmb-example img")).to_have_count(expected_annotation_count)
    return get_overlay_urls(page)


def test_annotations_are_added_undone_persisted_and_saved_as_model(page, workspace, tmp_path):
    before = read_raster(gmb.predict(SAMPLE_SCENE_PATH, tmp_path / "before.tif").path)
    with serve_workspace(page, workspace) as dashboard_url:
        base_urls = open_teach_tool(page, dashboard_url, 0)
        select_option(page, "The right class", "background")
        first_urls = click_pixel(page, 295, 485, 1)
        second_urls = click_pixel(page, 170, 380, 2)
        assert len({*base_urls, *first_urls, *second_urls}) == 3
        click_button(page, "Undo")
        expect(locate_in_map(page, ".gmb-pin")).to_have_count(1)
        assert get_overlay_urls(page) == first_urls
        select_option(page, "The right class", "tree")
        click_pixel(page, 410, 450, 2)
        click_pixel(page, 500, 100, 3)
        page.locator(".st-key-examples").get_by_role("button", name="Remove").first.click()
        expect(locate_in_map(page, ".gmb-pin")).to_have_count(2)
        final_urls = get_overlay_urls(page)

    with serve_workspace(page, workspace) as dashboard_url:
        assert open_teach_tool(page, dashboard_url, 2) == final_urls
        page.get_by_text("Show the pixels that changed").click()
        expect(page.locator(".gmb-swatches")).to_contain_text("changed")
        click_button(page, "Save as a model")
        expect(locate_selectbox(page, "Model")).to_have_value(f"{DEFAULT_MODEL}, taught on Rotterdam (sample)")
        click_button(page, "Map the whole scene")
        expect(page.get_by_text("The whole scene", exact=True)).to_be_visible()
        after = read_raster(download_file(page, "Map (GeoTIFF)", tmp_path / "after.tif"))
        entries = (
            workspace.scene_catalog.load_entries()[SAMPLE_ENTRY_ID],
            workspace.model_catalog.load_entries()[DEFAULT_MODEL],
        )
        annotations = AnnotationStore(
            PredictionStore(*entries, SlidingWindowPredictor(Scene(SAMPLE_SCENE_PATH), open_backend()), workspace.queue)
        ).point_annotations
        assert [(before[annotation[:2]], after[annotation[:2]]) for annotation in annotations] == [(1, 0), (0, 2)]
        assert np.mean(before == after) > 0.7
        open_page(page, "Memory")
        expect(page.locator(".gmb-taught")).to_have_text(["Taught 1 · background", "Taught 2 · tree"])
        open_page(page, "Compare")
        expect(locate_in_map(page, ".gmb-title").first).to_contain_text("taught 2 examples")
