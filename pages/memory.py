"""Memory page: what each slot holds, where it is read, and how it affects predictions."""

import streamlit as st

from dashboard.components.dataset_preview import open_dataset
from dashboard.components.messages import display_progress, escape_markdown, format_user_error
from dashboard.components.scene_settings import prepare_scene, render_scene_thumbnail, show_disable_resampling_button
from dashboard.components.selectors import select_model, select_scene_or_dataset
from dashboard.session import get_workspace
from gmb.errors import PixelSizeError
from gmb.workspace.memory_service import inspect_memory
from gmb.workspace.model_service import read_entry_card
from gmb.workspace.result_cache import get_cached_memory_diagnostics
from gmb.workspace.workspace import SAMPLE_ENTRY_ID


def main() -> None:
    """Show the selectors, the summary, the map of one patch, and then the charts and the slots."""
    workspace = get_workspace()
    model_column, input_column, patch_column = st.columns([3, 3, 2])
    with model_column:
        model_entry = select_model()
    with input_column:
        input_entry, has_labels = select_scene_or_dataset("Look at")

    model_card = read_entry_card(model_entry)
    if model_card.architecture.memory is None:
        message = f"{model_entry.name} is a {model_card.display_name}, which has no memory."
        st.info(escape_markdown(f"{message} Choose a GMBFormer to look into."))
        scene_entry = workspace.scene_catalog.load_entries()[SAMPLE_ENTRY_ID] if has_labels else input_entry
        st.image(render_scene_thumbnail(scene_entry))
        return

    prepared_input = (open_dataset(input_entry), None) if has_labels else prepare_scene(input_entry)
    if prepared_input is None:
        return
    source, overview = prepared_input
    resample = input_entry.manifest.settings.resample
    try:
        with st.container(), st.spinner("Looking into the memory", show_time=True), display_progress() as progress:
            inspection = inspect_memory(workspace, model_entry, source, progress, resample=resample)
    except PixelSizeError as error:
        st.warning(format_user_error(error))
        show_disable_resampling_button(input_entry)
        return

    from dashboard.views import memory, memory_map  # these import torch, which takes seconds

    with patch_column:
        probe = memory_map.select_probe(inspection)
    cached_diagnostics = get_cached_memory_diagnostics(workspace, input_entry, model_entry) if has_labels else None
    split_diagnostics = cached_diagnostics.read_result() if cached_diagnostics else None
    memory.show_memory_summary(split_diagnostics or inspection.diagnostics)

    main_column, side_column = st.columns([3, 1], gap="medium")
    map_key = f"{input_entry.id} {probe.scene.fingerprint}" if has_labels else input_entry.id
    with side_column:
        memory.show_summary_scope(inspection, is_entire_split=split_diagnostics is not None)
        slot_index, ablation = memory_map.select_slot_and_ablation(inspection)
        memory.show_ablation_effect(inspection, probe, ablation, cached_diagnostics)
        memory_map.show_clicked_cell_attention(map_key, probe)
    with main_column:
        memory_map.show_memory_map(map_key, probe, overview, slot_index, ablation)

    memory.show_memory_charts(inspection, model_entry)
    memory.show_annotations(inspection)
    memory.show_slots(inspection)


if __name__ == "__main__":
    main()
