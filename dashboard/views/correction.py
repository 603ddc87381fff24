"""The side panel of the Map page's Teach tool. Importing this loads torch."""

from collections.abc import Sequence
from html import escape

import streamlit as st

from dashboard.components.legends import show_class_legend, show_color_swatches
from dashboard.components.map_viewer import MapOverlay, Marker
from dashboard.components.messages import display_errors, display_progress, escape_markdown, show_user_error
from dashboard.components.selectors import paginate_items
from dashboard.session import MapTool, get_session_state, get_workspace
from gmb.classes import get_class_colors
from gmb.correction.annotations import PointAnnotation
from gmb.rendering.colormaps import CHANGED_PIXELS_LEGEND
from gmb.rendering.encoding import to_image_tag
from gmb.workspace.correction_service import CorrectionService, ViewportPrediction
from gmb.workspace.prediction_store import PredictionStore


def show_correction_panel(
    store: PredictionStore, points: Sequence[tuple[float, float]], output_type: str
) -> MapOverlay:
    """Handle the click in `points`, show the panel, and return the overlay of `output_type` with its markers."""
    class_names = store.predictor.card.classes
    notice_container = st.container()
    class_index = st.selectbox(
        "The right class", range(len(class_names)), format_func=class_names.__getitem__, key=f"teach {class_names}"
    )
    with st.container(), display_progress() as progress:
        service = CorrectionService.from_prediction_store(get_workspace(), store, progress)
        if notice := service.annotation_store.describe_recovery():
            notice_container.warning(escape_markdown(notice))
        if points:
            with display_errors():
                service.handle_click(points[0], class_index)
        prediction = service.predict_viewport(progress)
        if prediction.error:
            show_user_error(prediction.error)

    show_class_legend(prediction.class_fractions)
    st.caption(
        "Click an error inside the outline, or outside it to move there. The ring marks where the model is least sure."
    )
    show_changes = st.toggle("Show the pixels that changed")
    annotation_count = len(prediction.annotations)
    noun = "example" if annotation_count == 1 else "examples"
    st.caption(f"{annotation_count} {noun}, changing {prediction.changed_fraction:.1%} of this area.")
    if show_changes:
        show_color_swatches(CHANGED_PIXELS_LEGEND)
    _show_actions(service, prediction.annotations)
    _show_annotations(service, prediction)

    colors = get_class_colors(class_names)
    markers = [Marker(point.row, point.column, colors[point.class_index]) for point in prediction.annotations]
    markers.append(Marker(*prediction.suggest_pixel(), color=None))
    return MapOverlay(prediction.build_layers("changes" if show_changes else output_type), prediction.bounds, markers)


def _show_actions(service: CorrectionService, annotations: Sequence[PointAnnotation]) -> None:
    with st.container(horizontal=True, gap="xsmall"):
        st.button(
            "Undo",
            icon=":material/undo:",
            disabled=not annotations,
            on_click=service.annotation_store.remove_annotation,
            args=list(annotations[-1:]),
        )
        should_save = st.button("Save as a model", type="primary", disabled=not annotations)
    if should_save:
        with display_errors():
            get_workspace().set_selection("Model", service.save_model().id)
            get_session_state().next_tool = MapTool.CLICK
            st.rerun()


def _show_annotations(service: CorrectionService, prediction: ViewportPrediction) -> None:
    """Show a thumbnail of each annotation, newest first."""
    colors = get_class_colors(prediction.class_names)
    page_items = paginate_items(list(enumerate(prediction.annotations))[::-1], "examples")
    with st.container(horizontal=True, gap="xsmall", key="examples"):
        for index, annotation in page_items:
            with st.container(width=64, gap=None):
                color = colors[annotation.class_index]
                class_name = escape(prediction.class_names[annotation.class_index])
                image_tag = to_image_tag(service.corrector.read_thumbnail(annotation))
                st.html(f"<div class='gmb-example' style='border-color:{color}' title='{class_name}'>{image_tag}</div>")
                st.button(
                    "Remove",
                    type="tertiary",
                    key=f"remove {index} {annotation}",
                    on_click=service.annotation_store.remove_annotation,
                    args=[annotation],
                )
