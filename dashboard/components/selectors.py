"""Widgets that select or add workspace entries. Selections persist across pages."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import streamlit as st

from dashboard.components.messages import display_errors, display_progress
from dashboard.components.recovery import show_relocation_form_if_missing
from dashboard.session import get_session_state, get_workspace
from gmb.workspace import importers
from gmb.workspace.catalog import CatalogEntry, UploadedFile
from gmb.workspace.workspace import Workspace


def select_option(
    selection_name: str, names_by_id: Mapping[str, str], label: str | None = None, default: str | None = None
) -> str:
    """Show a select box for a persistent selection, and return the selected id. The default is the first id."""
    option_ids = list(names_by_id)
    stored_id = get_workspace().get_selection(selection_name)
    widget_key = f"pick {selection_name}"
    st.session_state[widget_key] = next(key for key in (stored_id, default, option_ids[0]) if key in names_by_id)
    return st.selectbox(
        label or selection_name,
        option_ids,
        format_func=names_by_id.__getitem__,
        key=widget_key,
        on_change=lambda: get_workspace().set_selection(selection_name, st.session_state[widget_key]),
    )


def input_number(
    selection_name: str, label: str, default: float, min_value: float, help_text: str | None = None
) -> float:
    """Show a number input whose value is stored as a workspace selection."""
    widget_key = f"pick {selection_name}"
    st.session_state[widget_key] = float(get_workspace().get_selection(selection_name) or default)
    return st.number_input(
        label,
        min_value,
        step=10.0,
        format="%g",
        help=help_text,
        key=widget_key,
        on_change=lambda: get_workspace().set_selection(selection_name, str(st.session_state[widget_key])),
    )


def select_view(page: str, views: Sequence[str]) -> str:
    """Show a page's view switcher, and return the selected view. `SessionState.next_view` overrides it once."""
    key = f"view {page}"
    session = get_session_state()
    requested_view = session.next_view.value if session.next_view else st.session_state.get(key)
    session.next_view = None
    st.session_state[key] = requested_view if requested_view in views else views[0]
    if len(views) == 1:
        return views[0]
    return str(st.segmented_control("View", views, required=True, key=key, label_visibility="collapsed"))


def paginate_items[Item](items: Sequence[Item], key: str, page_size: int = 12) -> Sequence[Item]:
    """Show a page selector, and return the items on the selected page."""
    pages = range(1, math.ceil(len(items) / page_size) + 1)
    page = st.pills("Page", pages, default=1, required=True, key=f"{key} page") if len(pages) > 1 else 1
    return items[(page - 1) * page_size :][:page_size]


def select_scene() -> CatalogEntry:
    return _select_or_add_entry("Scene", get_workspace().scene_catalog.load_entries(), show_add_scene_dialog)


def select_model(selection_name: str = "Model", label: str | None = None, default: str | None = None) -> CatalogEntry:
    return _select_or_add_entry(
        selection_name,
        get_workspace().load_model_entries(),
        partial(show_add_model_dialog, selection_name),
        label,
        default,
    )


def select_scene_or_dataset(label: str = "Compare on") -> tuple[CatalogEntry, bool]:
    """Return the selected scene or dataset, and whether it is a dataset."""
    scenes = {f"scene {key}": entry for key, entry in get_workspace().scene_catalog.load_entries().items()}
    datasets = {f"data {key}": entry for key, entry in get_workspace().dataset_catalog.load_entries().items()}
    entries = scenes | datasets
    names = {key: f"{'Labelled' if key in datasets else 'Scene'}: {entry.name}" for key, entry in entries.items()}
    key = select_option("Subject", names, label, default=f"scene {get_workspace().get_selection('Scene')}")
    if key in scenes and get_workspace().get_selection("Subject"):  # all pages share the scene
        get_workspace().set_selection("Scene", entries[key].id)
        get_workspace().set_selection("Subject", "")
    show_relocation_form_if_missing(entries[key])
    return entries[key], key in datasets


def select_dataset() -> CatalogEntry:
    return _select_or_add_entry("Data set", get_workspace().dataset_catalog.load_entries(), show_add_dataset_dialog)


@st.dialog("Add a scene")
def show_add_scene_dialog() -> None:
    upload_label = (
        "A GeoTIFF, JPEG 2000, PNG or JPEG, with its world file if it has one. Several rasters make one mosaic."
    )
    _show_import_form(
        "Scene", importers.import_scene, upload_label, "Or the path of a file or a directory, which is read in place"
    )


@st.dialog("Add a model")
def show_add_model_dialog(selection_name: str = "Model") -> None:
    upload_label = "A checkpoint of gmb or MMSegmentation, or the files of a transformers SegFormer."
    _show_import_form(
        selection_name,
        importers.import_model,
        upload_label,
        "Or the path of a checkpoint or a run, or `hf://OWNER/NAME` for Hugging Face",
    )


@st.dialog("Add a data set")
def show_add_dataset_dialog() -> None:
    st.caption(
        "A directory with `images/` and `labels/`, or PASCAL VOC, ISPRS Potsdam or FLAIR as they are downloaded."
    )
    with st.form("add", border=False):
        path = st.text_input("Path of the directory")
        labels = st.text_input("Labels, if the masks do not say", placeholder="flair, or background=0,tree=6+7")
        bands = st.text_input("Bands, if the images do not say", placeholder="red,green,blue,nir")
        if st.form_submit_button("Add", type="primary"):
            with display_errors(), display_progress() as progress:
                entry = importers.import_dataset(get_workspace(), path, labels or None, bands or None, progress)
                _select_entry_and_rerun("Data set", entry)


@st.dialog("Add zones")
def show_add_zones_dialog(selection_name: str = "Zones") -> None:
    upload_label = "Polygons in a GeoPackage, GeoJSON, KML or zipped Shapefile, in any coordinate system."
    _show_import_form(
        selection_name, importers.import_zones, upload_label, "Or the path of a file, which is read in place"
    )


def _select_or_add_entry(
    selection_name: str,
    entries: Mapping[str, CatalogEntry],
    show_add_dialog: Callable[[], None],
    label: str | None = None,
    default: str | None = None,
) -> CatalogEntry:
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
        key = select_option(selection_name, {key: entry.name for key, entry in entries.items()}, label, default)
        if st.button("Add", icon=":material/add:", key=f"add_{selection_name.lower().replace(' ', '')}"):
            show_add_dialog()
    show_relocation_form_if_missing(entries[key])
    return entries[key]


def _show_import_form(
    selection_name: str,
    import_entry: Callable[[Workspace, str | Sequence[UploadedFile]], CatalogEntry],
    upload_label: str,
    path_label: str,
) -> None:
    with st.form("add", border=False):  # a form's button is disabled during an upload
        uploads = st.file_uploader(upload_label, accept_multiple_files=True)
        path_text = st.text_input(path_label)
        if st.form_submit_button("Add", type="primary"):
            with display_errors(), st.spinner("Checking it", show_time=True):
                _select_entry_and_rerun(
                    selection_name, import_entry(get_workspace(), path_text.strip() or uploads or "")
                )


def _select_entry_and_rerun(selection_name: str, entry: CatalogEntry) -> None:
    get_workspace().set_selection(selection_name, entry.id)
    st.rerun()
