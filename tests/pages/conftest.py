"""Fixtures that run the dashboard's pages in this process, with `AppTest`."""

import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest

from dashboard.session import get_workspace
from gmb.workspace.importers import import_dataset
from gmb.workspace.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The pages' workspace. No worker is started, so its jobs stay queued."""
    monkeypatch.setenv("GMB_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.setattr("gmb.jobs.queue.start_detached_process", lambda *arguments, **options: None)
    get_workspace.clear()
    yield Workspace.from_directory()
    get_workspace.clear()


@pytest.fixture
def dataset_entry(workspace, dataset):
    """A small dataset, selected on every page."""
    entry = import_dataset(workspace, str(dataset))
    workspace.set_selection("Data set", entry.id)
    workspace.set_selection("Subject", f"data {entry.id}")
    return entry


def run_page(page_name):
    import streamlit as st

    from gmb.storage.paths import RESOURCE_DIRECTORY

    paths = (RESOURCE_DIRECTORY / "pages").glob("[!_]*.py")
    st.navigation([st.Page(path, default=path.stem == page_name) for path in paths]).run()


@pytest.fixture
def open_page(workspace, monkeypatch):
    """Run a page by name. Each chart appears as a `json` element, because `AppTest` cannot run custom components."""
    monkeypatch.setattr("dashboard.components.charts._chart_component", lambda data, **_: st.json(data["figure"]))

    def open_page(page_name, **query_params):
        page = AppTest.from_function(run_page, args=(page_name,), default_timeout=120)
        page.query_params = query_params
        assert not page.run().exception
        return page

    return open_page
