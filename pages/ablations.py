"""Ablations page: launch studies and compare their variants across seeds."""

import streamlit as st

from dashboard.components.launch_form import show_launch_actions, show_launch_form
from dashboard.components.messages import display_errors
from dashboard.components.selectors import select_option, select_view
from dashboard.session import View, get_session_state, get_workspace
from dashboard.views import studies
from gmb.experiments.study import StudyConfig
from gmb.workspace.run_service import launch_study, list_studies
from gmb.workspace.study_service import B4_PAIR_TEMPLATES


def main() -> None:
    """Show the selected view. The query parameter `template` opens a filled form for a new study."""
    if (template_name := st.query_params.pop("template", None)) in B4_PAIR_TEMPLATES:
        get_session_state().study_template_name = template_name
        get_session_state().next_view = View.NEW_STUDY
    views = {View.STUDIES: show_studies_view} if list_studies(get_workspace()) else {}
    views |= {View.NEW_STUDY: show_new_study_view}
    views[View(select_view("ablations", list(views)))]()


@st.fragment(run_every=1.5)
def show_studies_view() -> None:
    """Show the status, results and live curves of the selected study."""
    studies_by_name = {study.directory.name: study for study in list_studies(get_workspace())}
    if not studies_by_name:
        st.rerun()
    with display_errors():
        with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall"):
            study = studies_by_name[select_option("Study", {name: name for name in studies_by_name})]
            studies.show_study_actions(study)
        with st.container():
            studies.show_study_status(study)
        studies.show_study_results(study)
        studies.show_training_curves(study)


def show_new_study_view() -> None:
    """Show the launch form with the plan's fields."""
    session = get_session_state()
    default_name = session.study_template_name or "study"
    template = B4_PAIR_TEMPLATES.get(default_name)
    form = show_launch_form(template.training if template else None, name_placeholder=default_name)
    with form.extra_fields:
        plan, seed_count = studies.show_plan_form(template)
    with form.actions, display_errors():
        config = StudyConfig.from_plan(form.build_run_config(), plan, seed_count)
        cli_args = ["ablate", *config.to_cli_args(), "--out", "STUDY"]
        if show_launch_actions(config.build_training_configs(), form.dataset, cli_args):
            study = launch_study(get_workspace(), config, form.name or default_name)
            get_workspace().set_selection("Study", study.directory.name)
            session.study_template_name = None
            session.next_view = View.STUDIES
            st.rerun()
        with form.preview:
            studies.show_plan_table(config, form.dataset)


if __name__ == "__main__":
    main()
