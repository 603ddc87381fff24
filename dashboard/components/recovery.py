"""Controls that remove, restore, relocate and repair workspace entries."""

from pathlib import Path

import streamlit as st

from dashboard.components.messages import confirm_action, display_errors, display_progress, escape_markdown
from dashboard.session import get_workspace
from gmb.errors import format_list
from gmb.workspace import removal
from gmb.workspace.catalog import Catalog, CatalogEntry
from gmb.workspace.relocation import has_missing_files, is_relocatable, relocate_entry, repair_entry
from gmb.workspace.scene_service import close_scenes


def show_remove_button(directory: Path, action: str = "Remove") -> None:
    if confirm_action(action, removal.describe_removal(get_workspace(), directory), directory.name):
        with display_errors():
            if directory.parent == get_workspace().scene_catalog.directory:
                close_scenes(get_workspace())  # Windows cannot move an open file
            get_workspace().move_to_trash(directory)
            st.rerun()


def show_relocation_form(entry: CatalogEntry) -> None:
    with st.popover("Relocate", icon=":material/drive_file_move:"), st.form(f"relocate {entry.id}", border=False):
        st.caption(escape_markdown(f"It is read from {format_list(entry.source_paths, 2)}."))
        source = st.text_input("New path")
        if st.form_submit_button("Use this path", type="primary"):
            with display_errors(), display_progress() as progress:
                if detached_count := relocate_entry(get_workspace(), entry, source, progress):
                    notice = f"Relocated. Stored maps that were made from other pixels are not shown: {detached_count}."
                    st.toast(notice, duration="infinite")
                st.rerun()


def show_relocation_form_if_missing(entry: CatalogEntry) -> None:
    if is_relocatable(get_workspace(), entry) and has_missing_files(entry):
        show_relocation_form(entry)


def show_catalog_errors(catalog: Catalog) -> None:
    catalog.load_entries()  # sets load_errors
    for message in filter(None, (*catalog.load_errors, get_workspace().describe_recovery())):
        st.warning(escape_markdown(message))
    for entry in catalog.list_corrupt_entries():
        with st.container(border=True, key=f"corrupt-{entry.id}"):
            st.markdown(f"**{escape_markdown(entry.name)}**")
            st.caption("Repair keeps its files, maps, examples and labelled points. Check its settings afterwards.")
            needs_path = not entry.manifest.sources and catalog is not get_workspace().model_catalog
            source = st.text_input("Its path, unless it was uploaded", key=f"path {entry.id}") if needs_path else ""
            with st.container(horizontal=True, gap="xsmall"), display_errors():
                if st.button("Repair", type="primary", key=f"repair {entry.id}"):
                    repair_entry(get_workspace(), entry, source)
                    st.rerun()
                if not entry.is_built_in:
                    show_remove_button(entry.directory)


def show_trash() -> None:
    items = get_workspace().trash.list_items()
    st.caption("What you remove stays here until you delete it." if items else "The trash is empty.")
    for item in items:
        with st.container(border=True, key=f"trash-{item.id}"), display_errors():
            contents = removal.list_contents(get_workspace(), item.path, item.original_path)
            details = " · ".join([removal.get_item_type(item), *contents])
            st.markdown(f"**{escape_markdown(removal.get_display_name(item.path))}** · {escape_markdown(details)}")
            with st.container(horizontal=True, gap="xsmall"):
                if st.button("Restore", icon=":material/undo:", key=f"restore {item.id}"):
                    removal.restore_item(get_workspace(), item)
                    st.rerun()
                if confirm_action("Delete", removal.describe_deletion(get_workspace(), item), item.id):
                    removal.delete_item(get_workspace(), item)
                    st.rerun()
