"""Train a study's runs sequentially in this process, or on a cluster with one run at a time per worker."""

import threading
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from gmb.cluster import Cluster
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import ClusterError, format_error
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.locks import is_locked
from gmb.storage.process_state import LOCK_FILENAME
from gmb.training.preflight import open_training_dataset
from gmb.training.run_directory import RunDirectory

RunOutcome = tuple[RunDirectory, str | None]
"""A run and its error message, which is None unless it failed."""

_training_lock = threading.Lock()
"""Serializes the runs of a worker, because torch's random state is global to the process."""


def train_runs_locally(
    runs: Sequence[RunDirectory], dataset: SegmentationDataset, progress: ProgressCallback
) -> Generator[RunOutcome]:
    """Train `runs` in order and yield each outcome, until one is stopped."""
    for run in runs:
        yield run, _train_run(run, dataset, progress)
        if run.is_stop_requested:  # also if the run finished before it saw the request
            return


def train_runs_on_cluster(
    cluster: Cluster, runs: Sequence[RunDirectory], dataset: SegmentationDataset
) -> Generator[RunOutcome]:
    """Train `runs` on the cluster's workers, and yield each outcome in order of completion."""
    runs_by_directory = {str(run.path.absolute()): run for run in runs}
    arguments = [(directory, dataset.version) for directory in runs_by_directory]
    if runs and set(cluster.run_on_workers(compute_dataset_digest, arguments[0])) != {dataset.content_digest}:
        raise ClusterError(f"A worker has other data at {dataset.root} than the client. Use a shared file system.")
    try:
        for directory, error_message in cluster.map_unordered(train_in_worker, arguments, lambda thread_count: 1):
            yield runs_by_directory[directory], error_message
    finally:  # Dask cannot cancel a running task
        for run in runs:
            if run.is_process_alive:
                run.request_stop()


def compute_dataset_digest(argument: tuple[str, int], thread_count: int) -> str:
    """Return the content digest of a run's dataset on a worker. `argument` is (run directory, data version)."""
    directory, data_version = argument
    if not (run := RunDirectory(Path(directory))).manifest_path.exists():
        raise ClusterError(f"The worker cannot see {directory}. Put the study on a shared file system.")
    return open_training_dataset(run.read_config(), version=data_version).content_digest


def train_in_worker(argument: tuple[str, int], thread_count: int) -> tuple[str, str | None]:
    """Train the run of (run directory, data version), and return its directory and its error message."""
    import torch

    directory, data_version = argument
    run = RunDirectory(Path(directory))
    with _training_lock:
        while run.is_process_alive:  # a client that was killed left it training
            time.sleep(1)
        if not is_locked(run.path.parents[1] / LOCK_FILENAME):
            return directory, "The study was stopped."
        torch.set_num_threads(thread_count)
        # So that a new run gets the split of the study's earlier runs.
        return directory, _train_run(
            run, open_training_dataset(run.read_config(), version=data_version), ignore_progress
        )


def _train_run(run: RunDirectory, dataset: SegmentationDataset | None, progress: ProgressCallback) -> str | None:
    from gmb.training.launch import resume_training  # imports torch

    try:
        resume_training(run, progress, dataset=dataset, quiet=True)
    except Exception as error:  # the run's status has the error, and the other runs continue
        return f"It failed: {format_error(error)}"
    return None
