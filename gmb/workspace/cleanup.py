"""Remove the temporary files that killed processes left in a workspace."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gmb.jobs.queue import JobQueue
from gmb.storage.atomic import TEMPORARY_PREFIX
from gmb.storage.locks import is_locked

_MIN_AGE_SECONDS = 3600
_DIRECTORIES = ("scenes", "models", "datasets", "zones", "runs", "studies", "comparisons", "jobs", "trash")
_TEMPORARY_NAME = re.compile(r"\.(draft|removed|gmb|gmb-parts)-[0-9a-f]{8}.*")


def remove_stale_temporary_files(root: Path, queue: JobQueue) -> None:
    """Remove stale temporary files, and the saved prediction blocks that no job can resume."""
    jobs = queue.get_jobs_by_output_path()
    active_output_paths = list(queue.get_active_jobs())
    resumable_directories = {output_path.parent for output_path in jobs}
    if root / "comparisons" in resumable_directories:
        resumable_directories.add(root / "comparisons" / "maps")
    for path in _find_temporary_paths(root, queue):
        if any(
            path.parent == output_path.parent or path.is_relative_to(output_path) for output_path in active_output_paths
        ):
            continue
        if path.name.startswith(".gmb-") and path.parent in resumable_directories:
            continue
        with suppress(OSError):  # a read-only workspace, or another process removed it
            if time.time() - path.lstat().st_mtime < _MIN_AGE_SECONDS:
                continue
            if path.is_dir(follow_symlinks=False):
                if not is_locked(path / "lock"):
                    shutil.rmtree(path)
            elif not is_locked(path):
                path.unlink()


def _find_temporary_paths(root: Path, queue: JobQueue) -> Iterator[Path]:
    yield from (path for path in root.glob(f"{TEMPORARY_PREFIX}*") if _TEMPORARY_NAME.fullmatch(path.name))
    yield from (path for path in queue.directory.glob("[0-9]*/") if not (path / "job.json").exists())
    for name in _DIRECTORIES:
        for parent, directory_names, file_names in (root / name).walk():
            yield from (parent / name for name in filter(_TEMPORARY_NAME.fullmatch, directory_names + file_names))
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]
