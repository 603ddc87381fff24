"""The cards of the Library page."""

from collections.abc import Callable
from typing import NamedTuple

import streamlit as st

from dashboard.components import dataset_preview, selectors
from dashboard.components.messages import display_errors, display_progress, escape_markdown, show_properties
from dashboard.components.recovery import show_catalog_errors, show_relocation_form, show_remove_button
from dashboard.components.scene_settings import render_scene_thumbnail
from dashboard.server.routes import create_download_url
from dashboard.session import View, get_session_state, get_workspace
from dashboard.views.prediction import show_prediction_downloads
from gmb.errors import format_list
from gmb.geo.vector_io import read_layer_fields
from gmb.inference.prediction_raster import PredictionRaster
from gmb.models.metadata import ModelCard
from gmb.storage.paths import RESOURCE_DIRECTORY, sanitize_filename
from gmb.training.config import TrainingConfig
from gmb.workspace import model_service
from gmb.workspace.catalog import Catalog, CatalogEntry
from gmb.workspace.prediction_store import list_full_scene_predictions
from gmb.workspace.relocation import is_relocatable
from gmb.workspace.scene_service import open_scene
from gmb.workspace.workspace import SAMPLE_ENTRY_ID

_ROWS_PER_PAGE = 3


class CatalogView(NamedTuple):
    """How the Library page shows one catalog.

    A card's main button, `use_label`, stores its entry as the selection `selection_name`, and opens `target_page` at
    `target_view`.
    """

    catalog: Catalog
    selection_name: str
    add_label: str
    show_add_dialog: Callable[[], None]
    show_entry: Callable[[CatalogEntry], None]
    column_count: int = 4
    use_label: str = "Open on the map"
    target_page: str = "map"
    target_view: View | None = None


def get_catalog_views() -> dict[str, CatalogView]:
    """Return the view of each catalog, by its label."""
    workspace = get_workspace()
    return {
        "Scenes": CatalogView(
            workspace.scene_catalog, "Scene", "Add a scene", selectors.show_add_scene_dialog, _show_scene
        ),
        "Models": CatalogView(
            workspace.model_catalog, "Model", "Add a model", selectors.show_add_model_dialog, _show_model
        ),
        "Data sets": CatalogView(
            workspace.dataset_catalog,
            "Data set",
            "Add a data set",
            selectors.show_add_dataset_dialog,
            _show_dataset,
            column_count=1,
            use_label="Train on it",
            target_page="train",
            target_view=View.NEW_RUN,
        ),
        "Zones": CatalogView(
            workspace.zone_catalog,
            "Zones",
            "Add zones",
            selectors.show_add_zones_dialog,
            _show_zones,
            use_label="Measure them",
            target_page="areas",
        ),
    }


def show_catalog(view: CatalogView) -> None:
    """Show a catalog's load errors, and a paginated grid with one card per entry."""
    workspace = get_workspace()
    with st.container():
        show_catalog_errors(view.catalog)
    entries = workspace.load_model_entries() if view.catalog is workspace.model_catalog else view.catalog.load_entries()
    page_size = _ROWS_PER_PAGE * view.column_count
    for index, entry in enumerate(selectors.paginate_items(list(entries.values()), view.selection_name, page_size)):
        if index % view.column_count == 0:
            columns = st.columns(view.column_count)
        with columns[index % view.column_count].container(border=True, key=f"card-{entry.id}"):
            st.markdown(f"**{escape_markdown(entry.name)}**")
            with display_errors():
                view.show_entry(entry)
            with st.container(horizontal=True, gap="xsmall"), display_errors():
                _show_entry_buttons(entry, view)
    if not entries:  # only the zone catalog has no built-in entry
        st.caption("Add districts, or land to leave out, and measure them on the Areas page.")


def _show_scene(entry: CatalogEntry) -> None:
    # Before the scene is opened, so that the downloads are available even if its files are missing.
    for prediction in list_full_scene_predictions(entry):
        model_name = PredictionRaster.from_file(prediction.path).metadata.model_name
        show_prediction_downloads(prediction, entry.name, escape_markdown(f"Map by {model_name}"))
    scene = open_scene(get_workspace(), entry)
    st.image(render_scene_thumbnail(entry), width="stretch")
    size = f"{scene.grid.width:,} × {scene.grid.height:,} pixels"
    if len(scene.paths) > 1:
        size += f", in {len(scene.paths)} files"
    show_properties({"Size": size} | scene.describe_reader())
    if entry.id == SAMPLE_ENTRY_ID:
        st.caption("From solaris (Apache 2.0) and SpaceNet 6 (CC BY-SA 4.0).")


def _show_model(entry: CatalogEntry) -> None:
    card = model_service.read_entry_card(entry)
    _show_sample_preview(entry)
    show_properties(_describe_model(card))
    if card.about:
        with st.popover("Model card", icon=":material/description:"):
            show_properties(card.about)
    url = create_download_url(entry.source_paths[0], f"{sanitize_filename(entry.name)}.safetensors")
    st.link_button("Checkpoint", url, icon=":material/download:", type="tertiary")


def _show_sample_preview(entry: CatalogEntry) -> None:
    """Show a model's prediction on the sample scene. A model that may be slow to load waits for a click."""
    button_key = f"preview {entry.id}"
    path = model_service.find_sample_preview(entry)
    if path is None and (model_service.is_quick_to_preview(entry) or st.session_state.get(button_key)):
        with st.spinner("Mapping the sample scene"), display_progress() as progress:
            path = model_service.create_sample_preview(get_workspace(), entry, progress)
    if path:
        st.image(path, width="stretch")
    else:
        st.button("Preview it on the sample scene", icon=":material/image:", key=button_key)


def _show_dataset(entry: CatalogEntry) -> None:
    left_column, right_column = st.columns(2, gap="large")
    dataset = dataset_preview.open_dataset(entry)
    with left_column:
        dataset_preview.show_sample_crops(entry, dataset)
    with right_column:
        dataset_preview.show_dataset_properties(dataset)
        threshold = st.number_input(
            "Threshold", -1.0, 1.0, None, 0.05, placeholder="default", key=f"τ {entry.id}", width=200
        )
        dataset_preview.show_gate_histogram(dataset, TrainingConfig(threshold=threshold), entry.id)


def _show_zones(entry: CatalogEntry) -> None:
    fields_by_layer = read_layer_fields(entry.source_paths[0])
    show_properties({layer or "Fields": format_list(fields, 12) for layer, fields in fields_by_layer.items()})


def _describe_model(card: ModelCard) -> dict[str, object]:
    origin = card.origin
    pixel_sizes = card.pixel_sizes
    properties = {
        "Architecture": card.display_name,
        "Classes": ", ".join(card.classes),
        "Pixel sizes": f"{pixel_sizes[0]:.2g} to {pixel_sizes[1]:.2g} m" if pixel_sizes else "not recorded",
        "Trained on": None if card.about else origin.dataset_name,
        "Steps": None if card.about else origin.step,
        "mIoU on val": origin.val_miou,
        "Imported from": origin.imported_from,
    }
    return {name: value for name, value in properties.items() if value is not None}


def _show_entry_buttons(entry: CatalogEntry, view: CatalogView) -> None:
    if st.button(view.use_label, key=f"use {entry.id}"):
        get_workspace().set_selection(view.selection_name, entry.id)
        get_session_state().next_view = view.target_view
        st.switch_page(RESOURCE_DIRECTORY / "pages" / f"{view.target_page}.py")
    if is_relocatable(get_workspace(), entry):
        show_relocation_form(entry)
    if not entry.is_built_in:
        show_remove_button(entry.directory)
