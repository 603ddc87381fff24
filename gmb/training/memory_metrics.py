"""Memory bank statistics that are logged at each validation."""

from collections.abc import Sequence

import numpy as np
import torch

from gmb.datasets.samples import Sample
from gmb.geo.grid import PixelBounds
from gmb.models.memory.statistics import (
    compute_effective_slot_count,
    compute_mean_similarity,
    compute_normalized_entropy,
    count_slot_reads,
)
from gmb.models.network import SegmentationModel
from gmb.models.precision import enable_autocast
from gmb.rendering.previews import PREVIEW_SIZE


@torch.no_grad()
def compute_memory_metrics(
    model: SegmentationModel, crops: Sequence[tuple[Sample, PixelBounds]], dtype: torch.dtype
) -> dict[str, float]:
    """Return the slot usage, attention entropy and slot similarity on `crops`. Empty if there is no memory."""
    memory = model.memory
    if memory is None:
        return {}
    pixels = np.stack(
        [
            sample.scene.read_image(bounds).fill_nodata_by_reflection().pad_to_shape((PREVIEW_SIZE, PREVIEW_SIZE)).rgb
            for sample, bounds in crops
        ]
    )
    with enable_autocast(memory.bank.device, dtype):
        features = model.encoder(model.normalize_pixels(torch.from_numpy(pixels).to(memory.bank.device)))[2]
    attention = memory.compute_attention(features.float())[..., memory.active_slot_mask].cpu().numpy()
    return {
        "slots_written": compute_effective_slot_count(memory.writes.cpu().numpy()),
        "slots_read": compute_effective_slot_count(count_slot_reads(attention)),
        "attention_entropy": float(compute_normalized_entropy(attention).mean()),
        "slot_similarity": compute_mean_similarity(memory.bank[memory.active_slot_mask].cpu().numpy()),
    }
