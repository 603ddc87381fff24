"""GMBFormer's memory: a bank of vegetation prototypes that every patch can query (arXiv 2606.06363)."""

from itertools import compress

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gmb.models.memory.base import MemoryModule
from gmb.models.registry import MemoryConfig


class PrototypeMemory(MemoryModule):
    """The published memory, in three steps.

    Write: a crop that passes the NDVI gate moves its nearest slot toward its mean feature.
    Read: every position attends to the slots with multi-head cross-attention.
    Fuse: a 1×1 convolution merges the features with the readout, scaled by a learned gate.
    """

    def __init__(self, width: int, config: MemoryConfig, class_count: int) -> None:
        super().__init__(width, config, class_count)
        self.query = nn.Conv2d(width, width, 1, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.gate = nn.Parameter(torch.tensor([-3.0]))
        self.fuse = nn.Sequential(nn.Conv2d(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())

    def forward(self, features: Tensor) -> Tensor:
        strength = self.gate.sigmoid() * float(self.config.reads)
        readout = strength.to(features.dtype) * self.read_slots(features)  # N, C, H, W
        return self.fuse(torch.cat([features, readout], dim=1))  # N, 2C, H, W -> N, C, H, W

    @torch.no_grad()
    def write_slots(self, features: Tensor, gate_index: Tensor, labels: Tensor | None = None) -> list[int]:
        """Update the bank by a moving average, crop by crop. Return each crop's slot, or -1 if it is gated out."""
        passes_gate = self.config.apply_gate(gate_index.reshape(len(gate_index), -1).nanmean(dim=1).tolist())  # N
        descriptors = normalize(features.float().mean(dim=(2, 3)), dim=1)  # N, C
        momentum = self.config.momentum
        slots = [-1] * len(features)
        for crop in compress(range(len(features)), passes_gate):
            slot = self._select_slot(descriptors[crop])
            slots[crop] = slot
            self.bank[slot] = normalize(momentum * self.bank[slot] + (1 - momentum) * descriptors[crop], dim=0)
            self.writes[slot] += 1
        return slots

    def _select_slot(self, descriptor: Tensor) -> int:
        """Return the most similar slot. A growing bank activates a new slot if none is similar enough."""
        # Not a matrix product, which autocast would round into ties.
        similarity = (self.bank * descriptor).sum(dim=1)  # S
        if self.config.grow_below is not None:
            is_inactive = self.writes == 0
            similarity[is_inactive] = -2
            if is_inactive.any() and similarity.max() < self.config.grow_below:
                slot = int(is_inactive.nonzero()[0])
                self.bank[slot] = descriptor
                return slot
        return int(similarity.argmax())

    def compute_scores(self, features: Tensor) -> Tensor:
        queries = self._split_heads(self.query(features).flatten(2).transpose(1, 2))  # N, heads, H·W, C/heads
        keys = self._split_heads(self.key(self.bank)[None])  # 1, heads, S, C/heads
        scale = (self.key.out_features / self.config.heads) ** -0.5
        return queries @ (keys * scale).transpose(2, 3)  # N, heads, H·W, S

    def read_slots(self, features: Tensor) -> Tensor:
        values = self._split_heads(self.value(self.bank)[None])  # 1, heads, S, C/heads
        readout = (self.compute_attention(features) @ values).transpose(1, 2)  # N, H·W, heads, C/heads
        batch_size, width, rows, columns = features.shape
        return readout.reshape(batch_size, rows, columns, width).permute(0, 3, 1, 2)  # N, C, H, W

    def get_logged_state(self) -> dict[str, float]:
        return {"gate": self.gate.sigmoid().item()} | super().get_logged_state()

    def _split_heads(self, tokens: Tensor) -> Tensor:
        heads = self.config.heads
        return tokens.reshape(tokens.shape[0], -1, heads, self.key.out_features // heads).transpose(1, 2)
