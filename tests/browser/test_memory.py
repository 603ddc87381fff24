"""The Memory page."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import locate_in_map, locate_loaded_tiles
from tests.support.factories import wait_until
from tests.support.page_actions import click_button, get_chart_x_values, select_option, select_segment, wait_for_map

pytestmark = pytest.mark.slow


def test_memory_page_shows_summary_slots_and_attention_at_click(page, dashboard_url):
    page.goto(dashboard_url.replace("/?", "/memory?"))
    expect(page.get_by_text("Is it read selectively?")).to_be_visible()
    expect(page.locator(".gmb-slots img")).to_have_count(64)
    for layer in ("Entropy", "Changed map"):
        previous_tile_url = locate_loaded_tiles(page, "results").first.get_attribute("src")
        select_segment(page, layer)
        expect(locate_loaded_tiles(page, "results").first).not_to_have_attribute("src", previous_tile_url)
    wait_for_map(page)
    locate_in_map(page, "#map_div").click()
    expect(page.get_by_text("Uniform attention is 1.6%")).to_be_visible()
    wait_until(lambda: len(get_chart_x_values(page, "Slots among")) == 4)

    select_option(page, "Look at", "Labelled")
    expect(page.get_by_text("Its mIoU goes from")).to_be_visible()
    click_button(page, "Score the memory")
    expect(page.get_by_text("mIoU on all of val")).to_be_visible()
    select_option(page, "Model", "greenspace-segformer")
    expect(page.get_by_test_id("stAlert")).to_contain_text("has no memory")
