"""Queue `gmb` commands as background jobs, which outlive the browser tab and the server.

Each queue that has jobs has one worker process (`gmb.jobs.worker`), which runs each job in a child process.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from gmb.errors import WorkspaceError
from gmb.operating_system import quote_command, start_detached_process
from gmb.runtime import build_module_command
from gmb.storage.locks import acquire_blocking_lock, is_locked
from gmb.storage.process_state import ExecutionState, ProcessState, ProcessStatus
from gmb.storage.records import CorruptRecordError, VersionedRecord

QueueName = Literal["training", "mapping", "display"]
"""Each queue runs one job at a time. There are several, so that a prediction never waits for training."""
MAX_ACTIVE_JOBS = 64
_WORKER_START_TIMEOUT_SECONDS = 30


class JobSpec(VersionedRecord):
    """The contents of `job.json`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    command: tuple[str, ...]
    queue_name: QueueName = Field(validation_alias="lane", serialization_alias="lane")
    output_path: str = Field(validation_alias="subject", serialization_alias="subject")
    """Relative to the workspace."""
    directory: str | None = None
    """The job's directory at submission. `command` has absolute paths, so a moved or copied job must not start."""


class JobStatus(ProcessStatus):
    """The contents of `standing.json`. `error` is formatted for the dashboard."""

    stage: str = ""
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    error_code: str | None = None
    """The `GmbError.code` of the exception that ended the job."""


class WorkerHandle:
    """Starts the worker process of one queue."""

    def __init__(self, jobs_directory: Path, queue_name: QueueName) -> None:
        self.lock_path = jobs_directory / f".{queue_name}.lock"
        self.starting_path = jobs_directory / f".{queue_name}.starting"
        self._log_path = jobs_directory / f".{queue_name}.log"
        self._command = build_module_command("gmb.jobs.worker", jobs_directory.absolute(), queue_name)

    def ensure_started(self) -> None:
        """Start the worker unless it is running or starting. A duplicate fails to get the lock, and exits."""
        with suppress(FileNotFoundError):
            if time.time() - self.starting_path.stat().st_mtime < _WORKER_START_TIMEOUT_SECONDS:
                return
        if not is_locked(self.lock_path):
            self.starting_path.touch()
            start_detached_process(self._command, self._log_path)


class Job(ProcessState[JobStatus]):
    """A job's directory. It has no status file until the job starts."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "standing.json", JobStatus)
        self.directory = directory
        self.spec_path = directory / "job.json"
        self.log_path = directory / "log.txt"

    @cached_property
    def job_spec(self) -> JobSpec:
        return JobSpec.from_file(self.spec_path)

    def get_status(self) -> JobStatus:
        """Return the status. For a queued job, also restart the queue's worker if it has died."""
        try:
            if self.status_path.exists():
                return super().get_status()
            return self._get_unstarted_status()
        except FileNotFoundError:  # the job was pruned
            return JobStatus(state=ExecutionState.FINISHED)
        except WorkspaceError as error:
            if self.is_process_alive:
                return JobStatus(state=ExecutionState.RUNNING)
            return JobStatus(state=ExecutionState.FAILED, error=str(error), error_code=error.code)

    def _get_unstarted_status(self) -> JobStatus:
        spec = JobSpec.from_file(self.spec_path)  # not the cached one, so that a pruned job raises
        if self.is_process_alive:
            return JobStatus(state=ExecutionState.RUNNING)
        if self.is_stop_requested:
            return JobStatus(state=ExecutionState.STOPPED)
        if spec.directory != str(self.directory.resolve()):
            return JobStatus(state=ExecutionState.INTERRUPTED)
        with suppress(OSError):  # the workspace may be read-only
            WorkerHandle(self.directory.parent, spec.queue_name).ensure_started()
        return JobStatus(state=ExecutionState.QUEUED)

    def read_log_tail(self, max_characters: int = 4000) -> str:
        with suppress(FileNotFoundError):
            return self.log_path.read_text("utf-8", errors="replace")[-max_characters:]
        return ""

    def delete_directory(self) -> None:
        self.spec_path.unlink()
        shutil.rmtree(self.directory, ignore_errors=True)


class JobSummary(NamedTuple):
    job: Job
    status: JobStatus
    job_spec: JobSpec | None
    """None if `job.json` cannot be read."""


class JobQueue:
    """The jobs of all queues in a workspace, with one subdirectory per job."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_jobs(self) -> list[Job]:
        """List all jobs, oldest first."""
        return [Job(path.parent) for path in sorted(self.directory.glob("*/job.json"))]

    def get_jobs_by_output_path(self) -> dict[Path, Job]:
        """Return the newest job for each output path, skipping jobs whose `job.json` cannot be read."""
        jobs = {}
        for job in self.list_jobs():
            with suppress(FileNotFoundError, WorkspaceError):
                jobs[self.directory.parent / job.job_spec.output_path] = job
        return jobs

    def get_active_jobs(self, under: Path | None = None) -> dict[Path, Job]:
        """Return the queued and running jobs by output path, optionally only those `under` a directory."""
        jobs = self.get_jobs_by_output_path().items()
        return {path: job for path, job in jobs if path.is_relative_to(under or path) and job.get_status().is_active}

    def find_unfinished_job(self, output_path: Path) -> Job | None:
        """Return the job for `output_path` if it is active, stopped, interrupted or failed."""
        job = self.get_jobs_by_output_path().get(output_path)
        return job if job and job.get_status().state != ExecutionState.FINISHED else None

    def find_next_job(self, queue_name: QueueName) -> Job | None:
        """Return the oldest active job of a queue."""
        for job in self.list_jobs():
            with suppress(FileNotFoundError, WorkspaceError):
                if job.job_spec.queue_name == queue_name and job.get_status().is_active:
                    return job
        return None

    def resume_queue(self, queue_name: QueueName) -> None:
        """Start a queue's worker if the queue has active jobs and no worker."""
        if self.find_next_job(queue_name):
            WorkerHandle(self.directory, queue_name).ensure_started()

    def submit_job(self, queue_name: QueueName, output_path: Path, arguments: Sequence[object]) -> Job:
        """Queue the command `gmb ARGUMENTS`. If a job for `output_path` is already active, return that job."""
        with acquire_blocking_lock(self.directory):
            active_jobs = self.get_active_jobs()
            if output_path in active_jobs:
                return active_jobs[output_path]
            if len(active_jobs) >= MAX_ACTIVE_JOBS:
                raise WorkspaceError(
                    f"{MAX_ACTIVE_JOBS} jobs are waiting already. Stop some, or queue many runs as one study."
                )
            self.prune_jobs(output_path)
            job = Job(self.directory / f"{time.time_ns():020}")
            job.directory.mkdir(parents=True)
            JobSpec(
                command=tuple(map(str, arguments)),
                queue_name=queue_name,
                output_path=output_path.relative_to(self.directory.parent).as_posix(),
                directory=str(job.directory.resolve()),
            ).to_file(job.spec_path)
            WorkerHandle(self.directory, queue_name).ensure_started()
            return job

    def resubmit_job(self, job: Job) -> None:
        spec = job.job_spec
        self.submit_job(spec.queue_name, self.directory.parent / spec.output_path, spec.command)

    def prune_jobs(self, under: Path | None = None) -> None:
        """Delete the finished jobs, and all inactive jobs whose output path is `under` a path."""
        for output_path, job in self.get_jobs_by_output_path().items():
            with suppress(FileNotFoundError):
                status = job.get_status()
                is_superseded = under and output_path.is_relative_to(under) and not status.is_active
                if status.state == ExecutionState.FINISHED or is_superseded:
                    job.delete_directory()

    def list_unfinished_jobs(self) -> list[JobSummary]:
        """List every job that has not finished, newest first, including those with an unreadable `job.json`."""
        summaries = []
        for job in reversed(self.list_jobs()):
            status = job.get_status()
            if status.state == ExecutionState.FINISHED:
                continue
            try:
                summaries.append(JobSummary(job, status, job.job_spec))
            except FileNotFoundError:
                continue
            except WorkspaceError as error:
                if not job.is_process_alive:
                    status = JobStatus(state=ExecutionState.FAILED, error=str(error), error_code=error.code)
                summaries.append(JobSummary(job, status, None))
        return summaries

    def dismiss_job(self, job: Job) -> None:
        """Delete a job that has ended. Raises `WorkspaceError` if it is active or has a later format."""
        with acquire_blocking_lock(self.directory), suppress(FileNotFoundError):
            if job.is_process_alive or job.get_status().is_active:
                raise WorkspaceError("The job is queued or running. Stop it first.")
            with suppress(CorruptRecordError):
                JobSpec.from_file(job.spec_path)
            job.delete_directory()


def format_command_line(arguments: Sequence[object]) -> str:
    """Format `gmb ARGUMENTS` for this system's shell."""
    return quote_command(["gmb", *map(str, arguments)])
