"""An inference backend that caches encoder outputs, so that changing the correction head needs no new export."""

import hashlib
import threading
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from gmb.models.correction_head import CorrectionHead
from gmb.models.network import SegmentationModel

_MAX_CACHE_BYTES = 2**29


class EncodedWindow(NamedTuple):
    """The encoder stages and the uncorrected logits of one window."""

    stages: list[Tensor]
    logits: Tensor

    def get_byte_count(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.stages, self.logits))


class CachedBackend:
    """Run a PyTorch model on the CPU, and encode each distinct window only once."""

    batch_size = 1
    worker_count = 1
    model_digest = ""
    description = "PyTorch on CPU, float32"

    def __init__(self, model: SegmentationModel) -> None:
        self.card = model.card.model_copy(update={"familiarity_width": None})
        self._model = model
        self._cache: LRUCache[bytes, EncodedWindow] = LRUCache(_MAX_CACHE_BYTES, EncodedWindow.get_byte_count)
        self._lock = threading.Lock()
        self._head: CorrectionHead | None = None

    def with_correction_head(self, head: CorrectionHead | None) -> CachedBackend:
        """Return a backend that applies `head` and shares this backend's cache."""
        backend = copy(self)
        backend._head = head
        return backend

    def create_session(self, shape: tuple[int, int], window_count: int) -> CachedBackend:
        return self

    @torch.no_grad()
    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        stages, logits = self.encode_window(pixels[0])
        if self._head is not None:
            logits = self._head(stages, logits)
        return logits.numpy()

    @torch.no_grad()
    def encode_window(self, window: NDArray[np.uint8]) -> EncodedWindow:
        key = hashlib.sha256(window.tobytes()).digest()
        with self._lock:
            if (encoded := self._cache.get(key)) is None:
                stages = self._model.encoder(self._model.normalize_pixels(torch.from_numpy(np.array(window[None]))))
                encoded = EncodedWindow(
                    [tensor.half() for tensor in stages], self._model.decode_features(stages).float()
                )
                if encoded.get_byte_count() <= _MAX_CACHE_BYTES:
                    self._cache[key] = encoded
        return encoded
