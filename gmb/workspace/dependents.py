"""Find the jobs, runs, studies and entries that still need a directory of the workspace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gmb.errors import GmbError, WorkspaceError, format_list
from gmb.experiments.study import Study
from gmb.storage.locks import is_locked
from gmb.storage.paths import parse_path
from gmb.storage.process_state import ExecutionState
from gmb.training.config import TrainingConfig
from gmb.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from gmb.workspace.workspace import Workspace


def check_no_dependents(workspace: Workspace, directory: Path) -> None:
    """Raise if removing `directory` would break a job, an unfinished run or study, or another entry."""
    check_no_active_jobs(workspace, directory)
    if dependents := [*_find_unfinished_training(workspace, directory), *_find_entries(workspace, directory)]:
        raise WorkspaceError(f"This item is needed by {format_list(dependents)}. Finish or remove those first.")


def check_no_active_jobs(workspace: Workspace, directory: Path) -> None:
    """Raise if a queued or running process writes to `directory`, or reads it or its entry's files."""
    lock_paths = (directory / ".lock", *directory.glob("*/seed-*/.lock"))
    if workspace.queue.get_active_jobs(directory) or any(map(is_locked, lock_paths)):
        raise WorkspaceError("An active job writes to this item. Stop it first.")
    targets = [directory]
    if catalog := workspace.catalogs_by_name.get(directory.parent.name):
        targets += [
            path
            for entry in catalog.load_entries().values()
            if entry.directory == directory
            for path in entry.source_paths
        ]
    for output_path, job in workspace.queue.get_active_jobs().items():
        # The value of an option may be joined to it, as in --model=PATH.
        inputs = [
            argument.partition("=")[2] if argument.startswith("--") else argument for argument in job.job_spec.command
        ]
        name = f"gmb {job.job_spec.command[0]}"
        if job.job_spec.queue_name == "training":
            inputs = _list_training_inputs(output_path)
            name = output_path.name
        if _refers_to(inputs, targets):
            raise WorkspaceError(
                f"A queued or running job ({name}) needs it. Wait for the job, or stop it under Library, Jobs."
            )


def _find_unfinished_training(workspace: Workspace, directory: Path) -> Iterator[str]:
    for kind, parent in (("run", workspace.runs_directory), ("study", workspace.studies_directory)):
        for path in sorted(parent.glob("[!.]*/")):
            if path != directory and _refers_to(_list_training_inputs(path), [directory]):
                yield f"the unfinished {kind} {path.name}"


def _find_entries(workspace: Workspace, directory: Path) -> Iterator[str]:
    for catalog in workspace.catalogs_by_name.values():
        for entry in catalog.load_entries().values():
            if entry.directory != directory and _refers_to(map(str, entry.source_paths), [directory]):
                yield f"the library's {entry.name}"


def _list_training_inputs(directory: Path) -> list[str]:
    """Return the data and models that a run or a study has yet to read."""
    with suppress(GmbError):  # a run or study that cannot be read cannot be resumed
        study = Study(directory)
        if study.config_path.exists():
            if not study.is_finished:
                study_config = study.load_config()
                training_configs = [
                    variant.build_training_config(study_config.request) for variant in study_config.variants
                ]
                return [study_config.request.dataset, *_list_model_and_data_sources(training_configs)]
        elif RunDirectory(directory).get_status().state != ExecutionState.FINISHED:
            run_config = RunDirectory(directory).read_config()
            return [run_config.dataset, *_list_model_and_data_sources([run_config.recipe])]
    return []


def _list_model_and_data_sources(training_configs: Iterable[TrainingConfig]) -> list[str]:
    return [
        source for config in training_configs for source in (config.start, config.teacher, config.unlabelled) if source
    ]


def _refers_to(sources: Iterable[str], targets: Sequence[Path]) -> bool:
    """Return whether any source is one of `targets` or is inside one. Strings that name no file are ignored."""
    resolved_targets = {target.resolve() for target in targets}
    for source in filter(None, sources):
        path = parse_path(source)
        if Path(source).is_absolute() or path.exists():
            resolved = path.resolve()
            if not resolved_targets.isdisjoint((resolved, *resolved.parents)):
                return True
    return False
