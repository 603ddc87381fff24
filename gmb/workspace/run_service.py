"""Launch and list the workspace's training runs and studies."""

import json
import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Self

from gmb.config import PredictionConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import GmbError
from gmb.experiments.study import Study, StudyConfig
from gmb.jobs.queue import Job
from gmb.storage.atomic import write_text_atomically
from gmb.storage.locks import acquire_blocking_lock
from gmb.storage.paths import sanitize_filename
from gmb.storage.process_state import ExecutionState
from gmb.storage.records import VersionedRecord
from gmb.tables import Table
from gmb.training.config import TrainingConfig
from gmb.training.metrics_log import parse_mmseg_scalars
from gmb.training.run_directory import RunConfig, RunDirectory
from gmb.training.throughput import Throughput, make_timing_config, measure_throughput
from gmb.workspace.catalog import CatalogEntry, UploadedFile
from gmb.workspace.workspace import Workspace

_IMPORT_RECORD_FILENAME = "imported.json"
_timing_lock = threading.Lock()


class ImportedRunRecord(VersionedRecord):
    """The record of a metrics log imported from another tool."""

    file: str
    steps: int
    best: float | None


class UntrainableState(StrEnum):
    """The state of a listed run that has no usable configuration."""

    IMPORTED = "imported"
    CORRUPT = "damaged"


@dataclass(frozen=True)
class TrainingTemplate:
    """The initial values of the training form. `overrides` are the fields that differ from the recipe."""

    architecture_name: str
    recipe_name: str
    overrides: Mapping[str, object]

    @classmethod
    def from_run_config(cls, config: RunConfig) -> Self:
        """Return the values that clone a run."""
        return cls(config.recipe.arch.lower(), config.recipe_name, config.get_recipe_overrides())


@dataclass(frozen=True)
class RunSummary:
    """A run's state and progress, combined with those of its job."""

    run: RunDirectory
    state: ExecutionState | UntrainableState
    model_name: str = ""
    step: int = 0
    total_steps: int = 0
    best_miou: float | None = None
    error: str | None = None
    job: Job | None = None

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def is_active(self) -> bool:
        return self.state in (ExecutionState.QUEUED, ExecutionState.RUNNING)

    @property
    def is_resumable(self) -> bool:
        return isinstance(self.state, ExecutionState) and not self.is_active and self.state != ExecutionState.FINISHED

    def request_stop(self) -> None:
        if self.job and self.job.get_status().is_active:
            self.job.request_stop()
        elif self.state == ExecutionState.RUNNING:  # started from a terminal
            self.run.request_stop()


def build_run_config(
    dataset_entry: CatalogEntry, recipe_name: str, training_config: TrainingConfig, explicit_keys: Iterable[str] = ()
) -> RunConfig:
    """Build the config of a run on `dataset_entry`. `explicit_keys` are the fields that the user set."""
    return RunConfig(
        dataset=str(dataset_entry.source_paths[0]),
        labels=dataset_entry.manifest.labels,
        reading=dataset_entry.reader_config,
        recipe_name=recipe_name,
        recipe=training_config,
        explicit_keys=tuple(explicit_keys),
    )


def estimate_training_seconds(
    workspace: Workspace, configs: Iterable[TrainingConfig], dataset: SegmentationDataset
) -> float:
    """Estimate the total duration of runs on this machine. Each distinct workload is timed once, in a subprocess."""
    validation_pixel_count = sum(math.prod(sample.bounds.shape) for sample in dataset.get_split("val"))
    seconds = 0.0
    for config in configs:
        timing_config = make_timing_config(config)
        throughput = workspace.resources.get_or_create(
            "throughput", timing_config, partial(_measure_exclusively, timing_config), max_size=256
        )
        seconds += throughput.estimate_seconds(config, validation_pixel_count)
    return seconds


def _measure_exclusively(config: TrainingConfig) -> Throughput:
    with _timing_lock:  # concurrent measurements would slow each other down
        return measure_throughput(config)


def launch_run(workspace: Workspace, run_config: RunConfig, name: str) -> RunDirectory:
    """Create a run directory named after `name` or else the architecture, and queue its job."""
    directory = _launch(
        workspace,
        workspace.runs_directory,
        name or run_config.recipe.arch,
        has_same_config=lambda path: RunDirectory(path).read_config() == run_config,
        create_directory=lambda path: RunDirectory.create_run(path, run_config),
    )
    return RunDirectory(directory)


def launch_study(workspace: Workspace, study_config: StudyConfig, name: str) -> Study:
    """Create a study directory named after `name`, and queue its job."""
    directory = _launch(
        workspace,
        workspace.studies_directory,
        name or "study",
        has_same_config=lambda path: Study(path).load_config() == study_config,
        create_directory=lambda path: Study(path).initialize_directory(study_config),
    )
    return Study(directory)


def _launch(
    workspace: Workspace,
    parent: Path,
    name: str,
    *,
    has_same_config: Callable[[Path], bool],
    create_directory: Callable[[Path], object],
) -> Path:
    """Create and queue a directory, unless an active job has the same name and config (a double click)."""
    name_pattern = rf"{re.escape(sanitize_filename(name))}(-\d+)?"
    with acquire_blocking_lock(parent):
        for directory in workspace.queue.get_active_jobs(parent):
            if re.fullmatch(name_pattern, directory.name) and has_same_config(directory):
                return directory
        directory = workspace.get_unused_directory(parent, name)
        create_directory(directory)
        submit_resume_job(workspace, directory)
    return directory


def submit_resume_job(workspace: Workspace, directory: Path) -> None:
    """Queue a job that starts or resumes the run or study in `directory`."""
    workspace.queue.submit_job("training", directory, ["resume", directory])


def ensure_dataset_entry(workspace: Workspace, run_config: RunConfig) -> CatalogEntry:
    """Return the catalog entry of a run's dataset, adding it again if it was removed."""
    settings = PredictionConfig(**run_config.reading.get_overrides())
    for entry in workspace.dataset_catalog.load_entries().values():
        if (entry.source_paths, entry.manifest.labels, entry.reader_config) == (
            [Path(run_config.dataset)],
            run_config.labels,
            run_config.reading,
        ):
            return entry
    with workspace.dataset_catalog.create_staging_directory() as staging_directory:
        path = Path(run_config.dataset)
        return workspace.dataset_catalog.add_entry(
            staging_directory, path.name, [path], labels=run_config.labels, settings=settings
        )


def import_metrics_log(workspace: Workspace, upload: UploadedFile, name: str) -> RunDirectory:
    """Import an MMSegmentation `scalars.json` as a run that has only metrics."""
    lines = parse_mmseg_scalars(bytes(upload.getbuffer()), upload.name)
    with acquire_blocking_lock(workspace.runs_directory):
        run = RunDirectory(workspace.get_unused_directory(workspace.runs_directory, name or Path(upload.name).stem))
        run.path.mkdir(parents=True)
    write_text_atomically(run.metrics_path, "".join(json.dumps(line) + "\n" for line in lines))
    best = max((line["mIoU"] for line in lines if "mIoU" in line), default=None)
    ImportedRunRecord(file=upload.name, steps=lines[-1]["step"], best=best).to_file(run.path / _IMPORT_RECORD_FILENAME)
    return run


def has_runs(workspace: Workspace) -> bool:
    """Return whether the workspace has a run, without reading any."""
    return any(workspace.runs_directory.glob("[!.]*/*.json"))


def list_runs(workspace: Workspace) -> list[RunSummary]:
    """Return all runs, newest first. An unreadable run is listed with its error."""
    jobs = workspace.queue.get_jobs_by_output_path()
    dated_summaries = []
    for directory in workspace.runs_directory.glob("[!.]*/"):
        run = RunDirectory(directory)
        import_path = directory / _IMPORT_RECORD_FILENAME
        try:
            if import_path.exists():
                record = ImportedRunRecord.from_file(import_path)
                summary = RunSummary(
                    run, UntrainableState.IMPORTED, "MMSegmentation", record.steps, record.steps, record.best
                )
                dated_summaries.append((_get_modified_time(import_path), summary))
            elif run.manifest_path.exists():
                dated_summaries.append((run.read_manifest().created, _summarize_run(run, jobs.get(directory))))
        except GmbError as error:
            dated_summaries.append(("", RunSummary(run, UntrainableState.CORRUPT, error=str(error))))
    return [summary for _, summary in sorted(dated_summaries, key=lambda item: item[0], reverse=True)]


def build_runs_table(summaries: Sequence[RunSummary]) -> Table:
    """Build a table with one row per run."""
    return Table(
        [
            {
                "run": summary.name,
                "state": summary.state.value,
                "model": summary.model_name,
                "step": summary.step,
                "steps": summary.total_steps,
                "best mIoU on val": summary.best_miou,
            }
            for summary in summaries
        ]
    )


def list_studies(workspace: Workspace) -> list[Study]:
    """Return all studies, newest first."""
    config_paths = sorted(workspace.studies_directory.glob("[!.]*/study.json"), key=_get_modified_time, reverse=True)
    return [Study(path.parent) for path in config_paths]


def _summarize_run(run: RunDirectory, job: Job | None) -> RunSummary:
    # Read the job first: it outlives its run, so a normal exit is never reported as a crash.
    job_status = job.get_status() if job else None
    status = run.get_status()
    recipe = run.read_config().recipe
    state = status.state
    error = status.error
    step = status.step
    if state == ExecutionState.RUNNING:
        step = run.get_last_logged_step()
    elif (
        job_status
        and state != ExecutionState.FINISHED
        and (job_status.is_active or job_status.error or state == ExecutionState.NEW)
    ):
        state = job_status.state
        error = job_status.error
    best = status.best.miou if status.best else None
    return RunSummary(run, state, status.model or recipe.arch, step, recipe.steps, best, error, job)


def _get_modified_time(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
