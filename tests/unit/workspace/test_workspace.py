"""The workspace and its queue."""

import json
import shutil

import pytest
import rasterio.shutil

from gmb.errors import SceneError, WorkspaceError
from gmb.workspace import run_service
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.factories import make_image, make_upload, wait_until, write_raster
from tests.support.processes import find_descendant_process
from tests.support.workspaces import launch_tiny_run, open_workspace


@pytest.fixture
def workspace(tmp_path):
    """Overrides the package's fixture with a workspace whose jobs run."""
    with open_workspace(tmp_path / "workspace") as workspace:
        yield workspace


def get_run_states(workspace):
    return {summary.name: summary.state for summary in run_service.list_runs(workspace)}


@pytest.mark.slow
def test_runs_execute_in_order_and_report_final_state(workspace, dataset):
    launch_tiny_run(workspace, dataset, "long", steps=10**6)
    launch_tiny_run(workspace, dataset, "withdrawn")
    launch_tiny_run(workspace, dataset, "broken", start="absent.pth")
    launch_tiny_run(workspace, dataset, "long", steps=1)
    wait_until(lambda: run_service.list_runs(workspace)[-1].step)
    assert get_run_states(workspace) == {
        "long": "running",
        "withdrawn": "queued",
        "broken": "queued",
        "long-2": "queued",
    }
    _, _, withdrawn_run, long_run = run_service.list_runs(workspace)
    with pytest.raises(WorkspaceError, match="Stop it first"):
        workspace.move_to_trash(long_run.run.path)
    withdrawn_run.request_stop()
    long_run.request_stop()
    wait_until(lambda: not workspace.queue.get_active_jobs())
    assert get_run_states(workspace) == {
        "long": "stopped",
        "withdrawn": "stopped",
        "broken": "failed",
        "long-2": "finished",
    }
    assert "absent.pth" in run_service.list_runs(workspace)[1].error
    assert "Run long-2" in [entry.name for entry in workspace.load_model_entries().values()]


@pytest.mark.slow
def test_killed_job_is_interrupted_and_next_job_runs(workspace, dataset):
    launch_tiny_run(workspace, dataset, "killed", steps=10**6)
    launch_tiny_run(workspace, dataset, "next", steps=1)
    wait_until(lambda: get_run_states(workspace)["killed"] == "running")
    find_descendant_process(workspace.queue.list_jobs()[0].directory).kill()
    wait_until(lambda: get_run_states(workspace) == {"killed": "interrupted", "next": "finished"})


def test_scene_removal_keeps_external_file(workspace, tmp_path):
    path = write_raster(tmp_path / "mine.tif", make_image())
    workspace.move_to_trash(import_scene(workspace, f" '{path.as_uri()}' ").directory)
    assert path.exists()
    assert list(workspace.scene_catalog.load_entries()) == ["sample"]


def test_upload_stays_in_entry_directory_and_moves_with_workspace(workspace, tmp_path):
    entry = import_scene(workspace, [make_upload(write_raster(tmp_path / "a.tif", make_image()), r"..\..\../up.tif")])
    moved_workspace = Workspace.from_directory(shutil.move(workspace.root, tmp_path / "elsewhere"))
    moved_entry = moved_workspace.scene_catalog.load_entries()[entry.id]
    assert moved_entry.source_paths == [moved_entry.directory / "files" / "up.tif"]
    assert moved_entry.source_paths[0].exists()


def test_uploaded_vrt_may_reference_only_uploaded_files(workspace, tmp_path):
    source = write_raster(tmp_path / "a.tif", make_image())
    vrt = tmp_path / "a.vrt"
    rasterio.shutil.copy(source, vrt, driver="VRT")
    assert import_scene(workspace, [make_upload(vrt), make_upload(source)]).name == "a.vrt"
    vrt.write_text(vrt.read_text().replace('relativeToVRT="1">', f'relativeToVRT="0">{tmp_path}/'))
    with pytest.raises(SceneError, match=r"^a\.vrt refers to a\.tif"):
        import_scene(workspace, [make_upload(vrt)])
    assert len(list(workspace.scene_catalog.directory.iterdir())) == 1


def test_corrupt_entry_does_not_hide_other_entries(workspace, tmp_path):
    corrupt_entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image())))
    valid_entry = import_scene(workspace, str(write_raster(tmp_path / "b.tif", make_image())))
    (corrupt_entry.directory / "entry.json").write_text("{")
    assert list(workspace.scene_catalog.load_entries()) == ["sample", valid_entry.id]
    assert "entry.json is corrupt" in workspace.scene_catalog.load_errors[0]


def test_newer_workspace_format_requires_upgrade(workspace):
    (workspace.root / "workspace.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(WorkspaceError, match="Upgrade"):
        Workspace.from_directory(workspace.root)
