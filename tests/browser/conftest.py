"""One browser, workspace and server per test module, and a new page per test."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium, run_dashboard
from tests.support.page_actions import TIMEOUT_MS, open_monitored_page
from tests.support.workspaces import open_workspace

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with open_workspace(tmp_path_factory.mktemp("home") / "my workspace") as workspace:
        yield workspace


@pytest.fixture(scope="module")
def dashboard_url(workspace):
    with run_dashboard(workspace.root) as url:
        yield url


@pytest.fixture
def page(browser):
    with open_monitored_page(browser) as page:
        yield page
