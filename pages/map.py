"""The Map page: predict green space in a scene, inspect the result and correct the model."""

from typing import TYPE_CHECKING

import streamlit as st

from dashboard.components.legends import show_layer_legend
from dashboard.components.map_viewer import MapOverlay, pop_selected_points, show_scene_map
from dashboard.components.messages import display_errors, format_user_error, show_properties
from dashboard.components.scene_settings import (
    prepare_scene,
    show_disable_resampling_button,
    show_scene_settings_dialog,
)
from dashboard.components.selectors import select_model, select_scene
from dashboard.session import MapTool, get_session_state, open_prediction_store
from dashboard.views.prediction import show_prediction_panel
from gmb.errors import PixelSizeError
from gmb.workspace.scene_service import build_scene_layer

if TYPE_CHECKING:
    from streamlit.delta_generator import DeltaGenerator

    from gmb.workspace.prediction_store import PredictionStore

LAYER_LABELS = {"image": "Image", "classes": "Classes", "confidence": "Confidence", "ndvi": "NDVI"}
TOOL_LABELS = {MapTool.CLICK: "Click a patch", MapTool.BOX: "Draw a box", MapTool.TEACH: "Teach"}


def main() -> None:
    main_column, side_column = st.columns([3, 1], gap="medium")
    with side_column:
        scene_entry = select_scene()
        model_entry = select_model()
        panel = st.container()
        with st.container(horizontal=True, gap="small"):
            if st.button("Settings", icon=":material/tune:", type="tertiary"):
                show_scene_settings_dialog(scene_entry)
            footer = st.empty()
    with main_column:
        toolbar = st.container(horizontal=True, vertical_alignment="center", gap="medium")
        map_container = st.container()
        prepared_scene = prepare_scene(scene_entry)
    if prepared_scene is None:
        return
    scene, overview = prepared_scene

    with toolbar:
        layer_name = select_layer(has_ndvi=scene.has_ndvi)
        tool = select_tool()
        opacity_percent = st.slider("Opacity", 0, 100, 60, 5, "Opacity %d%%", label_visibility="collapsed", width=130)
        has_base_map = st.toggle(
            "Online base map", disabled=not scene.grid.is_georeferenced, help="Fetched from OpenStreetMap"
        )

    overlay = MapOverlay()
    with panel, display_errors():
        try:
            with st.container():
                store = open_prediction_store(scene_entry, model_entry)
        except PixelSizeError as error:
            st.warning(format_user_error(error))
            show_disable_resampling_button(scene_entry)
            show_properties(scene.describe_reader())
        else:
            overlay = show_tool_panel(store, tool, layer_name, footer)

    ndvi_layers = [build_scene_layer(scene, overview, show_ndvi=True)] if layer_name == "ndvi" else []
    with map_container:
        show_scene_map(
            scene_entry.id,
            build_scene_layer(scene, overview),
            [*ndvi_layers, *overlay.layers],
            is_georeferenced=scene.grid.is_georeferenced,
            opacity=opacity_percent / 100,
            tool="box" if tool == MapTool.BOX else "click",
            highlighted_bounds=overlay.highlighted_bounds,
            markers=overlay.markers,
            has_base_map=has_base_map,
        )


def select_layer(*, has_ndvi: bool) -> str:
    layer_names = [name for name in LAYER_LABELS if has_ndvi or name != "ndvi"]
    return st.segmented_control(
        "Layer",
        layer_names,
        default="classes",
        required=True,
        format_func=LAYER_LABELS.__getitem__,
        label_visibility="collapsed",
    )


def select_tool() -> MapTool:
    session = get_session_state()
    st.session_state["tool"] = session.next_tool or st.session_state.get("tool", MapTool.CLICK)
    session.next_tool = None
    st.segmented_control(
        "Tool",
        list(TOOL_LABELS),
        key="tool",
        required=True,
        format_func=TOOL_LABELS.__getitem__,
        label_visibility="collapsed",
    )
    return MapTool(st.session_state["tool"])


def show_tool_panel(store: PredictionStore, tool: MapTool, layer_name: str, footer: DeltaGenerator) -> MapOverlay:
    """Apply `tool` to the user's map input, show its side panel, and return what to draw over the scene."""
    show_layer_legend(layer_name)
    grid = store.predictor.scene.grid
    if tool == MapTool.TEACH:
        with st.spinner("Preparing to learn", show_time=True):
            from dashboard.views.correction import show_correction_panel  # imports torch
        return show_correction_panel(store, pop_selected_points(store.scene_entry.id, grid), layer_name)
    overlay = show_prediction_panel(store, pop_selected_points(store.scene_entry.id, grid), layer_name)
    footer.button("Clear patches", icon=":material/ink_eraser:", type="tertiary", on_click=store.clear_patches)
    return overlay


if __name__ == "__main__":
    main()
