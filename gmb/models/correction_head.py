"""The correction head: point annotations that shift the logits of pixels with similar features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize

from gmb.models.layers import upsample_like
from gmb.models.metadata import CorrectionConfig

# All of these are part of the checkpoint format.
_NARROW_DEEP_BANDWIDTH = 0.1
_NARROW_FINE_BANDWIDTH = 0.5
_CONTEXT_FREE_WEIGHT = 0.4
"""The fraction of the wide kernel that applies whether or not the context is similar."""
_CONTEXT_BANDWIDTH_FACTOR = 1.25
"""Widens the rest of the wide kernel, which applies only where the context is similar."""
_CONTEXT_SIZE = 7


class CorrectionHead(nn.Module):
    """K annotations, each with a wide kernel for all similar pixels and a narrow one for the annotated pixel.

    Deep features identify the land cover, and their local mean is its context. Fine features, from the first stage,
    separate the pixels within one deep cell.
    """

    deep_centre: Tensor
    fine_centre: Tensor
    deep_keys: Tensor
    around_keys: Tensor
    fine_keys: Tensor
    peaks: Tensor
    wide: Tensor
    narrow: Tensor
    classes: Tensor

    def __init__(self, config: CorrectionConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("deep_centre", torch.zeros(config.deep_width))
        self.register_buffer("fine_centre", torch.zeros(config.fine_width))
        self.register_buffer("deep_keys", torch.zeros(config.count, config.deep_width))
        self.register_buffer("around_keys", torch.zeros(config.count, config.deep_width))
        self.register_buffer("fine_keys", torch.zeros(config.count, config.fine_width))
        self.register_buffer("peaks", torch.ones(config.count))  # cosine similarity at the annotated pixel
        self.register_buffer("wide", torch.zeros(config.count, class_count))
        self.register_buffer("narrow", torch.zeros(config.count, class_count))
        self.register_buffer("classes", torch.zeros(config.count, dtype=torch.int64))

    def forward(self, stages: Sequence[Tensor], logits: Tensor) -> Tensor:
        features = compute_normalized_features(stages, self.config.stage, self.deep_centre, self.fine_centre)
        similarities = [
            upsample_like(_compute_key_similarity(cells, keys), logits).permute(0, 2, 3, 1)  # N, H, W, K
            for cells, keys in zip(features, self.key_vectors, strict=True)
        ]
        wide, narrow = self.compute_kernels(*similarities)
        return logits + (wide @ self.wide + narrow @ self.narrow).permute(0, 3, 1, 2)

    @property
    def key_vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.deep_keys, self.around_keys, self.fine_keys

    def compute_cosine_similarity(self, stages: Sequence[Tensor]) -> Tensor:
        """Return the cosine similarity of each deep cell to each annotation: (N, K, H, W)."""
        deep, _, _ = compute_normalized_features(stages, self.config.stage, self.deep_centre, self.fine_centre)
        return _compute_key_similarity(deep, self.deep_keys)

    def compute_kernels(self, deep: Tensor, context: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
        """Return the wide and the narrow kernel (..., K), from the three cosine similarities (..., K)."""
        # Gaussian kernels: with longer tails, one annotation would shift the logits of the entire scene.
        squared_distance = (self.peaks - deep).relu().square()
        squared_bandwidth = self.config.reach**2
        contextual = (
            -squared_distance / (squared_bandwidth * _CONTEXT_BANDWIDTH_FACTOR**2)
            - (1 - context).square() / squared_bandwidth
        ).exp()
        wide = (
            _CONTEXT_FREE_WEIGHT * (-squared_distance / squared_bandwidth).exp()
            + (1 - _CONTEXT_FREE_WEIGHT) * contextual
        )
        return wide, (-squared_distance / _NARROW_DEEP_BANDWIDTH**2 - (1 - fine) / _NARROW_FINE_BANDWIDTH).exp()


def compute_normalized_features(
    stages: Sequence[Tensor], stage: int, deep_center: Tensor, fine_center: Tensor
) -> list[Tensor]:
    """Return the deep, context and fine features of each cell, centered and scaled to unit length."""
    deep = stages[stage - 1].float() - deep_center[:, None, None]
    fine = stages[0].float() - fine_center[:, None, None]
    context = avg_pool2d(deep, _CONTEXT_SIZE, 1, _CONTEXT_SIZE // 2)
    return [normalize(features, dim=1) for features in (deep, context, fine)]


def _compute_key_similarity(cells: Tensor, keys: Tensor) -> Tensor:
    return (cells.permute(0, 2, 3, 1) @ keys.T).permute(0, 3, 1, 2).float()
