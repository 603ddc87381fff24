"""The dashboard's entry script: shared page setup and navigation."""

import streamlit as st

from dashboard.components.job_status import notify_job_failures
from dashboard.components.messages import display_errors
from dashboard.server.preload import first_page_rendered
from dashboard.server.routes import STATIC_DIRECTORY
from dashboard.session import get_workspace
from gmb.storage.paths import RESOURCE_DIRECTORY

PAGE_ICONS = {
    "Map": "map",
    "Areas": "square_foot",
    "Compare": "compare",
    "Memory": "grid_view",
    "Train": "monitoring",
    "Ablations": "experiment",
    "Library": "collections_bookmark",
}


def main() -> None:
    st.set_page_config(page_icon=str(STATIC_DIRECTORY / "leaf.svg"), layout="wide")
    st.logo(str(STATIC_DIRECTORY / "logo.svg"), size="large")
    st.html(STATIC_DIRECTORY / "app.css")
    if "token" in st.query_params:
        del st.query_params["token"]  # it is now in the cookie, and users copy URLs
    if model_id := st.query_params.pop("model", None):
        get_workspace().set_selection("Model", model_id)
    pages = [
        st.Page(RESOURCE_DIRECTORY / "pages" / f"{title.lower()}.py", title=title, icon=f":material/{icon}:")
        for title, icon in PAGE_ICONS.items()
    ]
    try:
        with display_errors():
            notify_job_failures()
            st.navigation(pages, position="top").run()
    finally:
        first_page_rendered.set()


if __name__ == "__main__":
    main()
