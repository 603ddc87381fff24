"""Crash a workload repeatedly. A workload is a function of (source, output directory) that resumes when called again.

Both generators first run the workload without a crash, and leave its output in `root / "reference"`. They then yield
(output directory, whether the workload completed) after each attempt.
"""

import multiprocessing
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

SIGKILL_COUNT = 20
_IMMUTABLE_SUFFIXES = (".safetensors", ".tif")


def crash_at_commit_points(workload, source, root, pattern="**"):
    """Simulate a crash before each rename whose destination matches `pattern`, and one after the last rename.

    A crash is a snapshot of the output directory. Unlike an exception, it skips all cleanup code, as SIGKILL does.
    Destinations that differ only in digits are one commit point, which crashes at its last occurrence.
    """
    directory = root / "output"
    snapshots = {}

    def take_snapshot(commit_point):
        snapshot = snapshots.setdefault(commit_point, root / f"snapshot-{len(snapshots)}")
        shutil.rmtree(snapshot, ignore_errors=True)
        shutil.copytree(directory, snapshot, copy_function=_link_or_copy)

    def wrap_rename(rename):
        def rename_with_snapshots(old_path, new_path):
            if not Path(new_path).is_relative_to(directory):
                return rename(old_path, new_path)
            relative_path = Path(new_path).relative_to(directory)
            if relative_path.full_match(pattern):
                take_snapshot(re.sub(r"[0-9a-f]{6,}|\d+", "N", relative_path.as_posix()))
            rename(old_path, new_path)
            return take_snapshot("after the last rename")

        return rename_with_snapshots

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", wrap_rename(os.replace))
        patch.setattr(os, "rename", wrap_rename(os.rename))
        workload(source, directory)
    directory.rename(root / "reference")
    assert len(snapshots) > 1
    for commit_point, snapshot in snapshots.items():
        print(f"Crash at: {commit_point}")
        snapshot.rename(directory)
        yield directory, False
        workload(source, directory)
        yield directory, True
        shutil.rmtree(directory)


def crash_with_sigkill(workload, source, root):
    """Run the workload in child processes, and kill `SIGKILL_COUNT` of them at random times."""
    context = multiprocessing.get_context("forkserver")
    # With the imports preloaded, the signals interrupt the workload itself.
    context.set_forkserver_preload([workload.__module__, "gmb.training.launch", "gmb.models.families.segformer"])

    def run_process(target, *arguments, timeout=None):
        process = context.Process(target=target, args=arguments)
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode == 0

    run_process(time.sleep, 0)  # starts the fork server outside the timing
    start_time = time.monotonic()
    run_process(workload, source, root / "reference")
    duration = time.monotonic() - start_time
    rng = random.Random(0)
    kill_count = 0
    completed_count = 0
    while kill_count < SIGKILL_COUNT:
        directory = root / str(completed_count)
        is_complete = run_process(workload, source, directory, timeout=rng.uniform(0, 0.8 * duration))
        yield directory, is_complete
        if is_complete:
            completed_count += 1
        else:
            kill_count += 1
    directory = root / str(completed_count)
    yield directory, run_process(workload, source, directory)


def _link_or_copy(source, destination):
    if Path(source).suffix in _IMMUTABLE_SUFFIXES:
        os.link(source, destination)
    else:
        shutil.copy2(source, destination)
