"""The map of one patch on the Memory page, and the controls that choose what it shows.

A `MemoryProbe` holds one patch with its encoder features. A cell is one position of the feature map that reads the
memory, and a slot is one vector of the memory bank.
"""

from enum import StrEnum

import streamlit as st

from dashboard.components.charts import show_figure
from dashboard.components.legends import show_color_swatches, show_colormap_legend
from dashboard.components.map_viewer import pop_selected_points, show_scene_map
from dashboard.session import MapTool, get_session_state
from gmb.classes import get_class_colors
from gmb.diagnostics import attention_layers
from gmb.diagnostics.memory_inspection import MemoryInspection
from gmb.diagnostics.memory_probe import DISABLED_MEMORY, RANDOM_BANK, MemoryAblation, MemoryProbe
from gmb.geo.scene import Scene
from gmb.rendering.colormaps import CHANGED_PIXELS_LEGEND
from gmb.rendering.layers import SceneLayer
from gmb.rendering.memory_figures import build_attention_figure


class _MemoryLayer(StrEnum):
    SLOT_ATTENTION = "This slot"
    TOP_SLOT = "Strongest slot"
    ENTROPY = "Entropy"
    CHANGED_PIXELS = "What changes"
    ABLATED_CLASSES = "Changed map"


def select_probe(inspection: MemoryInspection) -> MemoryProbe:
    """Show the patch selector, and return the selected patch's probe."""
    labels = [f"{number}: {probe.scene.paths[0].name}" for number, probe in enumerate(inspection.probes, 1)]
    return inspection.probes[st.selectbox("Patch", range(len(labels)), format_func=labels.__getitem__)]


def select_slot_and_ablation(inspection: MemoryInspection) -> tuple[int, MemoryAblation]:
    """Show the slot and ablation selectors, and return their values. The most read slot is the default."""
    slot_indices = [slot.slot_index for slot in inspection.slot_summaries]
    most_read_slot = int(inspection.slot_usage.read_counts.argmax())
    slot_index = st.selectbox("Slot", slot_indices, slot_indices.index(most_read_slot))
    ablations = {
        "Without this slot": MemoryAblation(removed_slots=(slot_index,)),
        "With the memory off": DISABLED_MEMORY,
        "With a random bank": RANDOM_BANK,
    }
    return slot_index, ablations[st.radio("What if", list(ablations), index=1)]


def show_clicked_cell_attention(map_key: str, probe: MemoryProbe) -> None:
    """Show the attention weights of the cell that was last clicked on the map `map_key`."""
    inspected_points = get_session_state().inspected_points
    if points := pop_selected_points(map_key, probe.scene.grid):
        inspected_points[map_key] = points[0]
    cell_index = probe.find_cell_index(*inspected_points[map_key]) if map_key in inspected_points else None
    if cell_index is None:
        st.caption("Click the outlined patch to see which slots are read there.")
        return
    attention = probe.attention[cell_index]
    show_figure(build_attention_figure(attention))
    mean_attention = attention.mean(axis=0)
    st.caption(
        f"Slot {mean_attention.argmax()} has the highest attention, {mean_attention.max():.1%}. "
        f"Uniform attention is {1 / probe.active_mask.sum():.1%}."
    )


def show_memory_map(
    map_key: str, probe: MemoryProbe, overview: Scene | None, slot_index: int, ablation: MemoryAblation
) -> None:
    """Show the layer selector, the map with that layer over the patch, and its legend.

    Args:
        map_key: Identifies the map widget and its clicks.
        probe: The patch to show.
        overview: The downsampled copy of the patch's scene, for low zoom levels.
        slot_index: The slot whose attention weights the default layer shows.
        ablation: The modification of the memory whose effect the ablation layers show.
    """
    selected_layer = st.segmented_control(
        "Layer", list(_MemoryLayer), default=_MemoryLayer.SLOT_ATTENTION, required=True, label_visibility="collapsed"
    )
    map_container = st.container(key="inspected")
    match selected_layer:
        case _MemoryLayer.SLOT_ATTENTION:
            layer = attention_layers.build_slot_attention_layer(probe, slot_index)
            show_colormap_legend(attention_layers.ATTENTION_COLORMAP, f"Slot {slot_index}'s share of the attention")
        case _MemoryLayer.TOP_SLOT:
            layer = attention_layers.build_top_slot_layer(probe)
            st.caption(
                "Each cell has the colour of its strongest slot, and is transparent if its attention is uniform."
            )
        case _MemoryLayer.ENTROPY:
            layer = attention_layers.build_entropy_layer(probe)
            show_colormap_legend(attention_layers.ATTENTION_COLORMAP, "Entropy (1 is uniform)")
        case _MemoryLayer.CHANGED_PIXELS:
            layer = attention_layers.build_changed_pixels_layer(probe, ablation)
            show_color_swatches(CHANGED_PIXELS_LEGEND)
        case _MemoryLayer.ABLATED_CLASSES:
            layer = attention_layers.build_ablation_class_layer(probe, ablation)
            class_names = probe.model.card.classes
            show_color_swatches(dict(zip(class_names, get_class_colors(class_names), strict=True)))
    with map_container:
        show_scene_map(
            map_key,
            SceneLayer(probe.scene, overview),
            [layer],
            is_georeferenced=probe.scene.grid.is_georeferenced,
            opacity=0.65,
            tool=MapTool.CLICK,
            highlighted_bounds=probe.area,
            focus_bounds=probe.area,
        )
