"""The Library page: add, relocate, remove and restore scenes, models, datasets and zones, and manage jobs."""

import streamlit as st

from dashboard.components.job_status import show_jobs
from dashboard.components.recovery import show_trash
from dashboard.components.selectors import select_view
from dashboard.views import library


def main() -> None:
    catalog_views = library.get_catalog_views()
    other_views = {"Jobs": show_jobs, "Trash": show_trash}
    toolbar = st.container(horizontal=True, horizontal_alignment="distribute")
    with toolbar:
        view_name = select_view("library", [*catalog_views, *other_views])
    if view_name in other_views:
        other_views[view_name]()
        return
    view = catalog_views[view_name]
    if toolbar.button(view.add_label, icon=":material/add:", type="primary"):
        view.show_add_dialog()
    library.show_catalog(view)


if __name__ == "__main__":
    main()
