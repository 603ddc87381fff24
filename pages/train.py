"""Train page: launch training runs and monitor them."""

import streamlit as st

from dashboard.components.dataset_preview import show_gate_histogram
from dashboard.components.launch_form import show_launch_actions, show_launch_form
from dashboard.components.messages import display_errors
from dashboard.components.selectors import select_view
from dashboard.session import View, get_session_state, get_workspace
from dashboard.views import runs
from gmb.workspace.run_service import TrainingTemplate, has_runs, import_metrics_log, launch_run, list_runs


def main() -> None:
    """Show the selected view."""
    views = {View.RUNS: show_runs_view, "All runs": show_all_runs_view} if has_runs(get_workspace()) else {}
    views |= {View.NEW_RUN: show_new_run_view, "Import curves": show_import_view}
    views[select_view("train", list(views))]()


@st.fragment(run_every=1)
def show_runs_view() -> None:
    """Show the status, actions and live curves of the selected runs."""
    summaries = list_runs(get_workspace())
    if not summaries:
        st.rerun()
    selected_runs = runs.select_runs(summaries)
    with st.container(gap="xsmall"):
        for summary in selected_runs:
            with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"), display_errors():
                runs.show_run_status(summary)
                runs.show_run_actions(summary)
    with st.container(), display_errors():
        runs.show_live_metrics(selected_runs)


@st.fragment(run_every=2)
def show_all_runs_view() -> None:
    """Show the table of all runs."""
    if summaries := list_runs(get_workspace()):
        runs.show_runs_table(summaries)


def show_new_run_view() -> None:
    """Show the launch form, filled from the cloned run if there is one."""
    cloned_config = get_session_state().cloned_config
    template = TrainingTemplate.from_run_config(cloned_config) if cloned_config else None
    form = show_launch_form(template, name_placeholder="the architecture's")
    with form.actions, display_errors():
        config = form.build_run_config()
        config.recipe.check_has_memory()
        if show_launch_actions([config.recipe], form.dataset, ["train", *config.to_cli_args(), "--out", "RUN"]):
            navigate_to_run(launch_run(get_workspace(), config, form.name).path.name)
        with form.preview:
            show_gate_histogram(form.dataset, config.recipe)


def show_import_view() -> None:
    """Show the form that imports an MMSegmentation metrics log."""
    upload = st.file_uploader(
        "The file `vis_data/scalars.json` of an MMSegmentation run, to show beside your own", width=600
    )
    name = st.text_input("Name", placeholder="scalars", width=600)
    if st.button("Import", type="primary", disabled=not upload) and upload:
        navigate_to_run(import_metrics_log(get_workspace(), upload, name).path.name)


def navigate_to_run(name: str) -> None:
    """Switch to the Runs view with only the run `name` selected."""
    get_workspace().set_selection("Runs", name)
    get_session_state().next_view = View.RUNS
    st.rerun()


if __name__ == "__main__":
    main()
