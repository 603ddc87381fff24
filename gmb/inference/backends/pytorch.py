"""Run a model in PyTorch: in batches with CUDA graphs on a GPU, or for validation during training."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmb.errors import ConfigError, Parameter
from gmb.models.network import SegmentationModel
from gmb.models.precision import enable_autocast, select_autocast_dtype

_GPU_BATCH_SIZE = 16
_MIN_CUDA_GRAPH_BATCH_COUNT = 4
_MAX_CUDA_GRAPH_COUNT = 3
_lock = threading.Lock()
"""Shared by all backends, because a process can capture only one CUDA graph at a time."""


class TorchBackend:
    def __init__(self, model: SegmentationModel, digest: str, precision: str) -> None:
        """Wrap `model`, which must be in evaluation mode, without copying it."""
        self.model = model
        self.card = model.card
        self.model_digest = digest
        self.device = next(model.parameters()).device
        use_autocast = precision == "auto" and model.card.supports_bfloat16
        self.dtype = select_autocast_dtype(self.device) if use_autocast else torch.float32
        self.description = f"PyTorch on {self.device.type.upper()}, {str(self.dtype).removeprefix('torch.')}"
        self._cached_session: tuple[tuple[int, int], TorchSession] | None = None

    def create_session(self, shape: tuple[int, int], window_count: int) -> TorchSession:
        cached_session = self._cached_session  # only one is cached, because a CUDA graph holds GPU memory
        if cached_session is None or cached_session[0] != shape:
            is_cuda = self.device.type == "cuda"
            # Models without dynamic shapes copy from the host in `forward`, which a CUDA graph cannot capture.
            can_capture = is_cuda and self.card.architecture.family_spec.supports_dynamic_shapes
            use_cuda_graph = can_capture and window_count >= _GPU_BATCH_SIZE * _MIN_CUDA_GRAPH_BATCH_COUNT
            cached_session = shape, TorchSession(self, _GPU_BATCH_SIZE if is_cuda else 1, use_cuda_graph=use_cuda_graph)
            self._cached_session = cached_session
        return cached_session[1]


class TorchSession:
    """A session that halves its batch size when the GPU runs out of memory."""

    def __init__(self, backend: TorchBackend, batch_size: int, *, use_cuda_graph: bool) -> None:
        # A reference to `backend` would form a cycle, and keep the CUDA graphs alive after a validation.
        self._model = backend.model
        self._device = backend.device
        self._dtype = backend.dtype
        self._use_cuda_graph = use_cuda_graph
        self.batch_size = batch_size
        self.worker_count = 4 if batch_size > 1 else 1
        self._graphs_by_batch_size: dict[int, Callable[[Tensor], Tensor]] = {}

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        windows = torch.from_numpy(pixels)
        if self._device.type == "cuda":
            windows = windows.pin_memory()
        with _lock, torch.no_grad():
            while True:
                try:
                    batches = windows.split(self.batch_size)
                    return torch.cat([self._compute_logits(batch).cpu() for batch in batches]).numpy()
                except torch.OutOfMemoryError as error:
                    if self.batch_size == 1:
                        raise ConfigError(
                            t"One window does not fit in the GPU's memory. Use a smaller {Parameter('window')}, "
                            t"or {Parameter('device', 'cpu')}."
                        ) from error
                # Outside the handler, whose traceback keeps the failed batch's tensors alive.
                self.batch_size //= 2
                self._graphs_by_batch_size.clear()
                torch.cuda.empty_cache()

    def _compute_logits(self, windows: Tensor) -> Tensor:
        images = self._model.normalize_pixels(windows.to(self._device, non_blocking=True))
        if not self._use_cuda_graph:
            return self._forward(images)
        if len(images) not in self._graphs_by_batch_size:
            if (
                len(self._graphs_by_batch_size) == _MAX_CUDA_GRAPH_COUNT
            ):  # each partial batch size would hold more memory
                return self._forward(images)
            self._graphs_by_batch_size[len(images)] = self._capture_graph(images)
        return self._graphs_by_batch_size[len(images)](images)

    def _forward(self, images: Tensor) -> Tensor:
        with enable_autocast(self._device, self._dtype):
            return self._model.forward_inference(images).float()

    def _capture_graph(self, example: Tensor) -> Callable[[Tensor], Tensor]:
        """Capture a CUDA graph for batches shaped like `example`, so that each batch costs one kernel launch."""
        inputs = example.clone()
        graph = torch.cuda.CUDAGraph()
        warmup_stream = torch.cuda.Stream()
        warmup_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warmup_stream):  # cuDNN and cuBLAS must initialize before the capture
            self._forward(inputs)
        torch.cuda.current_stream().wait_stream(warmup_stream)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # other workers pin memory meanwhile
            outputs = self._forward(inputs)

        def replay_graph(images: Tensor) -> Tensor:
            inputs.copy_(images)
            graph.replay()
            return outputs

        return replay_graph
