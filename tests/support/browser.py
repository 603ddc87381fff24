"""Start the dashboard and drive it in Chromium. The benchmarks use this module too."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, sync_playwright

from tests.support.commands import GMB_COMMAND


@contextmanager
def run_dashboard(workspace_directory: Path, command: Sequence[str | Path] = GMB_COMMAND) -> Iterator[str]:
    """Run `gmb app` on a free port, and yield the URL that it prints."""
    arguments = [*command, "app", "--port", "0", "--no-browser", "--workspace", workspace_directory]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=workspace_directory.parent) as app:
        try:
            assert app.stdout
            yield app.stdout.readline().strip()
        finally:
            app.terminate()


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


def locate_in_map(page: Page, selector: str) -> Locator:
    return page.frame_locator("iframe[title='streamlit_folium.st_folium']").locator(selector)


def locate_loaded_tiles(page: Page, pane: str) -> Locator:
    """Locate the loaded tiles of the Leaflet pane `image` or `results`."""
    return locate_in_map(page, f".leaflet-{pane}-pane img.leaflet-tile-loaded")
