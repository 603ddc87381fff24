"""The base of every memory: a bank of unit vectors, their write counts, and attention over them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gmb.models.registry import MemoryConfig


class MemoryModule(nn.Module, ABC):
    """A bank of S slots of width C. Training writes the slots without gradients, and every position reads them."""

    class_dependent_buffers: ClassVar[tuple[str, ...]] = ()
    """Buffers that cannot be transferred to a model with other classes."""
    bank: Tensor
    writes: Tensor

    def __init__(self, width: int, config: MemoryConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.class_count = class_count
        self.register_buffer("bank", normalize(torch.randn(config.slots, width), dim=1))  # S, C
        self.register_buffer("writes", torch.zeros(config.slots, dtype=torch.int64))  # S

    @abstractmethod
    def write_slots(self, features: Tensor, gate_index: Tensor, labels: Tensor | None = None) -> object:
        """Update the bank from one training batch.

        Args:
            features: Encoder features (N, C, H, W).
            gate_index: The gate's spectral index from -1 to 1, per crop (N) or per pixel. NaN where it is unknown.
            labels: Class fractions per pixel (N, classes, height, width), all 0 for an ignored pixel.
        """

    @abstractmethod
    def compute_scores(self, features: Tensor) -> Tensor:
        """Return the attention logits of each position for each slot: (N, heads, H·W, S)."""

    def forward(self, features: Tensor) -> Tensor:
        """Return the features that the decoder receives: (N, C, H, W)."""
        return features

    def compute_votes(self, features: Tensor) -> Tensor | None:
        """Return a term to add to the logits (N, classes, H, W), if this rule has one."""
        return None

    def compute_attention(self, features: Tensor) -> Tensor:
        """Return the attention weights of each position over the active slots: (N, heads, H·W, S)."""
        scores = self.compute_scores(features)
        if self.config.grow_below is not None:
            scores = scores.masked_fill(self.active_slot_mask.logical_not(), -1e4)
        return scores.softmax(dim=3)

    @property
    def active_slot_mask(self) -> Tensor:
        """The slots that can be read (S): all, or in a growing bank those that have been written."""
        if self.config.grow_below is None:
            return torch.ones_like(self.writes, dtype=torch.bool)
        return torch.logical_or(self.writes > 0, self.writes.sum() == 0)

    def compute_descriptors(self, features: Tensor) -> Tensor:
        """Return each position as a unit vector in the space of the slots: (N, H·W, C)."""
        return normalize(features.flatten(2).transpose(1, 2), dim=2)

    def get_class_distributions(self) -> Tensor | None:
        """Return the class distribution that each slot stores (S, classes), if this rule has one."""
        return None

    def get_logged_state(self) -> dict[str, float]:
        """Return the values that training logs at each step."""
        return {"slots": int((self.writes > 0).sum())}

    def retain_slots(self, slot_indices: Sequence[int]) -> None:
        """Remove every slot that is not in `slot_indices`."""
        self.bank = self.bank[list(slot_indices)]
        self.writes = self.writes[list(slot_indices)]
