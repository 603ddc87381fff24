"""Execute one job in this process, and record its progress and outcome."""

import _thread
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence

from gmb.errors import GmbError, Parameter, WorkspaceError, format_error
from gmb.jobs.queue import Job, JobQueue, JobStatus
from gmb.progress import ProgressCallback
from gmb.storage.locks import acquire_lock
from gmb.storage.process_state import ExecutionState

_POLL_INTERVAL_SECONDS = 0.3
_STATUS_INTERVAL_SECONDS = 0.3
_SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM

type CommandHandler = Callable[[Sequence[str], ProgressCallback], None]


def execute_job(job: Job, command_handler: CommandHandler) -> None:
    """Run the command of a queued job. A stop request, SIGINT and SIGTERM end it in the state `STOPPED`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process may inherit SIG_IGN
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_SIGTERM_EXIT_STATUS))  # so that `finally` blocks run
    spec = job.job_spec
    with acquire_lock(job.lock_path, WorkspaceError(f"{job.directory} is already running.")):
        # A job that is stopped and deleted while this process starts loses its stop file too.
        if job.status_path.exists() or job.is_stop_requested or not job.spec_path.exists():
            return
        outcome = _run_command(job, command_handler)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        outcome.to_file(job.status_path)
    JobQueue(job.directory.parent).resume_queue(spec.queue_name)  # in case the worker was killed


def _run_command(job: Job, command_handler: CommandHandler) -> JobStatus:
    try:
        JobStatus(state=ExecutionState.RUNNING, stage="Starting").to_file(job.status_path)
        threading.Thread(target=_interrupt_on_stop_request, args=[job], daemon=True).start()
        command_handler(job.job_spec.command, _ProgressWriter(job))
    except KeyboardInterrupt:
        return JobStatus(state=ExecutionState.STOPPED)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == _SIGTERM_EXIT_STATUS:
            return JobStatus(state=ExecutionState.STOPPED)
        traceback.print_exc()
        return JobStatus(
            state=ExecutionState.FAILED,
            error=format_error(error, Parameter.to_form_label),
            error_code=error.code if isinstance(error, GmbError) else None,
        )
    return JobStatus(state=ExecutionState.STOPPED if job.is_stop_requested else ExecutionState.FINISHED)


def _interrupt_on_stop_request(job: Job) -> None:
    """Simulate SIGINT, so that a job stops exactly as its command does on Ctrl+C."""
    while not job.is_stop_requested:
        time.sleep(_POLL_INTERVAL_SECONDS)
    _thread.interrupt_main()


class _ProgressWriter:
    """A progress callback that writes the job's status, with an estimate of the current stage's remaining time."""

    def __init__(self, job: Job) -> None:
        self._status_path = job.status_path
        self._stage = ""
        self._stage_start_count = 0
        self._stage_start_time = 0.0
        self._write_time = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage = stage
            self._stage_start_count = done
            self._stage_start_time = now
        elif now - self._write_time < _STATUS_INTERVAL_SECONDS:
            return
        seconds_left = None
        if done > self._stage_start_count:
            seconds_left = (total - done) * (now - self._stage_start_time) / (done - self._stage_start_count)
        status = JobStatus(state=ExecutionState.RUNNING, stage=stage, done=done, total=total, seconds_left=seconds_left)
        status.to_file(self._status_path)
        self._write_time = now
