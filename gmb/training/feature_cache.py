"""A disk cache of a frozen encoder's features, keyed by the input pixels so that entries never go stale."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmb.models.network import SegmentationModel
from gmb.storage.atomic import write_atomically
from gmb.storage.disk_cache import DiskCache, get_cache_directory
from gmb.training.config import TrainingConfig

_FORMAT_VERSION = 1
_QUANTIZATION_SCALE = 6.4
"""Features are stored as int8. A layer norm over 384 channels outputs less than 19.6, and 19.6 * 6.4 < 127."""


def enable_feature_cache(model: SegmentationModel, config: TrainingConfig) -> None:
    """Cache the features of `model` if its encoder is frozen and crops come from a fixed pool."""
    if config.pool and config.feature_cache and model.card.architecture.family_spec.has_frozen_encoder:
        model.encoder.use_feature_cache(FeatureCache(int(config.feature_cache * 1e9)))


class FeatureCache:
    """Stores a frozen encoder's quantized output for each image."""

    def __init__(self, max_bytes: int) -> None:
        self._cache = DiskCache(get_cache_directory() / "features", max_bytes)
        self._free_bytes = 0

    def get_or_compute(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        paths = [self._get_entry_path(image) for image in images]
        features_by_path = {path: stored for path in paths if (stored := _read_entry(path)) is not None}
        if missing := {path: index for index, path in enumerate(paths) if path not in features_by_path}:
            computed = compute(images[list(missing.values())]).permute(0, 2, 3, 1)
            for path, features in zip(
                missing, (computed.float() * _QUANTIZATION_SCALE).round().to(torch.int8).cpu(), strict=True
            ):
                features_by_path[path] = features
                self._write_entry(path, features)
        quantized = torch.stack([features_by_path[path] for path in paths]).to(images.device)
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32
        return quantized.permute(0, 3, 1, 2).to(dtype).div_(_QUANTIZATION_SCALE)

    def _get_entry_path(self, image: Tensor) -> Path:
        digest = hashlib.sha256(repr((_FORMAT_VERSION, image.shape)).encode())
        digest.update(image.permute(1, 2, 0).contiguous().cpu().numpy().data)
        return self._cache.get_path(f"{digest.hexdigest()[:32]}.npy")

    def _write_entry(self, path: Path, features: Tensor) -> None:
        size = features.nbytes + 128  # with the file's header
        if size > self._free_bytes:  # evict in bulk, since eviction scans the directory
            self._free_bytes = max(size, self._cache.max_bytes // 32)
            self._cache.evict_entries(reserved_bytes=self._free_bytes)
        if size <= self._cache.max_bytes:
            self._free_bytes -= size
            with suppress(OSError), write_atomically(path) as temporary_path:  # a full disk only makes it slower
                np.save(temporary_path, features.numpy())


def _read_entry(path: Path) -> Tensor | None:
    try:
        return torch.from_numpy(np.load(path))
    except OSError, ValueError, EOFError:
        return None
