"""Plan form, status, actions, results and metric charts of ablation studies."""

from collections import Counter
from contextlib import suppress

import streamlit as st

from dashboard.components.charts import show_figure_grid
from dashboard.components.job_status import show_command, show_job_progress
from dashboard.components.messages import escape_markdown, format_user_error
from dashboard.components.recovery import show_remove_button
from dashboard.components.tables import show_table, show_table_downloads
from dashboard.session import get_workspace
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import GmbError
from gmb.experiments.figures import build_difference_figure, build_miou_figure
from gmb.experiments.plans import PLAN_DESCRIPTIONS, StudyPlan, parse_grid
from gmb.experiments.results import build_results_table
from gmb.experiments.study import DEFAULT_SEED_COUNT, Study, StudyConfig
from gmb.rendering.training_figures import build_training_figures
from gmb.storage.paths import RESOURCE_DIRECTORY
from gmb.storage.process_state import ExecutionState
from gmb.tables import Cell, Table
from gmb.training.config import TrainingConfig
from gmb.training.metrics_log import read_metric_curves
from gmb.workspace import run_service, study_service
from gmb.workspace.study_service import B4_PAIR_TEMPLATES, StudyTemplate

_METHOD_DESCRIPTION = (
    "Each score is a run's best checkpoint on val, the split that also chose it. Differences are paired by seed, with "
    "Student's 95% interval, and are not corrected for the number of variants. The paper's figures are from one run "
    "at full size on its own data, and compare only with each other."
)
_GRID_OPTION = "grid"


def show_b4_pair_links() -> None:
    """Show a menu of links to the New study form, filled in for a pair of B4 models."""
    with st.popover("Train a B4 pair", icon=":material/model_training:", width="stretch"):
        st.caption(
            "No B4 weights are published. This study trains GMBFormer-B4 and SegFormer-B4 on the same data, seed and "
            "recipe. Choose its schedule."
        )
        for name, template in B4_PAIR_TEMPLATES.items():
            page_path = RESOURCE_DIRECTORY / "pages" / "ablations.py"
            st.page_link(page_path, label=template.label, icon=":material/experiment:", query_params={"template": name})


def show_plan_form(template: StudyTemplate | None) -> tuple[StudyPlan, int]:
    """Show the plan controls, filled from `template` if given, and return the plan and the seed count."""
    plan_column, seed_column = st.columns(2, vertical_alignment="bottom")
    plan_labels = PLAN_DESCRIPTIONS | {_GRID_OPTION: "A grid over any settings"}
    plan_names = list(plan_labels)
    plan_index = plan_names.index(template.plan_name) if template else 0
    plan_name = plan_column.selectbox("Variants", plan_names, plan_index, format_func=plan_labels.__getitem__)
    seed_count = seed_column.number_input("Seeds", 1, 100, template.seed_count if template else DEFAULT_SEED_COUNT)
    grid_axes = _show_grid_fields() if plan_name == _GRID_OPTION else []
    has_controls = st.toggle("Add two controls: a bank frozen at its random start, and the fusing layer with no memory")
    if plan_name == _GRID_OPTION:
        return StudyPlan(grid=parse_grid(grid_axes), controls=has_controls), seed_count
    return StudyPlan(name=plan_name, controls=has_controls), seed_count


def show_plan_table(study_config: StudyConfig, dataset: SegmentationDataset) -> None:
    """Show each variant's gate pass rate and published mIoU, and a warning for each variant that would fail."""
    with st.spinner("Measuring how green the crops are"):
        previews = study_service.preview_variants(get_workspace(), dataset, study_config)
    rows = []
    for preview in previews:
        if preview.error:
            st.warning(f"{escape_markdown(preview.variant.name)} will fail. {format_user_error(preview.error)}")
        pass_rate = "" if preview.gate_pass_rate is None else f"{preview.gate_pass_rate:.0%}"
        row: dict[str, Cell] = {"variant": preview.variant.name, "admitted by the gate": pass_rate}
        if study_config.variants[0].paper:
            row["paper's mIoU"] = preview.variant.paper.get("mIoU")
        rows.append(row)
    show_table(Table(rows), 13)


def show_study_actions(study: Study) -> None:
    """Show the buttons that apply to the study's state."""
    workspace = get_workspace()
    job = workspace.queue.get_active_jobs().get(study.directory)
    with suppress(GmbError):  # `show_study_status` reports a corrupt study, which can still be removed
        if job:
            st.button("Stop", icon=":material/stop:", on_click=job.request_stop)
        elif not study.is_running and not study.is_finished:
            resume_args = [workspace, study.directory]
            st.button("Resume", icon=":material/resume:", on_click=run_service.submit_resume_job, args=resume_args)
        if study_service.is_finished_pair(study):
            st.page_link(
                RESOURCE_DIRECTORY / "pages" / "compare.py",
                label="Compare the pair",
                icon=":material/compare:",
                query_params={"study": study.directory.name},
            )
        cli_args = ["ablate", *study.load_config().to_cli_args(), "--out", study.directory]
        with st.popover("Command"):
            show_command(cli_args)
    if not (job or study.is_running):
        show_remove_button(study.directory, "Delete")


def show_study_status(study: Study) -> None:
    """Show the number of runs in each state, and the progress or the error of the study's job."""
    run_counts = Counter(study.list_run_states())
    descriptions = [
        f"{count} {'to do' if state == ExecutionState.NEW else state}" for state, count in sorted(run_counts.items())
    ]
    st.markdown(f"{run_counts.total()} runs: {', '.join(descriptions)}.")
    if job := get_workspace().queue.get_jobs_by_output_path().get(study.directory):
        job_status = job.get_status()
        if job_status.is_active:
            show_job_progress(job_status)
        elif job_status.error:
            st.error(escape_markdown(job_status.error))


def show_study_results(study: Study) -> None:
    """Show the variants' scores as charts and as a table."""
    results = study.compute_results()
    figures = [build_miou_figure(results), build_difference_figure(results)]
    show_figure_grid(figures, study.directory.name, column_count=2)
    table = build_results_table(results)
    show_table(table)
    st.caption(_METHOD_DESCRIPTION)
    with st.container(horizontal=True, gap="xsmall"):
        show_table_downloads(table, study.directory.name)


def show_training_curves(study: Study) -> None:
    """Show the curves of the running runs, or else of the first seed of the first four variants."""
    running_runs = study_service.get_running_runs(study)
    runs = running_runs or study_service.get_first_seed_runs(study)
    curves_by_name = {name: curves for name, run in runs.items() if (curves := read_metric_curves(run.metrics_path))}
    if curves_by_name:
        title = f"Training now: {next(iter(running_runs))}" if running_runs else "The first seed's curves"
        st.subheader(escape_markdown(title), anchor=False)
        show_figure_grid(build_training_figures(curves_by_name), "/".join(curves_by_name), column_count=4)


def _show_grid_fields() -> list[str]:
    """Return the grid's axes as `KEY=VALUE,VALUE` strings."""
    field_names = [name for name in TrainingConfig.model_fields if name != "seed"]
    axes = []
    for name in st.multiselect("Settings to vary", field_names, ["slots"]):
        default_values = "64, 32" if name == "slots" else str(getattr(TrainingConfig(), name))
        values = st.text_input(f"Values of `{name}`, with the baseline first", default_values)
        axes.append(f"{name}={values}")
    return axes
