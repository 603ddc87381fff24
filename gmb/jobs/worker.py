"""The worker process of one queue. It runs each job in a child process, so that a crash ends only that job."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import cast

from gmb.errors import WorkspaceError
from gmb.jobs.queue import Job, JobQueue, JobStatus, QueueName, WorkerHandle
from gmb.runtime import build_module_command
from gmb.storage.locks import acquire_lock
from gmb.storage.process_state import ExecutionState

_POLL_INTERVAL_SECONDS = 0.2


class _DuplicateWorkerError(WorkspaceError):
    """Another worker serves the queue."""


def run_worker(queue: JobQueue, queue_name: QueueName) -> None:
    """Run the jobs of a queue in order of submission, and return when none is left."""
    handle = WorkerHandle(queue.directory, queue_name)
    handle.starting_path.unlink(missing_ok=True)
    with suppress(_DuplicateWorkerError):
        with acquire_lock(handle.lock_path, _DuplicateWorkerError(f"{handle.lock_path} is locked.")):
            while job := queue.find_next_job(queue_name):
                with suppress(FileNotFoundError):  # the job was stopped and deleted
                    _supervise_job(job)
        queue.resume_queue(queue_name)  # a job submitted since the last check started no worker


def _supervise_job(job: Job) -> None:
    """Start `job` and wait until it ends. It may be running already, if the previous worker was killed."""
    process = None
    while (status := job.get_status()).is_active:
        if status.state == ExecutionState.QUEUED and not job.status_path.exists():
            if process is None:
                try:
                    process = _start_job_process(job)
                except OSError as error:
                    _record_failure(job, f"Failed to start the job's process: {error}")
            elif process.poll() is not None and not job.is_process_alive and not job.status_path.exists():
                _record_early_exit(job, process.returncode)
        time.sleep(_POLL_INTERVAL_SECONDS)


def _record_early_exit(job: Job, return_code: int) -> None:
    """Write the status of a job whose process exited without writing one."""
    if return_code < 0:  # killed by a signal
        JobStatus(state=ExecutionState.INTERRUPTED).to_file(job.status_path)
    else:
        _record_failure(job, f"The job's process exited with status {return_code} before it started the command.")


def _record_failure(job: Job, message: str) -> None:
    JobStatus(state=ExecutionState.FAILED, error=message).to_file(job.status_path)


def _start_job_process(job: Job) -> subprocess.Popen[bytes]:
    command = build_module_command("gmb.cli.job_worker", job.directory)
    with job.log_path.open("ab") as log_file:
        return subprocess.Popen(command, stdout=log_file, stderr=log_file, start_new_session=True)


if __name__ == "__main__":
    run_worker(JobQueue(Path(sys.argv[1])), cast(QueueName, sys.argv[2]))
