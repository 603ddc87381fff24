"""Estimate a run's duration by timing a few training steps in a subprocess."""

import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gmb.errors import RunError
from gmb.models.registry import get_architecture
from gmb.runtime import configure_gc, run_in_subprocess
from gmb.training.config import TrainingConfig

if TYPE_CHECKING:
    import torch

    from gmb.models.network import SegmentationModel

_MAX_TIMED_PIXELS = 2**19
_MAX_TIMED_CROP = 512
_THROUGHPUT_KEYS = {"arch", "optimiser", "decoder_width", "precision", "device", "threads", "teacher", "coarse_loss"}


class Throughput(NamedTuple):
    """The measured cost of each phase of a run."""

    training_seconds_per_pixel: float
    validation_seconds_per_pixel: float
    encoding_seconds_per_pixel: float = 0
    """The cost of a frozen encoder, which the other two fields exclude."""

    def estimate_seconds(self, config: TrainingConfig, validation_pixels: int) -> float:
        """Estimate the duration of a run with an empty feature cache."""
        validation_count = math.ceil(config.steps / config.validation_interval)
        crops = config.steps * config.batch
        encoded_pixels = min(config.pool or crops, crops) * config.crop**2
        if get_architecture(config.arch).family_spec.has_frozen_encoder:
            encoded_pixels += (1 if config.pool else validation_count) * validation_pixels
        return (
            self.training_seconds_per_pixel * crops * config.crop**2
            + self.validation_seconds_per_pixel * validation_count * validation_pixels
            + self.encoding_seconds_per_pixel * encoded_pixels
        )


def make_timing_config(config: TrainingConfig) -> TrainingConfig:
    """Keep the settings that affect throughput, and cap the batch so that timing is fast and needs little memory."""
    crop = min(config.crop, _MAX_TIMED_CROP)
    batch = min(config.batch, _MAX_TIMED_PIXELS // crop**2)
    return TrainingConfig(**config.model_dump(include=_THROUGHPUT_KEYS), crop=crop, batch=batch)


def measure_throughput(config: TrainingConfig) -> Throughput:
    """Time a few steps in a subprocess, so that the caller imports no torch and survives an out-of-memory kill."""
    output = run_in_subprocess(
        __name__, make_timing_config(config).model_dump_json(), error_type=RunError, description="A trial step"
    )
    return Throughput(*map(float, output.split()[-3:]))


def _measure_in_process(config: TrainingConfig) -> Throughput:
    import numpy as np
    import torch

    from gmb.classes import VEGETATION_CLASSES
    from gmb.inference.backends.base import resolve_device
    from gmb.inference.backends.pytorch import TorchBackend
    from gmb.inference.windows import DEFAULT_OVERLAP, DEFAULT_WINDOW_SIZE
    from gmb.models.hub import locate_model
    from gmb.models.loading import read_model
    from gmb.models.metadata import ModelCard
    from gmb.models.network import SegmentationModel
    from gmb.training.sampler import Batch
    from gmb.training.trainer import Trainer

    torch.set_num_threads(config.threads or torch.get_num_threads())
    device = torch.device(resolve_device(config.device))
    teacher = read_model(locate_model(config.teacher)).requires_grad_(requires_grad=False) if config.teacher else None
    card = ModelCard(
        architecture=config.resolve_architecture(), classes=teacher.card.classes if teacher else VEGETATION_CLASSES
    )
    trainer = Trainer(SegmentationModel(card), config, device, teacher)
    encoding_seconds = 0.0
    for network in (trainer.model, teacher):
        if network and network.card.architecture.family_spec.has_frozen_encoder:
            encoding_seconds = _time_and_stub_frozen_encoder(network, config.crop, device, trainer.dtype)
    rng = np.random.default_rng(0)
    channels = card.architecture.input_channel_count
    pixels = rng.integers(256, size=(config.batch, config.crop, config.crop, channels), dtype=np.uint8)
    crops = Batch.make_synthetic(pixels, pixels[..., 0] % 2)
    step_seconds = _time_call(lambda: trainer.train_step(0, crops))
    window = rng.integers(256, size=(1, DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE, channels), dtype=np.uint8)
    session = TorchBackend(trainer.model.eval(), "", config.precision).create_session(
        (DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE), 1
    )
    return Throughput(
        step_seconds / crops.labels.size,
        _time_call(lambda: session(window)) / (DEFAULT_WINDOW_SIZE - DEFAULT_OVERLAP) ** 2,
        encoding_seconds,
    )


class _ConstantFeatureCache:
    """Simulates a full feature cache, by repeating the features of one 16-pixel patch."""

    def __init__(self, patch_features: torch.Tensor) -> None:
        self._patch_features = patch_features

    def get_or_compute(self, images: torch.Tensor, compute: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return self._patch_features.repeat(len(images), 1, images.shape[2] // 16, images.shape[3] // 16)


def _time_and_stub_frozen_encoder(
    network: SegmentationModel, crop_size: int, device: torch.device, dtype: torch.dtype
) -> float:
    """Return the seconds per pixel of a frozen encoder with random weights, and stub it with constant features."""
    import torch
    from transformers import Dinov2Model

    from gmb.models.families.dino import extract_frozen_features, make_dinov2_config
    from gmb.models.precision import enable_autocast

    encoder = Dinov2Model(make_dinov2_config()).eval()
    images = torch.zeros(4, 3, crop_size, crop_size, device=device)
    torch.nn.Module.to(encoder, device)
    with enable_autocast(device, dtype):
        patch_features = extract_frozen_features(images[:1, :, :16, :16], encoder)
        network.encoder.use_feature_cache(_ConstantFeatureCache(patch_features))
        return _time_call(lambda: extract_frozen_features(images, encoder).sum().item()) / images[:, 0].numel()


def _time_call(function: Callable[[], object]) -> float:
    function()
    start_time = time.perf_counter()
    call_count = 0
    while time.perf_counter() - start_time < 1:
        function()
        call_count += 1
    return (time.perf_counter() - start_time) / call_count


if __name__ == "__main__":
    configure_gc()
    print(*_measure_in_process(TrainingConfig.model_validate_json(sys.argv[1])))
