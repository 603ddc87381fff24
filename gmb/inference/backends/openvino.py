"""Run a model on a CPU with OpenVINO. Torch is needed only to export a model that is not cached."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

import gmb
from gmb.inference.backends.model_cache import (
    evict_cached_models,
    get_model_cache_directory,
    read_verified,
    write_checksum,
)
from gmb.inference.backends.openvino_runtime import get_core, ov
from gmb.models.metadata import ModelCard
from gmb.storage.atomic import write_atomically, write_text_atomically
from gmb.storage.hashing import compute_short_digest

if TYPE_CHECKING:
    from gmb.models.network import SegmentationModel

_EXPORT_VERSION = 2
_MAX_STREAM_COUNT = 8
"""Each stream holds one window's activations. Additional cores are divided among the streams."""
_DYNAMIC_SHAPE = (-1, -1)


class OpenVinoBackend:
    def __init__(
        self, load_model: Callable[[], SegmentationModel], digest: str, precision: str, core_count: int | None = None
    ) -> None:
        """Read the model card from the cache, or call `load_model`. The default `core_count` is all cores."""
        self.model_digest = digest
        self._load_model = load_model
        self._core_count = core_count
        self._cache_key = compute_short_digest(digest, _EXPORT_VERSION, gmb.__version__, ov.get_version())
        self._sessions: LRUCache[tuple[tuple[int, int], int], OpenVinoSession] = LRUCache(2)
        self._lock = threading.Lock()
        self._loaded_model: SegmentationModel | None = None
        card_path = get_model_cache_directory(self._cache_key) / "card.json"
        try:
            self.card = ModelCard.model_validate_json(read_verified(card_path).tobytes())
        except OSError, ValueError:
            self._loaded_model = load_model()
            self.card = self._loaded_model.get_current_card()
            write_text_atomically(card_path, self.card.model_dump_json())
            write_checksum(card_path)
        has_bfloat16 = "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        use_bfloat16 = precision == "auto" and has_bfloat16 and self.card.supports_bfloat16
        self._precision = "bf16" if use_bfloat16 else "f32"
        self.description = f"OpenVINO on CPU, {'bfloat16' if use_bfloat16 else 'float32'}"

    def create_session(self, shape: tuple[int, int], window_count: int) -> OpenVinoSession:
        # A static shape is nearly twice as fast, but takes seconds to compile. Small unaligned images share one graph.
        if (
            window_count == 1
            and self.card.architecture.family_spec.supports_dynamic_shapes
            and any(size % 32 for size in shape)
        ):
            shape = _DYNAMIC_SHAPE
        stream_count = min(window_count, _MAX_STREAM_COUNT, _count_cores(), self._core_count or _count_cores())
        with self._lock:
            if (shape, stream_count) not in self._sessions:
                self._sessions[shape, stream_count] = self._compile_session(shape, stream_count)
            return self._sessions[shape, stream_count]

    def _compile_session(self, shape: tuple[int, int], stream_count: int) -> OpenVinoSession:
        options = {
            "INFERENCE_PRECISION_HINT": self._precision,
            "NUM_STREAMS": str(stream_count),
            "INFERENCE_NUM_THREADS": str(self._core_count or 0),
            "ENABLE_CPU_PINNING": "NO",  # reading and writing share the cores
        }
        directory = get_model_cache_directory(self._cache_key)
        cpu_name = get_core().get_property("CPU", "FULL_DEVICE_NAME")
        blob_path = directory / f"{compute_short_digest(shape, options, cpu_name)}.blob"
        with suppress(RuntimeError, OSError, ValueError):  # missing or corrupt: compile it again
            blob = read_verified(blob_path)
            compiled_model = get_core().import_model(ov.Tensor(blob, shared_memory=True), "CPU", options)
            return OpenVinoSession(compiled_model, stream_count, blob)
        compiled_model = get_core().compile_model(self._read_graph(directory, shape), "CPU", options)
        with write_atomically(blob_path) as temporary_path:
            temporary_path.write_bytes(compiled_model.export_model().getbuffer())
        write_checksum(blob_path)
        evict_cached_models(directory)
        return OpenVinoSession(compiled_model, stream_count)

    def _read_graph(self, directory: Path, shape: tuple[int, int]) -> ov.Model:
        """Read the graph for `shape`, exporting it if needed. It is read from files to share no memory with torch."""
        fixed_shape = None if self.card.architecture.family_spec.supports_dynamic_shapes else shape
        stem = "graph-{}x{}".format(*fixed_shape) if fixed_shape else "graph"
        paths = directory / f"{stem}.xml", directory / f"{stem}.bin"
        try:
            contents = [read_verified(path).tobytes() for path in paths]
        except OSError, ValueError:
            from gmb.inference.backends.openvino_export import export_graph

            model = self._loaded_model or self._load_model()
            self._loaded_model = None
            with write_atomically(paths[0]) as xml_path, write_atomically(paths[1]) as weights_path:
                export_graph(model, fixed_shape, xml_path, weights_path)
                contents = [xml_path.read_bytes(), weights_path.read_bytes()]
            for path in paths:
                write_checksum(path)
        graph = get_core().read_model(*contents)
        graph.reshape([1, *shape, self.card.architecture.input_channel_count])
        return graph


class OpenVinoSession:
    batch_size = 1

    def __init__(self, compiled_model: ov.CompiledModel, stream_count: int, blob: NDArray | None = None) -> None:
        self.worker_count = stream_count
        self._blob = blob  # an imported model reads this buffer, but does not keep it alive
        self._idle_requests: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for _ in range(stream_count):
            self._idle_requests.put(compiled_model.create_infer_request())

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        request = self._idle_requests.get()
        try:
            return request.infer([pixels], share_inputs=True)[0]
        finally:
            self._idle_requests.put(request)


def _count_cores() -> int:
    return min(get_core().get_property("CPU", "RANGE_FOR_STREAMS")[1], os.cpu_count() or 1)
