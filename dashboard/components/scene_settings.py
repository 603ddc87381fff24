"""Open a scene for display, and let the user override how it is read."""

import streamlit as st
from PIL import Image

from dashboard.components.forms import show_config_controls
from dashboard.components.job_status import show_job_status
from dashboard.components.messages import display_errors, format_user_error
from dashboard.session import get_workspace
from gmb.config import PredictionConfig
from gmb.errors import BandOrderError
from gmb.geo.scene import Scene
from gmb.jobs.queue import Job
from gmb.workspace import scene_service
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.overviews import ensure_overview
from gmb.workspace.scene_service import update_scene_config


def prepare_scene(entry: CatalogEntry) -> tuple[Scene, Scene | None] | None:
    """Return the scene and its optional overview. If it cannot be displayed yet, show the reason and return None."""
    with display_errors():
        try:
            with st.spinner("Opening the scene"):
                scene = scene_service.open_scene(get_workspace(), entry)
        except BandOrderError as error:
            _show_band_order_form(entry, error)
            return None
        overview = ensure_overview(get_workspace(), entry, scene)
        if not isinstance(overview, Job):
            return scene, overview
        show_job_status(overview)
        st.image(render_scene_thumbnail(entry), "The middle of the scene")
    return None


def render_scene_thumbnail(entry: CatalogEntry) -> Image.Image:
    with st.spinner("Opening the scene"):
        return scene_service.render_scene_thumbnail(get_workspace(), entry)


def show_disable_resampling_button(entry: CatalogEntry) -> None:
    st.button("Map it without resampling", on_click=update_scene_config, args=[entry], kwargs={"resample": False})


@st.dialog("How this scene is read and mapped", width="medium")
def show_scene_settings_dialog(entry: CatalogEntry) -> None:
    config = entry.manifest.settings
    with st.form("settings", border=False):
        values = show_config_controls(config, PredictionConfig.model_fields, f"{entry.id} {config}", column_count=3)
        if st.form_submit_button("Apply", type="primary"):
            with display_errors():
                update_scene_config(entry, **values)
                st.rerun()


def _show_band_order_form(entry: CatalogEntry, error: BandOrderError) -> None:
    previews = scene_service.render_band_order_previews(entry)
    if previews:
        st.info(format_user_error(error))
        st.subheader("Which of these has natural colours?", anchor=False)
        for column, (band_order, image) in zip(st.columns(4), previews.items(), strict=False):
            column.image(image, width="stretch")
            label = band_order.replace(",", ", ")
            column.button(label, on_click=update_scene_config, args=[entry], kwargs={"bands": band_order})
    else:
        st.error(format_user_error(error))
    with st.form("bands", border=False), display_errors():
        band_order = st.text_input("The bands, in the file's order", placeholder="other,blue,green,red,nir", width=400)
        if st.form_submit_button("Use this order"):
            scene_service.set_band_order(entry, band_order)
            st.rerun()
