"""A run directory: the manifest, status, metrics, log and checkpoints. Does not import torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from string.templatelib import Template
from typing import Any

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from gmb.config import BaseConfig, ReaderConfig
from gmb.errors import OutputError, Parameter, RunError, TrainingParameter, WorkspaceError
from gmb.evaluation.metrics import EvaluationResult
from gmb.models.hub import BEST_CHECKPOINT_FILENAME
from gmb.storage.atomic import remove_temporary_files, write_text_atomically
from gmb.storage.locks import acquire_lock
from gmb.storage.process_state import ExecutionState, ProcessState, ProcessStatus
from gmb.storage.records import CorruptRecordError, VersionedRecord
from gmb.training.config import TrainingConfig, check_config_keys, list_overridden_keys, migrate_model_names
from gmb.training.metrics_log import MetricsRecord, parse_valid_lines, read_metric_curves


class RunConfig(BaseConfig):
    """The dataset and the hyperparameters that reproduce a run."""

    dataset: str
    labels: str | None = None
    reading: ReaderConfig = ReaderConfig()
    recipe_name: str = "quick"
    recipe: TrainingConfig
    explicit_keys: tuple[str, ...] = Field((), validate_default=True)
    """The keys of `recipe` that the user set, even to the default. Those that differ from it are always included."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        if is_legacy_run_config(values):
            return values | {"recipe": migrate_model_names(values["recipe"])}
        return values

    @field_validator("explicit_keys")
    @classmethod
    def _add_changed_keys(cls, keys: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        check_config_keys(keys, TrainingConfig)
        if {"recipe", "recipe_name"} <= info.data.keys():
            keys = (*keys, *list_overridden_keys(info.data["recipe"], info.data["recipe_name"]))
        return tuple(key for key in TrainingConfig.model_fields if key in keys and key != "arch")

    def get_recipe_overrides(self) -> dict[str, object]:
        """Return the settings that override the named recipe, whatever the architecture."""
        keys = {*self.explicit_keys, *list_overridden_keys(self.recipe, self.recipe_name)}
        return {key: value for key, value in self.recipe if key in keys}

    def to_cli_args(self) -> list[str]:
        """Return the equivalent command-line arguments, without the command name and `--out`."""
        overrides = [f"--set={key}={value}" for key, value in self.get_recipe_overrides().items()]
        labels = [f"--labels={self.labels}"] if self.labels else []
        recipe = [f"--arch={self.recipe.arch}", f"--recipe={self.recipe_name}", *overrides]
        return [self.dataset, *labels, *self.reading.to_cli_args(), *recipe]


def is_legacy_run_config(values: object) -> bool:
    """Return whether `values` is the JSON of a `RunConfig` from version 0.1.0, which had no `explicit_keys`."""
    return isinstance(values, dict) and "explicit_keys" not in values and isinstance(values.get("recipe"), dict)


def _to_stored_key(field_name: str) -> str:
    return field_name.replace("_", " ")


class DataRecord(BaseConfig):
    """Identifies the data that a run started with. Version 0.1.0 stored no version and no digests."""

    model_config = ConfigDict(alias_generator=_to_stored_key, validate_by_name=True, serialize_by_alias=True)

    version: int = 1
    content_digest: str | None = None
    teacher_digest: str | None = None
    fingerprint: str
    with_teacher: str
    """`fingerprint` combined with those of the teacher and the unlabelled imagery."""
    classes: tuple[str, ...]
    gate_pass_rate: float | None = Field(None, validation_alias="admitted", serialization_alias="admitted")


class RunManifest(VersionedRecord):
    """The contents of `run.json`. The fields from `data` on are recorded when training starts."""

    model_config = ConfigDict(
        alias_generator=_to_stored_key, validate_by_name=True, serialize_by_alias=True, extra="allow"
    )

    created: str = ""
    """An ISO 8601 timestamp."""
    run_config: RunConfig = Field(validation_alias="request", serialization_alias="request")
    data: DataRecord | None = None
    threads: int | None = None
    device: str | None = None
    processes: int = 1
    start_digest: str | None = None
    """The digest of the initial weights, if they come from a local file."""
    versions: dict[str, str] = Field(default_factory=dict)


class RunStatus(ProcessStatus):
    """The contents of `status.json`."""

    DEFAULT_VERSION = 1

    step: int = 0
    best_step: int | None = None
    best: EvaluationResult | None = None
    """The validation scores of the best checkpoint."""
    model: str | None = None


class RunDirectory(ProcessState[RunStatus]):
    """The files of one training run."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "status.json", RunStatus)
        self.path = directory
        self.manifest_path = directory / "run.json"
        self.metrics_path = directory / "metrics.jsonl"
        self.log_path = directory / "log.txt"
        self.best_checkpoint_path = directory / BEST_CHECKPOINT_FILENAME
        self.latest_checkpoint_path = directory / "latest.safetensors"
        self.preview_directory = directory / "previews"

    @classmethod
    def create_run(cls, directory: Path, run_config: RunConfig, *, overwrite: bool = False) -> RunDirectory:
        run = cls(directory)
        run.check_available(overwrite=overwrite)
        with run.acquire_lock():
            run.check_replaceable(overwrite=overwrite)
            run.initialize_run(run_config)
        return run

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers, and remove the temporary files that a killed one left."""
        self.path.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.lock_path, RunError(f"{self.path} is already being trained.")):
            remove_temporary_files(self.path)
            remove_temporary_files(self.preview_directory)
            yield

    def initialize_run(self, run_config: RunConfig) -> None:
        """Replace any run in the directory by a new one. The caller holds the lock."""
        self.clear_outputs()
        RunManifest(created=datetime.now(UTC).isoformat(), run_config=run_config).to_file(self.manifest_path)

    def get_optimizer_path(self, step: int | str) -> Path:
        return self.path / f"optimiser-{step}.safetensors"

    def check_available(self, *, overwrite: bool) -> None:
        if self.path.is_file():
            raise OutputError(f"{self.path} is a file. A run needs a directory.")
        if self.manifest_path.exists() and self.is_process_alive:
            raise OutputError(f"{self.path} holds a run that is training now.")
        self.check_replaceable(overwrite=overwrite)

    def check_replaceable(self, *, overwrite: bool) -> None:
        """Raise if the directory has content that may not be replaced. Repeat this check under the lock."""
        if self.manifest_path.exists():
            if not overwrite:
                raise OutputError(
                    t"{self.path} holds a run. Continue it with gmb resume, or pass {Parameter('overwrite')}."
                )
        elif self.path.is_dir() and any(not path.name.startswith(".") for path in self.path.iterdir()):
            raise OutputError(f"{self.path} holds files that are not a run. Choose a new or an empty directory.")

    def list_output_files(self) -> list[Path]:
        """List what training writes, except run.json. Removing any prefix of the list leaves a resumable run."""
        previews = [
            path
            for path in self.preview_directory.glob("*.png")
            if path.stem.isdecimal() or path.stem in ("images", "labels")
        ]
        optimizer_paths = self.path.glob(self.get_optimizer_path("*").name)
        paths = [
            self.status_path,
            self.latest_checkpoint_path,
            self.best_checkpoint_path,
            self.metrics_path,
            self.log_path,
            self.stop_path,
        ]
        return [*paths, *optimizer_paths, *previews]

    def clear_outputs(self) -> None:
        """Remove what training wrote, and nothing that the user put there."""
        for path in self.list_output_files():
            path.unlink(missing_ok=True)

    def remove_run(self) -> None:
        """Remove the run, and its directory unless the user has files in it."""
        self.clear_outputs()
        for directory in (self.preview_directory, self.path):
            remove_temporary_files(directory)
        self.manifest_path.unlink(missing_ok=True)
        self.lock_path.unlink(missing_ok=True)
        for directory in (self.preview_directory, self.path):
            with suppress(OSError):
                directory.rmdir()

    def describe_recovery(self) -> Template:
        """Describe how to continue after a checkpoint or the optimizer state is lost."""
        return (
            t"Restore it from a backup, or delete {self.latest_checkpoint_path} and resume to train again from step 0. "
            t"To keep the weights, start a new run with {TrainingParameter('start')} and an intact checkpoint."
        )

    def read_manifest(self) -> RunManifest:
        try:
            return RunManifest.from_file(self.manifest_path)
        except FileNotFoundError as error:
            raise RunError(f"{self.path} is not a run: it has no run.json.") from error
        except CorruptRecordError as error:
            raise RunError(
                f"{error} Restore it from a backup, or start a new run. The checkpoints in {self.path} load without it."
            ) from error
        except WorkspaceError as error:  # a later format
            raise RunError(str(error)) from error

    def read_config(self) -> RunConfig:
        return self.read_manifest().run_config

    def read_data_record(self) -> DataRecord:
        """Return the record of the training data, which every run with a checkpoint has."""
        if (record := self.read_manifest().data) is None:
            raise RunError(t"{self.manifest_path} lacks the key 'data'. {self.describe_recovery()}")
        return record

    def update_status(self, **updates: object) -> None:
        """Replace some fields of the stored status. The caller holds the lock."""
        RunStatus.model_validate(dict(self._read_status()) | updates).to_file(self.status_path)

    def append_metrics(self, line: dict[str, float | None]) -> None:
        with self.metrics_path.open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps(line) + "\n")

    def get_last_logged_step(self) -> int:
        """Return the last step in the metrics. The status lags behind it, since it follows the checkpoints."""
        return max(
            (steps[-1] for steps, _ in read_metric_curves(self.metrics_path, 1, include_validations=False).values()),
            default=0,
        )

    def truncate_metrics(self, step: int) -> list[MetricsRecord]:
        """Drop the metrics after `step` and any incomplete last line. Return the retained records."""
        text = self.metrics_path.read_bytes() if self.metrics_path.exists() else b""
        retained = [line for line in parse_valid_lines(text.split(b"\n")[:-1]) if line["step"] <= step]
        write_text_atomically(self.metrics_path, "".join(json.dumps(line) + "\n" for line in retained))
        return retained

    def _read_status(self) -> RunStatus:
        try:
            return super()._read_status()
        except FileNotFoundError:
            return RunStatus()
        except CorruptRecordError:
            message = f"{self.status_path} is truncated or corrupt. Resume the run to rebuild it from the checkpoints."
            return RunStatus(state=ExecutionState.INTERRUPTED, error=message)
