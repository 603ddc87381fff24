"""The voting memory: each slot stores the class distribution of its cells, and adds a vote to the logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize

from gmb.errors import ModelError
from gmb.models.memory.base import MemoryModule
from gmb.models.registry import MemoryConfig

_SAMPLES_PER_SLOT = 4
"""Cells sampled from each batch, per slot."""
_RESERVED_FRACTION = 0.25
"""This fraction of the slots accepts only cells that pass the gate, so that rare vegetation keeps its slots."""
_MIN_USAGE = 0.25
"""A slot whose usage falls below this is reinitialized from a new cell."""
_CONSCIENCE_WEIGHT = 0.05
"""Cosine similarity subtracted per unit of usage, which balances the slots (DeSieno, 1988)."""
_VOTE_EPSILON = 0.01


class VotingMemory(MemoryModule):
    """A memory of labeled cells. A cell is one position of the feature map.

    Write: online k-means on sampled cells moves the slots and their class distributions.
    Read: every cell attends to the slots by cosine similarity.
    Vote: the logarithm of the retrieved class distribution is added to the logits.
    """

    class_dependent_buffers = ("class_mix",)
    centre: Tensor
    class_mix: Tensor
    usage: Tensor

    def __init__(self, width: int, config: MemoryConfig, class_count: int) -> None:
        super().__init__(width, config, class_count)
        self.register_buffer("centre", torch.zeros(width))  # C
        self.register_buffer("class_mix", torch.full((config.slots, class_count), 1 / class_count))  # S, classes
        self.register_buffer("usage", torch.zeros(config.slots))  # S; recent assignment rate, 1 = uniform
        self.log_sharpness = nn.Parameter(torch.tensor([math.log(12)]))
        self.strength = nn.Parameter(torch.ones(1))

    def compute_descriptors(self, features: Tensor) -> Tensor:
        # Uncentered features are nearly parallel, so one slot would receive every write.
        return super().compute_descriptors(features - self.centre.to(features.dtype)[:, None, None])

    def compute_scores(self, features: Tensor) -> Tensor:
        return (self.compute_descriptors(features) @ self.bank.T * self.log_sharpness.exp())[:, None]

    def compute_votes(self, features: Tensor) -> Tensor | None:
        if not self.config.reads:
            return None
        probabilities = (self.compute_attention(features)[:, 0] @ self.class_mix).float()  # N, H·W, classes
        batch_size, _, rows, columns = features.shape
        return (
            (self.strength * (probabilities + _VOTE_EPSILON).log())
            .transpose(1, 2)
            .reshape(batch_size, self.class_count, rows, columns)
        )

    def get_class_distributions(self) -> Tensor:
        return self.class_mix

    def retain_slots(self, slot_indices: Sequence[int]) -> None:
        super().retain_slots(slot_indices)
        self.class_mix = self.class_mix[list(slot_indices)]
        self.usage = self.usage[list(slot_indices)]

    @torch.no_grad()
    def write_slots(self, features: Tensor, gate_index: Tensor, labels: Tensor | None = None) -> None:
        """Write a random sample of the batch's labeled cells to the reserved slots, and another to the rest."""
        if labels is None:
            raise ModelError("Training a voting memory needs the crops' labels: call model(images, ndvi, labels).")
        with torch.autocast(features.device.type, enabled=False):
            features = features.float()
            grid_shape = (features.shape[2], features.shape[3])
            self.centre.lerp_(features.mean(dim=(0, 2, 3)), 0.02 if self.centre.any() else 1)
            descriptors = self.compute_descriptors(features).flatten(0, 1)  # N·H·W, C
            class_fractions = (
                adaptive_avg_pool2d(labels, grid_shape).permute(0, 2, 3, 1).flatten(0, 2)
            )  # N·H·W, classes
            if gate_index.ndim == 1:
                gate_index = gate_index[:, None, None]
            gate_index = interpolate(gate_index[:, None], grid_shape, mode="area").flatten()  # N·H·W

            is_eligible = class_fractions.sum(dim=1) >= 0.5
            reserved_count = 0
            if self.config.gate not in ("open", "shut"):
                is_eligible &= gate_index.isfinite()
                reserved_count = int(_RESERVED_FRACTION * len(self.bank))
            passes_gate = is_eligible & (gate_index >= self.config.threshold)

            for slots, mask in ((slice(reserved_count), passes_gate), (slice(reserved_count, None), is_eligible)):
                candidates = mask.nonzero()[:, 0]
                sample = candidates[torch.randperm(len(candidates))[: _SAMPLES_PER_SLOT * len(self.bank[slots])]]
                if len(sample):
                    self._update_slots(slots, descriptors[sample], normalize(class_fractions[sample], p=1, dim=1))

    def _update_slots(self, slots: slice, cells: Tensor, class_fractions: Tensor) -> None:
        """Take one step of online k-means on M cells. With a shut gate, only the class distributions change."""
        bank = self.bank[slots]  # views, which are updated in place
        usage = self.usage[slots]
        updates_bank = self.config.gate != "shut"
        if updates_bank:
            self._reinitialize_stale_slots(slots, cells, class_fractions)
        scores = (cells @ bank.T - _CONSCIENCE_WEIGHT * usage).masked_fill(updates_bank & (usage == 0), -math.inf)
        assignments = scores.argmax(dim=1)  # M
        counts = torch.bincount(assignments, minlength=len(bank))  # S
        step_size = (1 - self.config.momentum**counts)[:, None]  # S, 1

        def average_by_slot(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(bank), values.shape[1]).index_add_(0, assignments, values)
            return sums / counts.clamp(1)[:, None]

        self.class_mix[slots].lerp_(average_by_slot(class_fractions), step_size)
        if updates_bank:
            bank.copy_(normalize(bank.lerp(average_by_slot(cells), step_size), dim=1))
            usage.lerp_(counts * (usage > 0).sum() / len(cells), 0.01 * len(cells) / (_SAMPLES_PER_SLOT * len(bank)))
            self.writes[slots].add_(counts)

    def _reinitialize_stale_slots(self, slots: slice, cells: Tensor, class_fractions: Tensor) -> None:
        """Copy cells into rarely used slots. A growing bank deactivates them, and activates one for a novel cell."""
        bank = self.bank[slots]
        usage = self.usage[slots]
        stale_slots = (usage < _MIN_USAGE).nonzero()[:, 0]
        seed_cells = torch.arange(len(cells), device=cells.device)
        if self.config.grow_below is not None:
            usage[stale_slots] = 0
            self.writes[slots][stale_slots] = 0
            max_similarity = (cells @ bank.T).masked_fill(usage == 0, -2).amax(dim=1)  # M
            seed_cells = seed_cells[max_similarity < self.config.grow_below][:1]
        stale_slots = stale_slots[: len(seed_cells)]
        seed_cells = seed_cells[: len(stale_slots)]
        bank[stale_slots] = cells[seed_cells]
        self.class_mix[slots][stale_slots] = class_fractions[seed_cells]
        usage[stale_slots] = 1
