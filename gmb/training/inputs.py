"""List a run's input files, and check them against its manifest. Does not import torch."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import ModelError, RunError, SceneError
from gmb.geo.discovery import find_rasters
from gmb.geo.source_files import list_source_files
from gmb.models.hub import HUB_SCHEME, compute_model_digest, get_bundled_models, list_model_files, locate_model
from gmb.progress import ProgressCallback
from gmb.training.config import START_KEYWORDS, TrainingConfig
from gmb.training.preflight import open_recorded_dataset, validate_resume
from gmb.training.run_directory import RunDirectory


def list_config_input_files(config: TrainingConfig) -> list[Path]:
    """List the local files behind `start`, `teacher` and `unlabelled`. A missing source is reported when it loads."""
    files = []
    for name in _get_local_models(config).values():
        with suppress(ModelError):
            files += list_model_files(name)
    if config.unlabelled:
        with suppress(SceneError):
            files += [file for raster in find_rasters(config.unlabelled) for file in list_source_files(raster)]
    return files


def get_initial_weights_digest(config: TrainingConfig) -> str | None:
    """Return the digest of the initial weights, or None unless `start` names an existing local model."""
    if name := _get_local_models(config).get("start"):
        return _get_model_digest(name)
    return None


def check_models_resolved(run: RunDirectory) -> None:
    """Raise if resuming `run` needs a model whose stored name is relative and is not in the working directory."""
    for key, name in _get_local_models(run.read_config().recipe).items():
        is_needed = key == "teacher" or not run.latest_checkpoint_path.exists()
        if is_needed and name not in get_bundled_models() and not Path(name).is_absolute() and not Path(name).exists():
            raise RunError(
                f"There is no model {name} in {Path.cwd()}. Resume in the directory that holds it, or change {key} in "
                f"{run.manifest_path} to an absolute path, or to {HUB_SCHEME}OWNER/NAME for a model on Hugging Face."
            )


def open_shared_dataset(
    runs: Iterable[RunDirectory], progress: ProgressCallback, dataset: SegmentationDataset | None
) -> SegmentationDataset | None:
    """Open the dataset as a study's `runs` recorded it, and raise if any of their inputs has changed since.

    Returns `dataset` if no run has a checkpoint yet.
    """
    checked_keys = set()
    for run in runs:
        if not run.latest_checkpoint_path.exists():
            continue
        _check_start_unchanged(run)
        run_config = run.read_config()
        record = run.read_data_record()
        dataset = open_recorded_dataset(run_config, record, progress, dataset)
        teacher = _get_local_models(run_config.recipe).get("teacher")
        key = (teacher, run_config.recipe.unlabelled, record.teacher_digest, record.with_teacher)
        # A missing teacher fails only the runs that still need it.
        if teacher and _get_model_digest(teacher) and key not in checked_keys:
            validate_resume(run_config, record, progress, dataset)
            checked_keys.add(key)
    return dataset


def _check_start_unchanged(run: RunDirectory) -> None:
    """Raise if the initial weights of `run` have changed on disk. A study's runs must start from the same ones."""
    recipe = run.read_config().recipe
    recorded_digest = run.read_manifest().start_digest
    if recorded_digest and get_initial_weights_digest(recipe) not in (None, recorded_digest):
        raise RunError(f"start={recipe.start} has changed since {run.path} began. Start a new study.")


def _get_model_digest(name: str) -> str | None:
    try:
        return compute_model_digest(locate_model(name))
    except ModelError:
        return None


def _get_local_models(recipe: TrainingConfig) -> dict[str, str]:
    names = {"start": None if recipe.start in START_KEYWORDS else recipe.start, "teacher": recipe.teacher}
    return {key: name for key, name in names.items() if name and not name.startswith(HUB_SCHEME)}
