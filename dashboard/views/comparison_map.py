"""Map viewer and class-merge form of the Compare page."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial

import streamlit as st

from dashboard.components.legends import show_color_swatches
from dashboard.components.map_viewer import SplitView, show_scene_map
from dashboard.components.messages import escape_markdown
from dashboard.session import MapTool
from gmb.class_mapping import ClassMapping
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.rendering.comparison_layers import ERROR_STYLE, CategoricalLayer
from gmb.rendering.layers import SceneLayer
from gmb.rendering.tiles import Layer
from gmb.workspace.comparison_service import ClassMergeStore, ComparisonRegion, build_class_style


class _MapView(StrEnum):
    SIDE_BY_SIDE = "Side by side"
    SWIPE = "Swipe"
    DISAGREEMENT = "Disagreement"
    ERRORS = "Errors"
    LABELS = "Labels"


_LABELED_VIEWS = (_MapView.ERRORS, _MapView.LABELS)
_SINGLE_MAP_VIEWS = (_MapView.DISAGREEMENT, _MapView.LABELS)


def confirm_class_merges(merge_store: ClassMergeStore) -> ClassMapping | None:
    """Return the mapping onto common classes, or show a form and return None if the classes do not match."""
    class_mapping = merge_store.find_class_mapping()
    if class_mapping is None:
        _show_merge_form(merge_store)
        return None
    descriptions = [f"{name} as {target}" for name, target in merge_store.load_merges().items() if name != target]
    with st.container(horizontal=True, vertical_alignment="center"):
        if descriptions:
            st.caption(escape_markdown(f"Compared with {', '.join(descriptions)}."), width="content")
            st.button("Change", type="tertiary", icon=":material/edit:", on_click=merge_store.clear_merges)
    return class_mapping


def show_comparison_map(
    key: str,
    scenes: tuple[Scene, Scene | None],
    regions: Sequence[ComparisonRegion],
    class_names: Sequence[str],
    display_names: Sequence[str],
    *,
    focus_bounds: PixelBounds | None = None,
) -> None:
    """Show both models' predictions over `scenes`, a scene and its overview. The PNG shows the last region."""
    image_layer = SceneLayer(*scenes)
    has_labels = any(region.label_source for region in regions)
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        views = [view for view in _MapView if has_labels or view not in _LABELED_VIEWS]
        view = st.segmented_control("View", views, default=views[0], required=True, label_visibility="collapsed")
        opacity = st.slider("Opacity", 0, 100, 60, 5, "Opacity %d%%", label_visibility="collapsed", width=130)
        if regions:
            render_png = partial(regions[-1].render_png, image_layer, class_names, display_names)
            st.download_button(
                "PNG", render_png, "comparison.png", "image/png", icon=":material/download:", on_click="ignore"
            )

    style = ERROR_STYLE if view == _MapView.ERRORS else build_class_style(class_names)
    left_layers: list[Layer] = []
    right_layers: list[Layer] = []
    for region in regions:
        label_sources = [region.label_source] if view in _LABELED_VIEWS and region.label_source else []
        if view == _MapView.DISAGREEMENT:
            style = region.difference_style
            left_layers.append(region.build_difference_layer())
        elif view == _MapView.LABELS:
            left_layers.append(CategoricalLayer(style, label_sources))
        else:
            left_layers.append(CategoricalLayer(style, [region.source_a, *label_sources]))
            right_layers.append(CategoricalLayer(style, [region.source_b, *label_sources]))

    split_view = None
    if view not in _SINGLE_MAP_VIEWS:
        split_view = SplitView(right_layers, display_names, is_swipe_mode=view == _MapView.SWIPE)
    with st.container(key="compared"):
        show_scene_map(
            key,
            image_layer,
            left_layers,
            is_georeferenced=scenes[0].grid.is_georeferenced,
            opacity=opacity / 100,
            tool=None if has_labels else MapTool.CLICK,
            split_view=split_view,
            focus_bounds=focus_bounds,
        )
    show_color_swatches(style.legend)


def _show_merge_form(merge_store: ClassMergeStore) -> None:
    st.info("These have different classes. Say what each is to be compared as.")
    with st.form(f"{merge_store.selection_name} form", border=False, width=700):
        columns = st.columns(2)
        merges = {}
        for index, (name, suggestion) in enumerate(merge_store.suggest_merges().items()):
            targets = merge_store.list_targets(name)
            merges[name] = columns[index % 2].selectbox(escape_markdown(name), targets, targets.index(suggestion))
        if st.form_submit_button("Confirm", type="primary"):
            merge_store.save_merges(merges)
            st.rerun()
