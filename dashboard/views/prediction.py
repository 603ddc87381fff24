"""The Map page's side panel: the summary, downloads and controls of a prediction."""

from collections.abc import Sequence
from pathlib import Path

import streamlit as st

from dashboard.components.job_status import show_command, show_job_status
from dashboard.components.legends import show_class_legend
from dashboard.components.map_viewer import MapOverlay
from dashboard.components.messages import display_errors, display_progress, escape_markdown, show_properties
from dashboard.server.routes import create_download_url
from gmb.inference.prediction_raster import PredictionRaster
from gmb.storage.paths import sanitize_filename
from gmb.workspace.prediction_store import PredictionStore, StoredPrediction

_DOWNLOAD_LABELS = {
    "classes": "Map (GeoTIFF)",
    "confidence": "Confidence (GeoTIFF)",
    "probabilities": "Probabilities (GeoTIFF)",
    "polygons": "Polygons (GeoPackage)",
}


def show_prediction_panel(
    store: PredictionStore, points: Sequence[tuple[float, float]], output_type: str
) -> MapOverlay:
    """Predict the region that `points` select, show the panel, and return the overlay of `output_type`."""
    with st.container(), display_errors(), display_progress() as progress:
        store.predict_selection(points, progress)
    latest_prediction = store.get_latest_prediction()
    if latest_prediction:
        _show_prediction_summary(store, latest_prediction)
    layers = store.build_layers(output_type) if output_type in ("classes", "confidence") else []
    _show_full_scene_controls(store)
    return MapOverlay(layers, latest_prediction.pixel_bounds if latest_prediction else None)


def _show_prediction_summary(store: PredictionStore, prediction: StoredPrediction) -> None:
    raster = PredictionRaster.from_file(prediction.path)
    st.markdown("**The whole scene**" if prediction.pixel_bounds == store.scene_bounds else "**The outlined area**")
    if any(raster.shares().values()):
        show_class_legend(raster.shares())
    else:
        st.caption("The scene has no data here.")
    with st.container():
        if warning := raster.format_ood_warning("Choose Teach above the map to correct them."):
            st.caption(f":orange[:material/warning:] {escape_markdown(warning)}")
    with st.container(horizontal=True, gap="xsmall"):
        show_prediction_downloads(prediction, store.scene_entry.name)
        with st.popover("Details", icon=":material/info:"):
            show_properties(raster.account())
            show_command(store.to_cli_args(prediction.pixel_bounds, "map.tif"))


def show_prediction_downloads(prediction: StoredPrediction, scene_name: str, label: str = "Download") -> None:
    stem = sanitize_filename(Path(scene_name).stem)
    with st.popover(label, icon=":material/download:"):
        for output_type, path in prediction.get_existing_outputs().items():
            url = create_download_url(path, f"{stem}-{output_type}{path.suffix.replace('tiff', 'tif')}")
            st.link_button(_DOWNLOAD_LABELS[output_type], url, width="stretch")


def _show_full_scene_controls(store: PredictionStore) -> None:
    jobs = store.list_jobs()
    for job in jobs:
        show_job_status(job)
    if any(job.get_status().is_active for job in jobs):
        return
    existing_outputs = store.get_prediction(store.scene_bounds).get_existing_outputs()
    missing_types = [
        output_type for output_type in ("polygons", "probabilities") if output_type not in existing_outputs
    ]
    extra_types = (
        st.pills("Also write", missing_types, selection_mode="multi", format_func=str.capitalize)
        if missing_types
        else []
    )
    if extra_types or "classes" not in existing_outputs:
        if st.button("Map the whole scene", type="primary", width="stretch"):
            store.submit_prediction_job(store.scene_bounds, extra_types)
            st.rerun()
    elif (latest_prediction := store.get_latest_prediction()) and latest_prediction.pixel_bounds != store.scene_bounds:
        st.button("Back to the whole scene", width="stretch", on_click=store.predict_region, args=[store.scene_bounds])


def ensure_full_scene_prediction(store: PredictionStore) -> Path | None:
    """Return the path of the full-scene prediction, or show the controls of its job and return None.

    A small scene is predicted inline.
    """
    prediction = store.get_prediction(store.scene_bounds)
    if not prediction.is_intact and store.is_small_scene and not store.list_jobs():
        with display_progress() as progress:
            store.predict_region(store.scene_bounds, progress)
    if prediction.is_intact:
        return prediction.path
    st.markdown(f"Areas are counted on a map of all of **{escape_markdown(store.scene_entry.name)}**.")
    for job in (jobs := store.list_jobs()):
        show_job_status(job)
    if not any(job.get_status().is_active for job in jobs):
        st.button(
            "Map the whole scene",
            f"map {store.directory}",
            on_click=store.submit_prediction_job,
            args=[store.scene_bounds],
            type="primary",
        )
    return None
