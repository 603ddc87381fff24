"""Fixtures of the workspace tests."""

import pytest

from gmb.workspace.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A workspace whose jobs stay queued, because no worker is started."""
    monkeypatch.setattr("gmb.jobs.queue.start_detached_process", lambda *arguments: None)
    return Workspace.from_directory(tmp_path / "workspace")
