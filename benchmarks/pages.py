"""Time the dashboard in Chromium on a large workspace: `python -m benchmarks.pages [DIRECTORY]`.

DIRECTORY keeps the workspace between calls, because its first predictions take minutes.
"""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import Browser, Page

from benchmarks.crowded import DISTINCT_MODEL_COUNT, SMALL_SCENE_COUNT, create_large_workspace
from benchmarks.timing import print_table
from gmb.tables import Cell
from gmb.training.config import TrainingConfig
from gmb.workspace import run_service
from gmb.workspace.workspace import Workspace
from tests.support.browser import launch_chromium, locate_in_map, locate_loaded_tiles, run_dashboard

PAGE_CONTROLS = {
    "Areas": ("Classes", "Zones", "ha", "How sure is it?", "Figures"),
    "Compare": ("Swipe", "Disagreement", "Side by side"),
    "Memory": ("Entropy", "What changes", "With a random bank", "Without this slot"),
    "Train": ("All runs", "Import curves", "New run", "Runs"),
    "Ablations": ("New study", "Studies"),
    "Library": ("Models", "Data sets", "Zones", "Scenes"),
    "Map": ("Image", "Confidence", "Classes", "Draw a box", "Click a patch"),
}
# Seconds from a click until the script has ended, every tile has loaded and every chart is drawn.
_TIMED_CLICK_SCRIPT = """async ([selector, target]) => {
    const app = document.querySelector('.stApp'), startTime = performance.now();
    const map = () => document.querySelector('iframe[title*=folium]')?.contentWindow.map;
    let hasEnded = false, lastBusyTime = startTime;
    new MutationObserver(() => (hasEnded ||= app.dataset.testScriptState === 'notRunning'))
        .observe(app, {attributeFilter: ['data-test-script-state']});
    if (selector) [...document.querySelectorAll(selector)].findLast(node => node.innerText.endsWith(target)).click();
    else map().fire('click', {latlng: map().containerPointToLatLng(map().getSize().scaleBy(target))});
    const isDrawing = () => [...document.querySelectorAll('.gmb-chart')].some(chart => !chart.data)
        || document.querySelector('iframe[title*=folium]')
        && (!map()?.tileLayers?.size || [...map().tileLayers.values()].some(layer => layer.isLoading()));
    for (let wasBusy = true; performance.now() - lastBusyTime < 400 || wasBusy; ) {
        await new Promise(resolve => setTimeout(resolve, 10));
        if (performance.now() - startTime > 60000) throw Error(`${target} was not rendered in 60 s`);
        const isBusy = !hasEnded || isDrawing();
        if (isBusy || wasBusy) lastBusyTime = performance.now();
        wasBusy = isBusy;
    }
    return (lastBusyTime - startTime) / 1000;
}"""
_LINK_SELECTOR = "[data-testid=stTopNavLink]"
_BUTTON_SELECTOR = "[data-testid=stButtonGroup] button, [data-testid=stRadio] label"


@contextmanager
def open_dashboard(browser: Browser, workspace: Workspace) -> Iterator[Page]:
    with run_dashboard(workspace.root) as url, browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(900_000)
        page.goto(url)
        for pane in ("image", "results"):
            locate_loaded_tiles(page, pane).first.wait_for()
        yield page


def create_initial_predictions(page: Page) -> None:
    page.evaluate(_TIMED_CLICK_SCRIPT, [_LINK_SELECTOR, "Areas"])
    if (button := page.get_by_role("button", name="Map the whole scene")).count():
        button.click()
    page.get_by_text("raw count").filter(visible=True).first.wait_for()
    page.evaluate(_TIMED_CLICK_SCRIPT, [_LINK_SELECTOR, "Compare"])


def time_navigation(page: Page) -> dict[str, float]:
    times = {}
    for name, controls in PAGE_CONTROLS.items():
        times[name] = page.evaluate(_TIMED_CLICK_SCRIPT, [_LINK_SELECTOR, name])
        times |= {
            f"{name}: {control}": page.evaluate(_TIMED_CLICK_SCRIPT, [_BUTTON_SELECTOR, control])
            for control in controls
        }
    return times


def time_map_clicks(page: Page, first_index: int, *, is_correction: bool = False) -> float:
    """Return the median seconds of five clicks, each at a new position."""
    page.evaluate(_TIMED_CLICK_SCRIPT, [_BUTTON_SELECTOR, "Teach" if is_correction else "Click a patch"])
    locate_in_map(page, "#map_div").evaluate("() => void map.setZoom(map.getMaxZoom() - 4, {animate: false})")
    times = []
    radius = 0.1 if is_correction else 0.4
    for click_index in range(first_index, first_index + 5):
        page.wait_for_timeout(1000)
        position = {"x": 0.5 + radius * math.cos(click_index), "y": 0.5 + radius * math.sin(click_index)}
        times.append(page.evaluate(_TIMED_CLICK_SCRIPT, [None, position]))
    page.evaluate(_TIMED_CLICK_SCRIPT, [_BUTTON_SELECTOR, "Draw a box"])
    return float(median(times))


def time_all_interactions(page: Page, round_index: int) -> dict[str, float]:
    times = time_navigation(page) | {
        "Map: a click in Teach": time_map_clicks(page, 5 * round_index, is_correction=True)
    }
    return times | {"Map: a click on a patch": time_map_clicks(page, 5 * round_index)}


@contextmanager
def run_background_training(workspace: Workspace) -> Iterator[None]:
    dataset = workspace.dataset_catalog.load_entries()[str(workspace.get_selection("Data set"))]
    run = run_service.launch_run(
        workspace, run_service.build_run_config(dataset, "quick", TrainingConfig(steps=10**5)), "busy"
    )
    try:
        while not run.get_last_logged_step():
            time.sleep(0.5)
        yield
    finally:
        run.request_stop()
        while workspace.queue.get_active_jobs():
            time.sleep(0.5)


def measure_memory_growth(page: Page, workspace: Workspace) -> None:
    (server,) = (
        process for process in psutil.Process().children(recursive=True) if "dashboard.server.main" in process.cmdline()
    )
    initial_selections = (workspace.get_selection("Scene"), workspace.get_selection("Model"))
    rows = list[dict[str, Cell]]()
    scenes = list(workspace.scene_catalog.load_entries())[1:]
    models = list(workspace.model_catalog.load_entries())[3:]
    for visit in range(1, 81):
        workspace.set_selection("Scene", scenes[visit % SMALL_SCENE_COUNT])
        workspace.set_selection("Model", models[visit // 5 % DISTINCT_MODEL_COUNT])
        page.reload()
        locate_loaded_tiles(page, "results").first.wait_for()
        if visit % SMALL_SCENE_COUNT == 0:
            rows.append({"visits": visit, "MB": server.memory_info().rss // 10**6})
    for selection_name, key in zip(("Scene", "Model"), initial_selections, strict=True):
        workspace.set_selection(selection_name, key or "")
    print_table(f"The server's memory, over {SMALL_SCENE_COUNT} scenes and {DISTINCT_MODEL_COUNT} models in turn", rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        workspace = create_large_workspace(Path([*sys.argv[1:], directory][0]).absolute())
        with open_dashboard(browser, workspace) as page:
            create_initial_predictions(page)
        start_time = time.perf_counter()
        with open_dashboard(browser, workspace) as page:
            print(f"From gmb app to a drawn map: {time.perf_counter() - start_time:.1f} s")
            rounds = {"first, at once": time_all_interactions(page, 0)}
        with open_dashboard(browser, workspace) as page:
            page.wait_for_timeout(20_000)
            rounds |= {"first, after 20 s": time_all_interactions(page, 3), "again": time_all_interactions(page, 1)}
            with run_background_training(workspace):
                rounds["while a run trains"] = time_all_interactions(page, 2)
            print_table(
                "Seconds", [{"": key} | {name: times[key] for name, times in rounds.items()} for key in rounds["again"]]
            )
            measure_memory_growth(page, workspace)


if __name__ == "__main__":
    main()
