"""The backend interface and its selection: OpenVINO on a CPU, PyTorch on a GPU."""

import ctypes
import os
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from gmb.config import DeviceConfig
from gmb.errors import ConfigError, ModelError
from gmb.models.hub import DEFAULT_MODEL, compute_model_digest, locate_model
from gmb.models.metadata import ModelCard
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.paths import StrPath

if TYPE_CHECKING:
    from gmb.models.network import SegmentationModel

_CUDA_DRIVER_LIBRARIES = ("libcuda.so.1", "nvcuda.dll")
_CUDA_SUCCESS = 0

type ModelSource = StrPath | SegmentationModel


class InferenceSession(Protocol):
    """A backend prepared for windows of one shape. It is thread-safe."""

    batch_size: int
    worker_count: int

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the output of `SegmentationModel.forward_inference` for `pixels` (N, H, W, channels).

        Its shape is (N, classes, H / stride, W / stride), plus one channel if the model has an OOD detector.
        """


class InferenceBackend(Protocol):
    """A model on a device, which creates a session for each window shape."""

    card: ModelCard
    model_digest: str
    """Changes whenever the weights do."""
    description: str

    def create_session(self, shape: tuple[int, int], window_count: int) -> InferenceSession:
        """Return a session for windows of `shape` (height, width), tuned for a scene of `window_count` windows."""


def open_backend(
    model: ModelSource = DEFAULT_MODEL,
    device_config: DeviceConfig | None = None,
    progress: ProgressCallback = ignore_progress,
    core_count: int | None = None,
) -> InferenceBackend:
    """Return the backend for `model`. Torch is imported only for a GPU, or to export a model that is not cached."""
    device_config = device_config or DeviceConfig()
    if isinstance(model, str | os.PathLike):
        path = locate_model(model)
        digest = compute_model_digest(path)

        def load_weights() -> SegmentationModel:
            from gmb.models.loading import load_model

            loaded_model = load_model(path, progress)
            if compute_model_digest(path) != digest:  # the cache would store other weights under this digest
                raise ModelError(f"{path} changed while it was being loaded. Its run may be training; try again.")
            return loaded_model
    else:
        from gmb.models.checkpoint.serialization import compute_weights_digest

        digest = compute_weights_digest(model)

        def load_weights() -> SegmentationModel:
            return deepcopy(model).float().eval()  # the caller's model keeps its mode and its device

    if resolve_device(device_config.device) == "cuda":
        from gmb.inference.backends.pytorch import TorchBackend

        return TorchBackend(load_weights().cuda(), digest, device_config.precision)
    from gmb.inference.backends.openvino import OpenVinoBackend

    return OpenVinoBackend(load_weights, digest, device_config.precision, core_count)


def resolve_device(requested_device: str) -> str:
    """Resolve `auto`, `cpu` or `cuda` to `cpu` or `cuda`. For `auto`, torch is imported only if there is a GPU.

    Raises:
        ConfigError: If `requested_device` is `cuda` and PyTorch cannot use a GPU.
    """
    if requested_device == "cpu" or (requested_device == "auto" and not _has_cuda_device()):
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if requested_device == "cuda":
        raise ConfigError(
            "The device is cuda, but PyTorch finds no CUDA GPU. Use cpu, or install a CUDA build of torch."
        )
    return "cpu"


def _has_cuda_device() -> bool:
    """Query NVIDIA's driver. `cuInit` fails if no GPU is visible to this process."""
    for library_name in _CUDA_DRIVER_LIBRARIES:
        with suppress(OSError):  # the library is not installed
            return bool(ctypes.CDLL(library_name).cuInit(0) == _CUDA_SUCCESS)
    return False
