"""Removal, restoration and permanent deletion of workspace items, and cleanup of stale temporary files."""

import json
import os
import shutil

import pytest
from filelock import FileLock

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.errors import WorkspaceError
from gmb.experiments.plans import StudyPlan
from gmb.experiments.study import Study, StudyConfig
from gmb.jobs.queue import JobStatus
from gmb.models.checkpoint.header import read_model_card
from gmb.models.hub import DEFAULT_MODEL, get_bundled_models
from gmb.training.config import TrainingConfig
from gmb.training.run_directory import RunConfig, RunDirectory
from gmb.workspace import removal, run_service
from gmb.workspace.annotation_store import AnnotationRecord, get_annotations_path
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.factories import make_image, make_upload, write_raster

CHECKPOINT = get_bundled_models()[DEFAULT_MODEL]


@pytest.fixture
def model(workspace):
    with workspace.model_catalog.create_staging_directory() as staging_directory:
        return workspace.model_catalog.add_entry(
            staging_directory, "taught", [shutil.copy(CHECKPOINT, staging_directory / "model.safetensors")]
        )


@pytest.fixture
def scene(workspace, tmp_path):
    return import_scene(workspace, [make_upload(write_raster(tmp_path / "a.tif", make_image(64, 64)))])


def save_annotations(scene, model_id, count):
    path = get_annotations_path(scene.directory, model_id, read_model_card(CHECKPOINT).classes)
    path.parent.mkdir(exist_ok=True)
    AnnotationRecord(examples=((1.0, 2.0, 1),) * count).to_file(path)
    return path


def create_run(workspace, name, **settings):
    return RunDirectory.create_run(
        workspace.runs_directory / name, RunConfig(dataset="/data", recipe=TrainingConfig(**settings))
    )


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_scene_removal_names_its_contents(workspace, scene):
    save_annotations(scene, DEFAULT_MODEL, 3)
    (scene.directory / "checks").mkdir()
    reference_sample = ReferenceSample(of="x", classes=("a", "b"), points=((0, 0, 0),) * 4, labels=(0, 1))
    reference_sample.to_file(scene.directory / "checks" / "x.json")
    question = removal.describe_removal(workspace, scene.directory)
    assert "with 1 uploaded file, 3 Teach examples and 2 labelled points?" in question
    assert "not touched" not in question


def test_removed_scene_is_restored_unchanged(workspace, scene):
    save_annotations(scene, DEFAULT_MODEL, 3)
    expected = read_tree(scene.directory)
    workspace.move_to_trash(scene.directory)
    assert scene.id not in workspace.scene_catalog.load_entries()
    reopened = Workspace.from_directory(workspace.root)
    (item,) = reopened.trash.list_items()
    removal.restore_item(reopened, item)
    assert read_tree(scene.directory) == expected
    assert reopened.trash.list_items() == []


def test_restored_entry_gets_unused_name(workspace, scene, tmp_path):
    workspace.move_to_trash(scene.directory)
    import_scene(workspace, str(tmp_path / "a.tif"))
    removal.restore_item(workspace, workspace.trash.list_items()[0])
    assert workspace.scene_catalog.load_entries()[scene.id].name == "a.tif (2)"


def test_model_annotations_stay_until_permanent_deletion(workspace, scene, model):
    annotations_path = save_annotations(scene, model.id, 2)
    other_annotations_path = save_annotations(scene, DEFAULT_MODEL, 5)
    assert "the only copy, if it was taught here) and 2 Teach examples?" in removal.describe_removal(
        workspace, model.directory
    )
    workspace.move_to_trash(model.directory)
    assert annotations_path.exists()
    (item,) = workspace.trash.list_items()
    assert "2 Teach examples" in removal.describe_deletion(workspace, item)
    removal.delete_item(workspace, item)
    assert not annotations_path.exists()
    assert other_annotations_path.exists()
    assert list(workspace.trash.directory.iterdir()) == []


def test_run_removal_counts_checkpoints_and_annotations(workspace, scene):
    run = create_run(workspace, "first")
    shutil.copy(CHECKPOINT, run.best_checkpoint_path)
    save_annotations(scene, workspace.get_run_id(run.path), 1)
    assert "with 1 checkpoint and 1 Teach example?" in removal.describe_removal(workspace, run.path)


def test_run_removal_counts_files_that_user_added(workspace):
    run = create_run(workspace, "first")
    (run.path / "notes.txt").touch()
    write_raster(run.path / "figures" / "map.tif", make_image(8, 8))
    assert "with 2 other files?" in removal.describe_removal(workspace, run.path)


def test_new_run_does_not_take_name_of_removed_run(workspace):
    workspace.move_to_trash(create_run(workspace, "first").path)
    assert workspace.get_unused_directory(workspace.runs_directory, "first").name == "first-2"


def test_restore_does_not_replace_run_of_same_name(workspace):
    workspace.move_to_trash(create_run(workspace, "first", steps=1).path)
    run = create_run(workspace, "first", steps=2)
    with pytest.raises(WorkspaceError, match="exists"):
        removal.restore_item(workspace, workspace.trash.list_items()[0])
    assert run.read_config().recipe.steps == 2


def test_deleting_linked_run_keeps_target(workspace, tmp_path):
    target = RunDirectory.create_run(tmp_path / "elsewhere", RunConfig(dataset="/data", recipe=TrainingConfig()))
    workspace.runs_directory.mkdir()
    (workspace.runs_directory / "link").symlink_to(target.path)
    workspace.move_to_trash(workspace.runs_directory / "link")
    removal.delete_item(workspace, workspace.trash.list_items()[0])
    assert target.manifest_path.exists()


@pytest.mark.parametrize("template", ["--model {}", "--model={}", "--earlier={}"])
def test_removal_is_rejected_while_queued_job_reads_it(workspace, model, template):
    arguments = [argument.format(model.source_paths[0]) for argument in template.split()]
    job = workspace.queue.submit_job("mapping", workspace.root / "comparisons" / "a.json", ["predict", *arguments])
    with pytest.raises(WorkspaceError, match=r"job \(gmb predict\) needs it"):
        workspace.move_to_trash(model.directory)
    JobStatus(state="finished").to_file(job.status_path)
    workspace.move_to_trash(model.directory)


def test_dataset_removal_is_rejected_while_its_run_is_queued(workspace, tmp_path):
    with workspace.dataset_catalog.create_staging_directory() as staging_directory:
        entry = workspace.dataset_catalog.add_entry(staging_directory, "data", [tmp_path / "data"])
    run_service.launch_run(workspace, run_service.build_run_config(entry, "quick", TrainingConfig()), "first")
    with pytest.raises(WorkspaceError, match=r"job \(first\) needs it"):
        workspace.move_to_trash(entry.directory)


@pytest.mark.parametrize("setting", ["start", "teacher"])
def test_removal_is_rejected_until_dependent_run_finishes(workspace, model, setting):
    run = create_run(workspace, "student", **{setting: str(model.source_paths[0])})
    with pytest.raises(WorkspaceError, match="unfinished run student"):
        workspace.move_to_trash(model.directory)
    run.update_status(state="finished")
    workspace.move_to_trash(model.directory)


def test_removal_is_rejected_while_study_variant_starts_from_it(workspace):
    run = create_run(workspace, "first")
    shutil.copy(CHECKPOINT, run.best_checkpoint_path)
    plan = StudyPlan(grid={"start": ["random", str(run.path)]})
    Study(workspace.studies_directory / "starts").initialize_directory(
        StudyConfig.from_plan(RunConfig(dataset="/data", recipe=TrainingConfig()), plan)
    )
    with pytest.raises(WorkspaceError, match="unfinished study starts"):
        workspace.move_to_trash(run.path)


def test_removal_is_rejected_while_terminal_trains_run(workspace):
    run = create_run(workspace, "first")
    with FileLock(run.lock_path), pytest.raises(WorkspaceError, match="Stop it first"):
        workspace.move_to_trash(run.path)


def test_removal_is_rejected_while_other_entry_reads_its_upload(workspace, scene):
    import_scene(workspace, str(scene.source_paths[0]))
    with pytest.raises(WorkspaceError, match=r"library's a\.tif \(2\)"):
        workspace.move_to_trash(scene.directory)


def test_failed_resume_is_shown_on_stopped_run(workspace):
    run = create_run(workspace, "first")
    run.update_status(state="stopped")
    run_service.submit_resume_job(workspace, run.path)
    JobStatus(state="failed", error="The data has changed").to_file(workspace.queue.list_jobs()[0].status_path)
    assert run_service.list_runs(workspace)[0].error == "The data has changed"


def test_truncated_job_is_listed_and_can_be_dismissed(workspace):
    job = workspace.queue.submit_job("mapping", workspace.root / "a.tif", ["predict"])
    job.spec_path.write_text('{"format": 1, "comm')
    (summary,) = workspace.queue.list_unfinished_jobs()
    assert "job.json is corrupt" in summary.status.error
    workspace.queue.dismiss_job(summary.job)
    assert not job.directory.exists()


def test_job_of_newer_format_is_not_dismissed(workspace):
    job = workspace.queue.submit_job("mapping", workspace.root / "a.tif", ["predict"])
    job.spec_path.write_text(json.dumps({"format": 2}))
    with pytest.raises(WorkspaceError, match="Upgrade"):
        workspace.queue.dismiss_job(job)
    assert job.spec_path.exists()


def test_running_job_with_truncated_status_stays_active(workspace):
    job = workspace.queue.submit_job("mapping", workspace.root / "a.tif", ["predict"])
    job.status_path.write_text("{")
    with FileLock(job.lock_path):
        assert job.get_status().is_active


def create_old_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for old_path in (path, path.parent):
        os.utime(old_path, (0, 0))
    return path


@pytest.mark.parametrize(
    "name",
    [
        ".draft-0123456789ab.json",
        "runs/first/.draft-01234567-0123456789ab.safetensors",
        "studies/a/b/seed-0/.draft-0123456789ab.json",
        "scenes/sample/maps/a/.gmb-parts-01234567/job/0-0.tif",
        "comparisons/maps/.gmb-parts-01234567/job/0-0.tif",
        "trash/.removed-0123456789abcdef/a.tif",
        "jobs/0123/log.txt",
    ],
)
def test_open_removes_stale_temporary_file(workspace, name):
    path = create_old_file(workspace.root / name)
    os.utime(path.parent.parent, (0, 0))
    Workspace.from_directory(workspace.root)
    assert not path.exists()


def test_open_keeps_blocks_that_interrupted_job_can_resume(workspace):
    directory = workspace.scene_catalog.directory / "sample" / "maps" / "a"
    block = create_old_file(directory / ".gmb-parts-01234567" / "0-0.tif")
    job = workspace.queue.submit_job("mapping", directory / "0_0_9_9.tif", ["predict"])
    JobStatus(state="running").to_file(job.status_path)
    Workspace.from_directory(workspace.root)
    assert block.exists()
