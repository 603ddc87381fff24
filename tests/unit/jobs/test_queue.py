"""The job queue, with real worker and job processes."""

import json
import os
import shutil

import psutil
import pytest

from gmb.errors import WorkspaceError
from gmb.jobs.execution import execute_job
from gmb.jobs.queue import Job, JobQueue, WorkerHandle
from gmb.jobs.worker import run_worker
from gmb.storage.locks import is_locked
from gmb.storage.process_state import ExecutionState
from tests.support.factories import wait_until
from tests.support.processes import find_descendant_process

# Replaces the CLI in job processes: `wait PATH` blocks until PATH exists, and `fail` raises.
STUB_JOB_WORKER = """
import sys, time
from pathlib import Path
from gmb.errors import Parameter, PixelSizeError
from gmb.jobs.execution import execute_job
from gmb.jobs.queue import Job

def run_command(arguments, progress):
    if arguments[0] == "fail":
        raise PixelSizeError(t"Set {Parameter('pixel_size')}.")
    while not Path(arguments[1]).exists():
        time.sleep(0.02)

execute_job(Job(Path(sys.argv[1])), run_command)
"""
SITE_CUSTOMIZATION = """
import pathlib, gmb.cli
gmb.cli.__path__.insert(0, str(pathlib.Path(__file__).parent))
"""


@pytest.fixture
def queue(tmp_path, monkeypatch):
    (tmp_path / "job_worker.py").write_text(STUB_JOB_WORKER)
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZATION)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    queue = JobQueue(tmp_path / "workspace" / "jobs")
    yield queue
    for job in queue.list_jobs():
        job.request_stop()
    wait_until(lambda: not queue.get_active_jobs())


@pytest.fixture
def idle_queue(tmp_path, monkeypatch):
    monkeypatch.setattr("gmb.jobs.queue.start_detached_process", lambda *arguments: None)
    return JobQueue(tmp_path / "workspace" / "jobs")


def submit_job(queue, name, *arguments):
    return queue.submit_job("mapping", queue.directory.parent / name, arguments)


def wait_for_state(job, state):
    """Poll the status file, because `Job.get_status` would restart the worker."""
    wait_until(lambda: job.status_path.exists() and json.loads(job.status_path.read_text())["state"] == state)


def kill_worker(queue):
    find_descendant_process(queue.directory).kill()
    wait_until(lambda: not is_locked(WorkerHandle(queue.directory, "mapping").lock_path))


def test_queue_has_one_worker_and_continues_after_job_is_killed(queue, tmp_path):
    killed = submit_job(queue, "killed", "wait", tmp_path / "never")
    stopped = submit_job(queue, "stopped", "wait", tmp_path)
    last = submit_job(queue, "last", "wait", tmp_path)
    wait_for_state(killed, ExecutionState.RUNNING)
    worker = find_descendant_process(queue.directory)
    (job_process,) = worker.children()
    assert last.get_status().state == ExecutionState.QUEUED
    assert find_descendant_process(last.directory) is None

    stopped.request_stop()
    assert stopped.get_status().state == ExecutionState.STOPPED
    job_process.kill()
    wait_for_state(last, ExecutionState.FINISHED)
    assert killed.get_status().state == ExecutionState.INTERRUPTED
    assert not stopped.log_path.exists()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_failed_job_stores_error_code_and_dashboard_message(queue):
    job = submit_job(queue, "a", "fail")
    wait_for_state(job, ExecutionState.FAILED)
    assert job.get_status().error_code == "PixelSizeError"
    assert job.get_status().error == "Set “Pixel size”."


@pytest.mark.slow
def test_running_job_survives_killed_worker_and_restarts_it(queue, tmp_path):
    first = submit_job(queue, "first", "wait", tmp_path / "release")
    second = submit_job(queue, "second", "wait", tmp_path)
    wait_for_state(first, ExecutionState.RUNNING)
    kill_worker(queue)
    (tmp_path / "release").touch()
    wait_for_state(second, ExecutionState.FINISHED)
    assert first.get_status().state == ExecutionState.FINISHED


@pytest.mark.slow
def test_status_query_restarts_worker_after_all_processes_are_killed(queue, tmp_path):
    first = submit_job(queue, "first", "wait", tmp_path / "never")
    second = submit_job(queue, "second", "wait", tmp_path)
    wait_for_state(first, ExecutionState.RUNNING)
    job_process = find_descendant_process(first.directory)
    kill_worker(queue)
    job_process.kill()
    assert second.get_status().state == ExecutionState.QUEUED
    wait_for_state(second, ExecutionState.FINISHED)
    assert first.get_status().state == ExecutionState.INTERRUPTED


@pytest.mark.slow
def test_job_fails_if_its_process_exits_before_starting(queue, tmp_path):
    (tmp_path / "job_worker.py").write_text("raise SystemExit(3)")
    job = submit_job(queue, "a", "fail")
    wait_for_state(job, ExecutionState.FAILED)
    assert "status 3" in job.get_status().error


@pytest.mark.parametrize(
    ("stored_state", "expected_state"),
    [(None, "interrupted"), ("queued", "interrupted"), ("running", "interrupted"), ("failed", "failed")],
)
def test_job_of_version_0_1_0_opens_and_can_be_resubmitted(idle_queue, stored_state, expected_state):
    job = Job(idle_queue.directory / "1")
    job.directory.mkdir(parents=True)
    job.spec_path.write_text('{"format": 1, "command": ["resume", "a"], "lane": "training", "subject": "runs/a"}')
    if stored_state:
        status = {"state": stored_state, "stage": "", "done": 0, "total": 0, "seconds_left": None, "error": None}
        job.status_path.write_text(json.dumps({"format": 1} | status))
    assert job.get_status().state == expected_state

    idle_queue.resubmit_job(job)
    (new_job,) = idle_queue.list_jobs()
    assert new_job.get_status().state == ExecutionState.QUEUED
    stored_spec = json.loads(new_job.spec_path.read_text())
    assert stored_spec["lane"] == "training"
    assert stored_spec["subject"] == "runs/a"


def test_queued_job_does_not_start_in_copied_workspace(idle_queue, tmp_path):
    submit_job(idle_queue, "a", "fail")
    (copied_job,) = JobQueue(shutil.copytree(idle_queue.directory, tmp_path / "copy" / "jobs")).list_jobs()
    assert copied_job.get_status().state == ExecutionState.INTERRUPTED


def test_job_fails_if_interpreter_is_missing(idle_queue, tmp_path, monkeypatch):
    job = submit_job(idle_queue, "a", "fail")
    monkeypatch.setattr("sys.executable", str(tmp_path / "deleted-python"))
    run_worker(idle_queue, "mapping")
    assert job.get_status().state == ExecutionState.FAILED
    assert "deleted-python" in job.get_status().error


def test_job_dismissed_during_process_startup_does_not_run(idle_queue, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    job = submit_job(idle_queue, "a", "fail")
    assert job.job_spec.command == ("fail",)  # the job's process caches the spec before it takes the lock
    job.request_stop()
    idle_queue.dismiss_job(job)
    executed_commands = []
    execute_job(job, lambda command, progress: executed_commands.append(command))
    assert executed_commands == []


def test_queued_job_cannot_be_dismissed(idle_queue):
    with pytest.raises(WorkspaceError, match="Stop it first"):
        idle_queue.dismiss_job(submit_job(idle_queue, "a", "fail"))


@pytest.mark.slow
def test_job_is_interrupted_if_its_process_is_killed_before_starting(queue, tmp_path):
    (tmp_path / "job_worker.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    wait_for_state(submit_job(queue, "a", "fail"), ExecutionState.INTERRUPTED)
