"""Map layers of a probe's attention. The color scales are absolute, so uniform attention renders uniformly."""

import numpy as np
from numpy.typing import NDArray
from plotly.colors import qualitative, sequential

from gmb.classes import build_class_palette, build_palette
from gmb.diagnostics.memory_probe import MemoryAblation, MemoryProbe
from gmb.models.memory.statistics import compute_normalized_entropy
from gmb.rendering.colormaps import Colormap, render_changed_pixels
from gmb.rendering.layers import ArrayLayer

ATTENTION_COLORMAP = Colormap(sequential.Viridis, 0, 1)


def build_slot_attention_layer(probe: MemoryProbe, slot: int) -> ArrayLayer:
    return _build_cell_layer(probe, ATTENTION_COLORMAP(probe.attention[..., slot].mean(axis=1)))


def build_entropy_layer(probe: MemoryProbe) -> ArrayLayer:
    return _build_cell_layer(
        probe, ATTENTION_COLORMAP(compute_normalized_entropy(probe.attention[..., probe.active_mask]).mean(axis=1))
    )


def build_top_slot_layer(probe: MemoryProbe) -> ArrayLayer:
    """Color each cell by its top slot, with an opacity that grows as that slot's weight exceeds the uniform weight."""
    attention = probe.attention.mean(axis=1)
    uniform_weight = 1 / probe.active_mask.sum()
    colors = build_palette(qualitative.Dark24)[attention.argmax(axis=1) % len(qualitative.Dark24)]
    colors[:, 3] = 255 * (1 - uniform_weight / attention.max(axis=1)).clip(0, 1)
    return _build_cell_layer(probe, colors)


def build_ablation_class_layer(probe: MemoryProbe, ablation: MemoryAblation) -> ArrayLayer:
    return ArrayLayer(
        probe.scene.grid, probe.area, build_class_palette(probe.model.card.classes)[probe.predict_classes(ablation)]
    )


def build_changed_pixels_layer(probe: MemoryProbe, ablation: MemoryAblation) -> ArrayLayer:
    return ArrayLayer(
        probe.scene.grid, probe.area, render_changed_pixels(probe.predict_classes(), probe.predict_classes(ablation))
    )


def _build_cell_layer(probe: MemoryProbe, colors: NDArray[np.uint8]) -> ArrayLayer:
    return ArrayLayer(
        probe.scene.grid, probe.area, (colors * probe.valid_mask[:, None]).reshape(*probe.cell_grid_shape, 4)
    )
