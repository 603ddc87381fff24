"""User actions on a dashboard page. Each runs once, without retries, so that lost input fails the test."""

import os
from contextlib import contextmanager
from urllib.parse import urljoin, urlsplit

from playwright.sync_api import expect

from gmb.geo.grid import PixelBounds, get_lat_lon_corners
from gmb.geo.scene import Scene
from gmb.workspace.workspace import SAMPLE_SCENE_PATH
from tests.support.browser import locate_in_map, run_dashboard
from tests.support.factories import wait_until
from tests.support.rerun_tracker import RerunTracker

TIMEOUT_MS = int(os.environ.get("GMB_TEST_TIMEOUT", 120)) * 1000


@contextmanager
def open_monitored_page(browser):
    """Open a page, and fail the test if the page throws an error or sends a request to another host."""
    violations = []

    def check_page_error(error):
        if str(error) != "Failed to fetch":  # navigation aborts the pending requests
            violations.append(str(error))

    def check_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            violations.append(request.url)

    def check_console_message(message):
        if "Content Security Policy" in message.text:
            violations.append(message.text)

    with browser.new_context(viewport={"width": 1440, "height": 900}, reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.rerun_tracker = RerunTracker(page)
        page.on("pageerror", check_page_error)
        page.on("request", check_request)
        page.on("console", check_console_message)
        yield page
        assert page.get_by_test_id("stException").count() == 0
        assert violations == []


@contextmanager
def serve_workspace(page, workspace):
    """Run a server for one test. The page navigates away before it stops, or a map's pending scripts would fail."""
    with run_dashboard(workspace.root) as url:
        yield url
        assert page.get_by_test_id("stException").count() == 0
        page.goto("about:blank")


def wait_for_rerun(page):
    """Wait until every script run that a page from `open_monitored_page` has requested is finished and rendered."""

    def is_idle():
        # A widget sends its value after React's next commit. The call also dispatches Playwright's pending events.
        page.evaluate(
            "new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(resolve))))"
        )
        return page.rerun_tracker.is_idle

    wait_until(is_idle, TIMEOUT_MS / 1000)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def wait_for_map(page):
    """Wait until the map has its final size and shows the response to the latest input."""
    map_container = locate_in_map(page, "#map_div")
    expect(map_container).to_be_attached()
    wait_for_rerun(page)
    expect(map_container).to_have_attribute("data-ready", "true")


def click_button(page, name):
    page.get_by_role("button", name=name).filter(visible=True).first.click()


def select_segment(page, name):
    page.get_by_test_id("stButtonGroup").get_by_text(name, exact=True).click()


def open_page(page, name):
    page.get_by_test_id("stTopNavLink").filter(has_text=name).click()


def fill_input(page, label, text):
    field = page.get_by_label(label, exact=True).and_(page.locator("input"))
    field.fill(str(text))
    field.press("Tab")
    wait_for_rerun(page)


def submit_add_dialog(page, kind, *, path=None, files=()):
    page.locator(f".st-key-add_{kind} button").filter(visible=True).click()
    dialog = page.get_by_role("dialog")
    if files:
        dialog.locator("input[type=file]").set_input_files(files)
        expect(dialog.get_by_test_id("stFileChipDeleteBtn")).to_have_count(len(files))
        expect(dialog.get_by_test_id("stFileChipIconSpinner")).to_have_count(0)
        wait_for_rerun(page)
    else:
        dialog.locator("input[type=text]").first.fill(str(path))
    dialog.get_by_test_id("stFormSubmitButton").get_by_role("button").click()
    return dialog


def locate_selectbox(page, label):
    return page.get_by_test_id("stSelectbox").filter(has=page.get_by_text(label, exact=True)).locator("input")


def select_option(page, label, option):
    selectbox = locate_selectbox(page, label)
    selectbox.scroll_into_view_if_needed()
    wait_for_rerun(page)  # a layout shift or a scroll event would close the list
    selectbox.click()
    page.get_by_role("option", name=option).first.click()
    wait_for_rerun(page)


def download_file(page, label, path):
    wait_for_rerun(page)
    click_button(page, "Download")
    link = page.get_by_role("link", name=label).get_attribute("href")
    page.keyboard.press("Escape")
    path.write_bytes(page.request.get(urljoin(page.url, link)).body())
    return path


def project_lat_lon_to_screen(page, latitude, longitude):
    frame = locate_in_map(page, "#map_div")
    point = frame.evaluate("(_, point) => window.map.latLngToContainerPoint(point)", [latitude, longitude])
    corner = frame.bounding_box()
    return corner["x"] + point["x"], corner["y"] + point["y"]


def project_pixel_to_screen(page, row, column):
    """Return the screen position of a pixel of the sample scene."""
    return project_lat_lon_to_screen(
        page, *get_lat_lon_corners(Scene(SAMPLE_SCENE_PATH).grid, PixelBounds(row, column, row, column))[0]
    )


def get_chart_x_values(page, title):
    """Return the x values of each line of a chart."""
    return page.evaluate(
        """title => [...document.querySelectorAll('.gmb-chart')]
            .find(chart => chart.layout?.title.text.includes(title))?.data.map(trace => trace.x) ?? []""",
        title,
    )
