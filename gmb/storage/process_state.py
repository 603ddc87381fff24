"""The files through which other processes observe and stop the process that works in a directory.

The process holds `.lock` while it runs, polls for `.stop`, and writes its status to a JSON file. The operating system
releases the lock when the process dies, so an active status without a lock holder means a crash.
"""

from enum import StrEnum
from pathlib import Path

from gmb.storage.locks import is_locked
from gmb.storage.records import VersionedRecord

LOCK_FILENAME = ".lock"


class ExecutionState(StrEnum):
    """The state of a job or a training run."""

    NEW = "new"
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    """Ended early on request."""
    FAILED = "failed"
    """Ended with an exception."""
    INTERRUPTED = "interrupted"
    """The process died without recording an outcome."""


class ProcessStatus(VersionedRecord):
    """The fields that the statuses of jobs and runs have in common."""

    state: ExecutionState = ExecutionState.NEW
    error: str | None = None

    @property
    def is_active(self) -> bool:
        return self.state in (ExecutionState.QUEUED, ExecutionState.RUNNING)


class ProcessState[StatusT: ProcessStatus]:
    """The lock, stop file and status file of one directory."""

    def __init__(self, status_path: Path, status_type: type[StatusT]) -> None:
        self.status_path = status_path
        self.lock_path = status_path.with_name(LOCK_FILENAME)
        self.stop_path = status_path.with_name(".stop")
        self._status_type = status_type

    @property
    def is_process_alive(self) -> bool:
        return is_locked(self.lock_path)

    @property
    def is_stop_requested(self) -> bool:
        return self.stop_path.exists()

    def request_stop(self) -> None:
        self.stop_path.touch()

    def get_status(self) -> StatusT:
        """Return the stored status, with the state `INTERRUPTED` if it is active and its process is dead."""
        status = self._read_status()
        if status.is_active and not self.is_process_alive:
            status = self._read_status()  # the process may have exited normally after the first read
            if status.is_active:
                return status.model_copy(update={"state": ExecutionState.INTERRUPTED})
        return status

    def _read_status(self) -> StatusT:
        return self._status_type.from_file(self.status_path)
