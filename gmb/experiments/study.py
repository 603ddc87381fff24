"""A study directory: one run per variant and seed, and the table of their results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from gmb.cluster import Cluster
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.leakage import describe_split_leakage
from gmb.errors import OutputError, Parameter, RunError
from gmb.experiments.executor import train_runs_locally, train_runs_on_cluster
from gmb.experiments.plans import StudyPlan, StudyVariant
from gmb.experiments.results import VariantResult, build_results_table, compute_variant_results
from gmb.inference.backends.base import resolve_device
from gmb.progress import ProgressCallback
from gmb.storage.atomic import remove_temporary_files, write_text_atomically
from gmb.storage.hashing import compute_short_digest
from gmb.storage.locks import acquire_lock, is_locked
from gmb.storage.outputs import check_not_inputs
from gmb.storage.paths import sanitize_filename
from gmb.storage.process_state import LOCK_FILENAME, ExecutionState
from gmb.storage.records import VersionedRecord
from gmb.training.config import TrainingConfig, migrate_model_names
from gmb.training.inputs import list_config_input_files, open_shared_dataset
from gmb.training.preflight import open_training_dataset, validate_run
from gmb.training.run_directory import RunConfig, RunDirectory, is_legacy_run_config

logger = logging.getLogger(__name__)

DEFAULT_SEED_COUNT = 3


class StudyConfig(VersionedRecord):
    request: RunConfig
    """The settings that all variants inherit."""
    plan: StudyPlan
    """The most recent plan. `variants` also retains those of earlier plans."""
    variants: tuple[StudyVariant, ...] = Field(min_length=1)
    seeds: int = Field(DEFAULT_SEED_COUNT, ge=1, le=100)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not is_legacy_run_config(values.get("request")):
            return values
        with suppress(KeyError, TypeError):  # validation names the invalid field
            variants = [
                variant | {"settings": migrate_model_names(variant["settings"])} for variant in values["variants"]
            ]
            return values | {"variants": variants}
        return values

    @classmethod
    def from_plan(cls, request: RunConfig, plan: StudyPlan, seed_count: int | str = DEFAULT_SEED_COUNT) -> StudyConfig:
        return cls.validate_values(
            {"request": request, "plan": plan, "variants": plan.build_variants(request), "seeds": seed_count}
        )

    def build_training_configs(self) -> list[TrainingConfig]:
        return [
            variant.build_training_config(self.request, seed) for seed in range(self.seeds) for variant in self.variants
        ]

    def to_cli_args(self) -> list[str]:
        return [*self.request.to_cli_args(), *self.plan.to_cli_args(), f"--seeds={self.seeds}"]


class Study:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config_path = directory / "study.json"
        self.results_path = directory / "results.csv"
        self.lock_path = directory / LOCK_FILENAME
        self._holds_lock = False

    @property
    def is_running(self) -> bool:
        return is_locked(self.lock_path)

    @property
    def is_finished(self) -> bool:
        return set(self.list_run_states()) == {ExecutionState.FINISHED}

    def load_config(self) -> StudyConfig:
        if not self.config_path.exists():
            raise RunError(f"{self.directory} is not a study: it has no study.json.")
        return StudyConfig.from_file(self.config_path)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers, and remove a killed writer's temporary files. Reentrant on one instance."""
        if self._holds_lock:
            yield
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.lock_path, RunError(f"{self.directory} is already running.")):
            remove_temporary_files(self.directory)
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    def check_directory_available(self) -> None:
        """Raise unless the directory is new, is empty, or holds a study that no other process is running."""
        is_locked_elsewhere = not self._holds_lock and self.is_running
        if is_locked_elsewhere or any(
            map(is_locked, self.directory.glob(f"*/*/{LOCK_FILENAME}"))
        ):  # workers outlive their client
            raise OutputError(f"{self.directory} holds a study that is running now.")
        if not self.config_path.exists() and (self.directory.is_file() or any(self.directory.glob("[!.]*"))):
            raise OutputError(f"{self.directory} holds something that is not a study. Choose an empty directory.")

    def initialize_directory(
        self, study_config: StudyConfig, *, overwrite: bool = False, dataset_files: Iterable[Path] = ()
    ) -> None:
        """Write `study_config`. Unless `overwrite` is set, add its variants and seeds to the existing ones."""
        self.check_directory_available()
        with self.acquire_lock():
            self.check_directory_available()  # another process may have taken the lock first
            if self.config_path.exists():
                previous_config = self.load_config()
                runs = [run for variant_runs in self.get_runs_by_variant(previous_config) for run in variant_runs]
                if overwrite:
                    _check_outputs(runs, study_config, dataset_files)
                    for run in runs:
                        run.remove_run()
                        with suppress(OSError):  # it holds other seeds or the user's files
                            run.path.parent.rmdir()
                else:
                    study_config = self._merge_configs(previous_config, study_config)
                    _check_outputs(
                        [run for run in runs if run.get_status().state != ExecutionState.FINISHED],
                        study_config,
                        dataset_files,
                    )
            study_config.to_file(self.config_path)
            self.write_results()

    def get_runs_by_variant(self, study_config: StudyConfig) -> list[list[RunDirectory]]:
        """Return the run directories, indexed by variant and then by seed offset."""
        names = [
            f"{sanitize_filename(variant.name)}-{compute_short_digest(variant.name)[:4]}"
            for variant in study_config.variants
        ]
        first_seed = study_config.request.recipe.seed
        return [
            [RunDirectory(self.directory / name / f"seed-{first_seed + seed}") for seed in range(study_config.seeds)]
            for name in names
        ]

    def list_run_states(self) -> list[ExecutionState]:
        return [run.get_status().state for runs in self.get_runs_by_variant(self.load_config()) for run in runs]

    def compute_results(self) -> list[VariantResult]:
        study_config = self.load_config()
        return compute_variant_results(
            study_config.variants,
            [[run.get_status() for run in runs] for runs in self.get_runs_by_variant(study_config)],
        )

    def write_results(self) -> None:
        write_text_atomically(self.results_path, build_results_table(self.compute_results()).to_csv())

    def execute_runs(
        self,
        progress: ProgressCallback,
        dataset: SegmentationDataset | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        """Train the unfinished runs in seed order, until all have ended or one is stopped."""
        self.load_config()  # a wrong directory is reported before it gets a lock file
        with self.acquire_lock():
            study_config = self.load_config()
            run_names = self._initialize_runs(study_config)
            dataset = open_shared_dataset(run_names, progress, dataset) or open_training_dataset(
                study_config.request, progress
            )
            for warning in describe_split_leakage(dataset):
                logger.info(warning)
            pending_runs = [run for run in run_names if run.get_status().state != ExecutionState.FINISHED]
            # A run that crashed the process goes last, so that it cannot block the others indefinitely.
            pending_runs.sort(
                key=lambda run: run.get_status().state in (ExecutionState.FAILED, ExecutionState.INTERRUPTED)
            )
            ended_count = len(run_names) - len(pending_runs)

            def report_progress(stage: str = "", done: int = 0, total: int = 1) -> None:
                if total:
                    progress("Training the study", 1000 * ended_count + 1000 * done // total, 1000 * len(run_names))

            report_progress()
            outcomes = (
                train_runs_on_cluster(cluster, pending_runs, dataset)
                if cluster
                else train_runs_locally(pending_runs, dataset, report_progress)
            )
            try:
                with closing(outcomes):
                    for run, error_message in outcomes:
                        ended_count += 1
                        outcome = error_message or f"It has {run.get_status().state}."
                        logger.info(f"Run {ended_count} of {len(run_names)}: {run_names[run]}. {outcome}")
                        self.write_results()
                        report_progress()
            finally:
                self.write_results()

    def _initialize_runs(self, study_config: StudyConfig) -> dict[RunDirectory, str]:
        """Create the missing runs. Return every run with its display name, in seed order."""
        run_names = {}
        runs = self.get_runs_by_variant(study_config)
        for seed, (variant, variant_runs) in product(
            range(study_config.seeds), zip(study_config.variants, runs, strict=True)
        ):
            recipe = variant.build_training_config(study_config.request, seed)
            if not variant_runs[seed].manifest_path.exists():
                with variant_runs[seed].acquire_lock():  # not `create_run`: user files may remain after an overwrite
                    variant_runs[seed].initialize_run(study_config.request.model_copy(update={"recipe": recipe}))
            run_names[variant_runs[seed]] = f"{variant.name}, seed {recipe.seed}"
        return run_names

    def _merge_configs(self, previous: StudyConfig, current: StudyConfig) -> StudyConfig:
        if not _is_extension(previous, current):
            raise OutputError(
                t"{self.directory} holds a study with other settings. "
                t"Choose another directory, or pass {Parameter('overwrite')}."
            )
        names = {variant.name for variant in current.variants}
        variants = (*current.variants, *(variant for variant in previous.variants if variant.name not in names))
        return current.model_copy(update={"variants": variants, "seeds": max(previous.seeds, current.seeds)})


def _is_extension(previous: StudyConfig, current: StudyConfig) -> bool:
    """Return whether every variant of `previous` keeps its dataset and its settings under `current`."""
    excluded = {"explicit_keys"}
    if previous.request.model_dump(exclude=excluded) != current.request.model_dump(exclude=excluded):
        return False
    variants = {variant.name: variant for variant in current.variants}
    return all(
        variant.build_training_config(previous.request)
        == variants.get(variant.name, variant).build_training_config(current.request)
        for variant in previous.variants
    )


def _check_outputs(runs: Sequence[RunDirectory], study_config: StudyConfig, dataset_files: Iterable[Path]) -> None:
    """Raise if `study_config` reads a file of `runs`, which are about to be removed or trained further."""
    input_files = list(dataset_files)
    for variant in study_config.variants:
        input_files += list_config_input_files(variant.build_training_config(study_config.request))
    check_not_inputs([path for run in runs for path in run.list_output_files()], input_files)


def validate_study_prerequisites(
    study_config: StudyConfig, dataset: SegmentationDataset, progress: ProgressCallback, *, is_local: bool
) -> None:
    """Raise unless each variant's device, initial weights and teacher are available. Call before an overwrite."""
    from gmb.training.launch import load_initial_models  # imports torch

    for variant in study_config.variants:
        request = study_config.request.model_copy(
            update={"recipe": variant.build_training_config(study_config.request)}
        )
        resolve_device(request.recipe.device if is_local else "cpu")
        load_initial_models(validate_run(request, progress, dataset), progress)
