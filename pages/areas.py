"""The Areas page: hectares per zone, with confidence intervals."""

from enum import StrEnum

import streamlit as st

from dashboard.components.job_status import show_job_status
from dashboard.components.map_viewer import pop_selected_points
from dashboard.components.messages import display_progress
from dashboard.components.scene_settings import prepare_scene
from dashboard.components.selectors import select_model, select_scene, select_view
from dashboard.session import get_workspace, open_prediction_store
from dashboard.views import accuracy_assessment, area_options, areas
from dashboard.views.prediction import ensure_full_scene_prediction
from gmb.workspace.area_service import AreaService, open_area_service
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.scene_service import build_scene_layer


class AreaView(StrEnum):
    """The views of the page. Each value is the label of its button."""

    RESULTS = "Figures"
    ACCURACY = "How sure is it?"


def main() -> None:
    main_column, side_column = st.columns([3, 1], gap="medium")
    with side_column:
        scene_entry = select_scene()
        model_entry = select_model()
    with main_column:
        prepared_scene = prepare_scene(scene_entry)
        if not prepared_scene:
            return
        scene, overview = prepared_scene
        store = open_prediction_store(scene_entry, model_entry)
    with side_column:
        options = area_options.select_area_options(scene_entry, scene, store.predictor.card.classes)
    with main_column, st.container():
        earlier_store = open_prediction_store(options.earlier_entry, model_entry) if options.earlier_entry else None
        service = _open_service(store, earlier_store, options)
        area_report = accuracy_assessment.load_area_report(service)

    selected_zone_index = None
    if area_report.has_zones:
        selected_zone_index = areas.get_selected_zone_index(service, pop_selected_points(scene_entry.id, scene.grid))
    zone = area_report.total_result if selected_zone_index is None else area_report.zone_results[selected_zone_index]
    toolbar = main_column.container(horizontal=True, vertical_alignment="center", gap="medium")
    with toolbar:
        view = AreaView(select_view("areas", [view.value for view in AreaView]))
    with side_column:
        is_labeling = view is AreaView.ACCURACY and area_report.reference_sample.next_point is not None
        if not is_labeling:  # the statistics would bias the labels
            areas.show_zone_summary(area_report, zone)
        with st.container(horizontal=True, gap="xsmall"):
            areas.show_area_downloads(service, area_report, scene_entry.name)
    if view is AreaView.ACCURACY:
        earlier_scene = earlier_store.predictor.scene if earlier_store else None
        with main_column:
            accuracy_assessment.show_accuracy_assessment(service, area_report, zone, scene, earlier_scene)
        return
    with toolbar:
        display = areas.select_zone_display(area_report)
    with main_column:
        areas.show_area_results(
            service,
            area_report,
            display,
            selected_zone_index,
            map_key=scene_entry.id,
            scene_layer=build_scene_layer(scene, overview),
            is_drawing_shape=options.is_drawing_shape,
        )


def _open_service(
    store: PredictionStore, earlier_store: PredictionStore | None, options: area_options.AreaOptions
) -> AreaService:
    """Stop the page, showing the pending jobs, until the maps and their statistics exist."""
    map_paths = [ensure_full_scene_prediction(date_store) for date_store in (store, earlier_store) if date_store]
    if not all(map_paths):
        st.stop()
    config = options.config.model_copy(update={"earlier": map_paths[1]}) if earlier_store else options.config
    with display_progress() as progress:
        service_or_job = open_area_service(get_workspace(), store, config, progress)
    if not isinstance(service_or_job, AreaService):
        show_job_status(service_or_job)
        st.stop()
    return service_or_job


if __name__ == "__main__":
    main()
