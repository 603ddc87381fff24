"""Measure a model's size, and its latency and memory use for one window on this machine."""

import sys
import time
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import numpy as np
import psutil
from pydantic import Field

from gmb.config import DeviceConfig
from gmb.errors import ModelError
from gmb.evaluation.metrics import ResultModel
from gmb.inference.backends.base import open_backend, resolve_device
from gmb.inference.windows import DEFAULT_WINDOW_SIZE
from gmb.runtime import run_in_subprocess

if TYPE_CHECKING:
    from gmb.models.network import SegmentationModel

_WINDOW_SHAPE = (DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE)
_MIN_RUN_COUNT = 4
_MIN_TOTAL_SECONDS = 1.5


class ModelProfile(ResultModel):
    """A model's cost for one window. The JSON keys are also the table's column names."""

    name: Annotated[str, Field(alias="model")]
    architecture: str
    million_parameters: Annotated[float, Field(alias="parameters (M)")]
    giga_macs: Annotated[float, Field(alias="GMAC")]
    latency_ms: Annotated[float, Field(alias="ms a patch")]
    memory_mb: Annotated[int, Field(alias="memory (MB)")]
    backend: Annotated[str, Field(alias="engine")]


class _Measurement(ResultModel):
    latency_ms: float
    memory_mb: int
    backend: str


def profile_model(name: str, path: Path, device_config: DeviceConfig) -> ModelProfile:
    """Profile the checkpoint at `path`. It is timed in a subprocess, whose memory holds nothing else."""
    import torch

    from gmb.models.families.dino import load_dinov2
    from gmb.models.loading import load_model

    model = load_model(path)
    open_backend(path, device_config).create_session(_WINDOW_SHAPE, 1)  # so that the export is not measured
    output = run_in_subprocess(
        __name__, path, device_config.model_dump_json(), error_type=ModelError, description=f"Timing {path}"
    )
    parameters = list(model.parameters())
    if model.card.architecture.family_spec.has_frozen_encoder:
        parameters += load_dinov2(torch.device("cpu")).parameters()
    return ModelProfile(
        name=name,
        architecture=model.card.display_name,
        million_parameters=sum(parameter.numel() for parameter in parameters) / 1e6,
        giga_macs=count_macs(model) / 1e9,
        **_Measurement.model_validate_json(output).model_dump(),
    )


def count_macs(model: SegmentationModel, input_size: int = DEFAULT_WINDOW_SIZE) -> int:
    """Count the multiply-accumulate operations of convolutions, linear layers and attention for one window."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model.requires_grad_(requires_grad=False)
    images = torch.zeros(1, model.card.architecture.input_channel_count, input_size, input_size)
    # The counter does not support fused attention kernels.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.decode_features(model.encoder(images))
    return int(counter.get_total_flops()) // 2


def _measure_inference(path: Path, device_config: DeviceConfig) -> _Measurement:
    backend = open_backend(path, device_config)
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    session = backend.create_session(_WINDOW_SHAPE, 1)
    shape = (1, *_WINDOW_SHAPE, backend.card.architecture.input_channel_count)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    durations: list[float] = []
    while len(durations) < _MIN_RUN_COUNT or sum(durations) < _MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        session(images)
        durations.append(time.perf_counter() - start_time)
    used_bytes = process.memory_info().rss - initial_bytes
    if resolve_device(device_config.device) == "cuda":
        import torch

        used_bytes = torch.cuda.max_memory_allocated()
    latency_ms = 1000 * median(durations[1:])  # the first run is a warm-up
    return _Measurement(latency_ms=latency_ms, memory_mb=round(used_bytes / 1e6), backend=backend.description)


if __name__ == "__main__":
    print(_measure_inference(Path(sys.argv[1]), DeviceConfig.model_validate_json(sys.argv[2])).model_dump_json())
