"""The training loop, with its validations and checkpoints."""

import math
import os
import platform
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import cast

import torch

import gmb
from gmb.config import WindowConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import RunError
from gmb.evaluation.evaluate import evaluate_model
from gmb.inference.backends.base import resolve_device
from gmb.inference.backends.pytorch import TorchBackend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.checkpoint.header import read_model_card
from gmb.models.checkpoint.serialization import write_checkpoint
from gmb.models.loading import load_model
from gmb.models.metadata import ModelCard
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback
from gmb.rendering.previews import render_class_strip, render_image_strip, save_image, select_preview_crops
from gmb.training import distributed
from gmb.training.feature_cache import enable_feature_cache
from gmb.training.inputs import get_initial_weights_digest
from gmb.training.memory_gate import compute_gate_scores
from gmb.training.memory_metrics import compute_memory_metrics
from gmb.training.metrics_log import MetricsRecord
from gmb.training.ood_calibration import calibrate_ood_detector
from gmb.training.preflight import ValidatedRun
from gmb.training.run_directory import RunDirectory
from gmb.training.run_log import run_logger
from gmb.training.sampler import Batch
from gmb.training.trainer import Trainer

_LOG_INTERVAL_SECONDS = 0.5
_CHECKPOINT_INTERVAL_SECONDS = 30
_GPU_READER_THREADS = min(8, os.cpu_count() or 1)


class TrainingLoop:
    def __init__(
        self,
        run: RunDirectory,
        validated_run: ValidatedRun,
        model: SegmentationModel,
        teacher: SegmentationModel | None,
        progress: ProgressCallback,
    ) -> None:
        self.run = run
        self.validated_run = validated_run
        self.model = model
        self.progress = progress
        self.dataset: SegmentationDataset = validated_run.dataset
        manifest = run.read_manifest()
        self.config = manifest.run_config.recipe
        self.device = torch.device(resolve_device(self.config.device))
        is_resumed = run.latest_checkpoint_path.exists()
        self.step = _get_saved_step(model.card, run.latest_checkpoint_path) if is_resumed else 0
        # Floating-point sums depend on the thread count, and a resumed run must match an uninterrupted one.
        thread_count = self.config.threads
        if is_resumed and manifest.processes == distributed.get_world_size():
            thread_count = manifest.threads
        torch.set_num_threads(thread_count or torch.get_num_threads())
        for network in filter(None, (model, teacher)):
            enable_feature_cache(network, self.config)
        self.trainer = Trainer(model, self.config, self.device, teacher)
        if is_resumed:
            try:
                self.trainer.load_optimizer(run.get_optimizer_path(self.step))
            except RunError as error:
                raise RunError(t"{error} {run.describe_recovery()}") from error

    def run_worker_rank(self) -> None:
        """Train on a rank other than 0, until the last step or until rank 0 broadcasts a stop."""
        for step, batch in enumerate(self._iter_batches(), self.step):
            self.trainer.train_step(step, batch)
            if distributed.broadcast_flag():
                return

    def run_main_rank(self) -> bool:
        """Train, validate and save on rank 0. Return whether the last step was reached."""
        config = self.config
        run = self.run
        self._begin_training()
        pending_metrics: list[dict[str, float]] = []
        last_save_time = last_log_time = step_end_time = time.monotonic()
        for batch in self._iter_batches():
            data_wait_seconds = time.monotonic() - step_end_time
            metrics = self.trainer.train_step(self.step, batch) | {"data_wait": data_wait_seconds}
            if not math.isfinite(metrics["loss"]):
                raise RunError(f"The loss became {metrics['loss']} at step {self.step + 1}. Lower learning_rate.")
            if memory := self.model.card.architecture.memory:
                metrics["admitted"] = fmean(memory.apply_gate(compute_gate_scores(batch.gate_index, memory).tolist()))
            pending_metrics.append(metrics)
            self.step += 1
            should_validate = self.step % config.validation_interval == 0 or self.step == config.steps
            should_stop = distributed.broadcast_flag(value=run.is_stop_requested)
            now = time.monotonic()
            should_save = should_validate or should_stop or now - last_save_time > _CHECKPOINT_INTERVAL_SECONDS
            if should_save or now - last_log_time > _LOG_INTERVAL_SECONDS:
                self._append_metrics(
                    {key: fmean(step[key] for step in pending_metrics) for key in metrics} | self._get_memory_state()
                )
                pending_metrics = []
                last_log_time = now
            self.progress("Training", self.step, config.steps)
            if should_validate:
                self._validate()
            if should_save:
                self._save_latest()
                last_save_time = time.monotonic()
            if should_stop and self.step < config.steps:
                run_logger.info(f"Stopped after step {self.step}.")
                return False
            step_end_time = time.monotonic()
        self.progress("Calibrating the out-of-distribution detector", 0, 0)
        best = load_model(run.best_checkpoint_path)
        enable_feature_cache(best, config)
        calibrate_ood_detector(best, self.dataset, config, self.device, self.trainer.dtype)
        write_checkpoint(best, run.best_checkpoint_path)
        return True

    def _iter_batches(self) -> Iterator[Batch]:
        worker_count = 1 if self.device.type == "cpu" else _GPU_READER_THREADS
        return self.validated_run.crop_sampler.iter_batches(
            range(self.step, self.config.steps), worker_count, distributed.get_local_crop_indices(self.config.batch)
        )

    def _begin_training(self) -> None:
        if not self.step:
            self._record_start()
        self.run.update_status(step=self.step)  # a kill may have left it behind the checkpoint
        previous = self.run.truncate_metrics(self.step)
        self.best_miou = max((line["mIoU"] for line in previous if "mIoU" in line), default=-math.inf)
        if self.step:
            self._restore_best()
        self.start_time = time.monotonic() - (previous[-1]["seconds"] if previous else 0)
        self.preview_crops = select_preview_crops(self.dataset, "val")
        for line in self.validated_run.format_summary_lines():
            run_logger.info(line)
        precision = str(self.trainer.dtype).removeprefix("torch.")
        hardware = self.device.type.upper()
        if distributed.get_world_size() > 1:
            hardware += f" in {distributed.get_world_size()} processes"
        run_logger.info(f"Training from step {self.step} to {self.config.steps} on the {hardware}, in {precision}.")
        labels = [self.dataset.read_labels(sample, bounds) for sample, bounds in self.preview_crops]
        save_image(render_image_strip(self.preview_crops), self.run.preview_directory / "images.png")
        save_image(render_class_strip(labels, self.dataset.class_names), self.run.preview_directory / "labels.png")

    def _record_start(self) -> None:
        """Add the data, the hardware and the library versions to the manifest."""
        versions = {"torch": str(torch.__version__)}  # the package metadata may omit the build, such as +cu132
        versions |= {name: version(name) for name in ("transformers", "numpy", "rasterio")}
        versions |= {"gmbformer": gmb.__version__, "python": platform.python_version()}
        updates = {
            "data": self.validated_run.get_data_record(),
            "threads": torch.get_num_threads(),
            "device": self.device.type,
            "processes": distributed.get_world_size(),
            "start_digest": get_initial_weights_digest(self.config),
            "versions": versions,
        }
        self.run.read_manifest().model_copy(update=updates).to_file(self.run.manifest_path)

    def _restore_best(self) -> None:
        """Make the status and `best_miou` match the best checkpoint, if the status or the metrics were lost."""
        run = self.run
        if not run.best_checkpoint_path.exists():
            if self.step >= min(self.config.validation_interval, self.config.steps):
                raise RunError(t"{run.best_checkpoint_path} is missing. {run.describe_recovery()}")
            return
        best_step = _get_saved_step(read_model_card(run.best_checkpoint_path), run.best_checkpoint_path)
        if best_step > self.step:  # that step will be trained and validated again
            return
        scores = run.get_status().best
        if scores is None:
            model = load_model(run.best_checkpoint_path).to(self.device)
            scores = evaluate_model(
                self.dataset, TorchBackend(model, "", self.config.precision), "val", WindowConfig(resample=False)
            )
            run.update_status(best=scores, best_step=best_step, model=scores.model_name)
        self.best_miou = max(self.best_miou, scores.miou)

    def _validate(self) -> None:
        self.model.card = self.model.get_current_card()
        backend = TorchBackend(self.model.eval(), "", self.config.precision)
        window_config = WindowConfig(resample=False)
        scores = evaluate_model(self.dataset, backend, "val", window_config)
        predictions = [
            SlidingWindowPredictor(sample.scene, backend, window_config).predict_classes(bounds)
            for sample, bounds in self.preview_crops
        ]
        save_image(
            render_class_strip(predictions, self.dataset.class_names), self.run.preview_directory / f"{self.step}.png"
        )
        if scores.miou > self.best_miou:
            self.best_miou = scores.miou
            self._save_checkpoint(self.run.best_checkpoint_path, val_miou=round(self.best_miou, 2))
            self.run.update_status(best=scores, best_step=self.step, model=scores.model_name)
        per_class = {f"IoU {name}": class_scores.iou for name, class_scores in scores.classes.items()}
        self._append_metrics(
            {"mIoU": scores.miou, "mDice": scores.mean_dice, "aAcc": scores.overall_accuracy}
            | cast("MetricsRecord", per_class)  # an undefined IoU is stored as null
            | compute_memory_metrics(self.model, self.preview_crops, backend.dtype)
        )
        run_logger.info(f"Step {self.step}: {scores.miou:.2f} mIoU on val.")

    def _save_latest(self) -> None:
        # Save the optimizer first, named by step, so that the latest checkpoint always has a matching state.
        optimizer_path = self.run.get_optimizer_path(self.step)
        self.trainer.save_optimizer(optimizer_path)
        self._save_checkpoint(self.run.latest_checkpoint_path)
        for previous in set(self.run.path.glob(self.run.get_optimizer_path("*").name)) - {optimizer_path}:
            previous.unlink()
        self.run.update_status(step=self.step)

    def _save_checkpoint(self, path: Path, val_miou: float | None = None) -> None:
        origin = self.validated_run.model_card.origin.model_copy(update={"step": self.step, "val_miou": val_miou})
        self.model.card = self.model.card.model_copy(update={"origin": origin})
        write_checkpoint(self.model, path)

    def _get_memory_state(self) -> dict[str, float]:
        memory = self.model.memory
        return {} if memory is None else memory.get_logged_state()

    def _append_metrics(self, values: Mapping[str, float | None]) -> None:
        self.run.append_metrics({"step": self.step, "seconds": round(time.monotonic() - self.start_time, 2), **values})


def _get_saved_step(card: ModelCard, path: Path) -> int:
    if card.origin.step is None:
        raise RunError(f"{path} records no training step, so this run did not write it.")
    return card.origin.step
