"""Start or resume a run, and record how it ends."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import GmbError, ModelError, RunError, format_error
from gmb.geo.gdal_environment import limit_block_cache
from gmb.inference.backends.base import resolve_device
from gmb.models.checkpoint.header import read_model_card
from gmb.models.checkpoint.serialization import load_checkpoint
from gmb.models.dinov2_hub import prefetch_encoder
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.outputs import check_not_inputs
from gmb.storage.process_state import ExecutionState
from gmb.training import distributed
from gmb.training.distillation import load_teacher
from gmb.training.initialization import initialize_model
from gmb.training.inputs import check_models_resolved, list_config_input_files
from gmb.training.interrupts import DeferredSignal
from gmb.training.loop import TrainingLoop
from gmb.training.preflight import ValidatedRun, validate_resume, validate_run
from gmb.training.run_directory import RunConfig, RunDirectory, RunStatus
from gmb.training.run_log import open_run_log, run_logger

_BLOCK_CACHE_BYTES = 2**30
"""GDAL's block cache size. A dataset that fits is decoded only once."""

_PreparedRun = tuple[ValidatedRun, SegmentationModel, SegmentationModel | None]


def run_training(
    run_config: RunConfig,
    directory: Path,
    *,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> RunStatus:
    """Start a new run. Nothing is written or replaced until the dataset and the initial weights are validated.

    SIGINT and SIGTERM save the current step, then raise `KeyboardInterrupt` and `SystemExit`. The same holds for
    `resume_training`.
    """
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and _is_resumable(RunDirectory(directory), run_config):
        return resume_training(RunDirectory(directory), progress)
    run = RunDirectory(directory)
    with (
        DeferredSignal() as deferred_signal,
        distributed.init_process_group(run_config.recipe),
        limit_block_cache(_BLOCK_CACHE_BYTES),
    ):
        if distributed.get_rank():
            return _run_worker_rank(run)
        run.check_available(overwrite=overwrite)
        resolve_device(run_config.recipe.device)
        validated_run = validate_run(run_config, progress)
        check_not_inputs(
            run.list_output_files(), [*validated_run.dataset.source_files, *list_config_input_files(run_config.recipe)]
        )
        prepared = validated_run, *load_initial_models(validated_run, progress)
        with run.acquire_lock():
            run.check_replaceable(overwrite=overwrite)
            run.initialize_run(run_config)
            _run_main_rank(run, lambda: prepared, deferred_signal, progress)
            return run.get_status()


def _is_resumable(run: RunDirectory, run_config: RunConfig) -> bool:
    return (
        run.manifest_path.exists()
        and run.read_config() == run_config
        and run.get_status().state not in (ExecutionState.NEW, ExecutionState.FINISHED)
    )


def load_initial_models(
    validated_run: ValidatedRun, progress: ProgressCallback
) -> tuple[SegmentationModel, SegmentationModel | None]:
    """Return the initialized model and its teacher, downloading any weights that they need."""
    recipe = validated_run.run_config.recipe
    prefetch_encoder(validated_run.model_card, progress)
    return initialize_model(validated_run.model_card, recipe.start, recipe.seed), load_teacher(
        recipe, validated_run.model_card, progress
    )


def resume_training(
    run: RunDirectory,
    progress: ProgressCallback = ignore_progress,
    dataset: SegmentationDataset | None = None,
    *,
    quiet: bool = False,
) -> RunStatus:
    """Resume from the latest checkpoint, or from step 0 if there is none. With `quiet`, log only to `log.txt`."""
    if (status := run.get_status()).state == ExecutionState.FINISHED:
        return status
    with (
        DeferredSignal() as deferred_signal,
        distributed.init_process_group(run.read_config().recipe),
        limit_block_cache(_BLOCK_CACHE_BYTES),
    ):
        if distributed.get_rank():
            return _run_worker_rank(run)
        with run.acquire_lock():
            _run_main_rank(run, lambda: _prepare_resume(run, progress, dataset), deferred_signal, progress, quiet=quiet)
            return run.get_status()


def _prepare_resume(
    run: RunDirectory, progress: ProgressCallback, dataset: SegmentationDataset | None = None
) -> _PreparedRun:
    run_config = run.read_config()
    check_models_resolved(run)
    if not run.latest_checkpoint_path.exists():
        validated_run = validate_run(run_config, progress, dataset)
        return validated_run, *load_initial_models(validated_run, progress)
    validated_run = validate_resume(run_config, run.read_data_record(), progress, dataset)
    teacher = load_teacher(run_config.recipe, validated_run.model_card, progress)
    try:
        model = load_checkpoint(run.latest_checkpoint_path)
        if run.best_checkpoint_path.exists():  # report corruption before training, not after the last step
            read_model_card(run.best_checkpoint_path)
    except ModelError as error:
        raise RunError(t"{error} {run.describe_recovery()}") from error
    prefetch_encoder(model.card, progress)
    return validated_run, model, teacher


def _run_worker_rank(run: RunDirectory) -> RunStatus:
    """Train on a rank other than 0, which reads the run directory once it is ready and writes nothing."""
    distributed.wait_for_main_rank()
    with DeferredSignal().capture_signals(lambda: None):  # rank 0 also gets the signal, and broadcasts the stop
        TrainingLoop(run, *_prepare_resume(run, ignore_progress), ignore_progress).run_worker_rank()
    return RunStatus()


def _run_main_rank(
    run: RunDirectory,
    prepare: Callable[[], _PreparedRun],
    deferred_signal: DeferredSignal,
    progress: ProgressCallback,
    *,
    quiet: bool = False,
) -> None:
    """Train on rank 0 and record the outcome. The caller holds the run's lock."""
    run.stop_path.unlink(missing_ok=True)
    with deferred_signal.capture_signals(run.request_stop):
        run.update_status(state=ExecutionState.RUNNING, error=None)
        thread_count = torch.get_num_threads()
        try:
            prepared = prepare()
            distributed.wait_for_main_rank()
            with open_run_log(run.log_path, propagate=not quiet):
                is_finished = TrainingLoop(run, *prepared, progress).run_main_rank()
            run.update_status(state=ExecutionState.FINISHED if is_finished else ExecutionState.STOPPED)
        except Exception as error:
            with open_run_log(run.log_path, propagate=False):  # the caller reports the exception
                run_logger.error(error if isinstance(error, GmbError) else traceback.format_exc())
            run.update_status(state=ExecutionState.FAILED, error=format_error(error))
            raise
        finally:
            torch.set_num_threads(thread_count)
