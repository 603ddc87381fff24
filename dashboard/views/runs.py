"""Table, status, actions and metric charts of training runs."""

from collections.abc import Sequence

import streamlit as st

from dashboard.components.charts import show_figure_grid
from dashboard.components.job_status import show_command, show_job_progress
from dashboard.components.messages import escape_markdown
from dashboard.components.recovery import show_remove_button
from dashboard.components.tables import show_table, show_table_downloads
from dashboard.server.routes import create_download_url
from dashboard.session import View, get_session_state, get_workspace
from gmb.rendering.training_figures import build_training_figures
from gmb.storage.paths import RESOURCE_DIRECTORY
from gmb.storage.process_state import ExecutionState
from gmb.training.metrics_log import read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.workspace import run_service
from gmb.workspace.run_service import RunSummary, UntrainableState

_STATE_COLORS = {
    ExecutionState.RUNNING: "green",
    ExecutionState.FINISHED: "green",
    ExecutionState.INTERRUPTED: "orange",
    ExecutionState.FAILED: "red",
    UntrainableState.CORRUPT: "red",
}
_MAX_OVERLAID_RUNS = 8
_MAX_LOG_CHARACTERS = 2**14


def select_runs(summaries: Sequence[RunSummary]) -> list[RunSummary]:
    """Show the selector of the runs to overlay, and return them. The default is the newest run."""
    summaries_by_name = {summary.name: summary for summary in summaries}
    saved_names = (get_workspace().get_selection("Runs") or "").split("/")
    default_names = [name for name in saved_names if name in summaries_by_name] or [summaries[0].name]
    key = f"shown of {len(summaries)} runs"  # resets the widget when a run is added or removed
    names = st.multiselect(
        "Runs to show",
        list(summaries_by_name),
        default_names,  # a loading browser misses a value set through session state
        key=key,
        max_selections=_MAX_OVERLAID_RUNS,
        on_change=lambda: get_workspace().set_selection("Runs", "/".join(st.session_state[key])),
        label_visibility="collapsed",
        placeholder="Choose runs to overlay",
    )
    return [summaries_by_name[name] for name in names]


def show_runs_table(runs: Sequence[RunSummary]) -> None:
    table = run_service.build_runs_table(runs)
    show_table(table, 20)
    with st.container(horizontal=True, gap="xsmall"):
        show_table_downloads(table, "runs")


def show_run_status(summary: RunSummary) -> None:
    """Show a run's name, state, step and best mIoU on one line, and its error if it failed."""
    best_text = "" if summary.best_miou is None else f" · best mIoU on val {summary.best_miou:.2f}"
    st.markdown(
        f"**{escape_markdown(summary.name)}** :{_STATE_COLORS.get(summary.state, 'gray')}-badge[{summary.state}] "
        f"{escape_markdown(summary.model_name)} · step {summary.step:,} of {summary.total_steps:,}{best_text}"
    )
    if summary.error and not summary.is_active:
        st.error(escape_markdown(summary.error))


def show_run_actions(summary: RunSummary) -> None:
    """Show the buttons that apply to the run's state."""
    run = summary.run
    key = summary.name
    if summary.is_active:
        st.button("Stop", icon=":material/stop:", on_click=summary.request_stop, key=f"stop {key}")
    elif summary.is_resumable:
        st.button(
            "Resume",
            icon=":material/resume:",
            on_click=run_service.submit_resume_job,
            args=[get_workspace(), run.path],
            key=f"resume {key}",
        )
    if run.best_checkpoint_path.exists():
        # A link, because after st.switch_page this page's fragment timer would fire and blank the next page.
        query_params = {"model": get_workspace().get_run_id(run.path)}
        st.page_link(
            RESOURCE_DIRECTORY / "pages" / "map.py",
            label="Map with it",
            icon=":material/map:",
            query_params=query_params,
        )
    if isinstance(summary.state, ExecutionState):
        if st.button("Clone", icon=":material/content_copy:", key=f"clone {key}"):
            _clone_run(run)
        with st.popover("More", key=f"more {key}"):
            _show_details(run)
    if not summary.is_active:
        show_remove_button(run.path, "Delete")


def show_live_metrics(runs: Sequence[RunSummary]) -> None:
    """Show the metric curves of `runs`, and the validation previews of the first."""
    for summary in runs:
        if summary.job and summary.is_active and len(runs) == 1:
            show_job_progress(summary.job.get_status())
    curves = {summary.name: read_metric_curves(summary.run.metrics_path) for summary in runs}
    with st.container():
        show_figure_grid(build_training_figures(curves), "/".join(curves), column_count=4)
    if runs:
        _show_previews(runs[0].run)


def _show_previews(run: RunDirectory) -> None:
    steps = sorted(int(path.stem) for path in run.preview_directory.glob("[0-9]*.png"))
    if not (run.preview_directory / "labels.png").exists():
        return
    image_column, label_column, prediction_column = st.columns(3)
    image_column.image(run.preview_directory / "images.png", "Validation crops", width="stretch")
    label_column.image(run.preview_directory / "labels.png", "Their labels", width="stretch")
    if steps:
        placeholder = prediction_column.empty()
        step = (
            prediction_column.select_slider("Step", steps, steps[-1], label_visibility="collapsed")
            if len(steps) > 1
            else steps[0]
        )
        placeholder.image(run.preview_directory / f"{step}.png", f"Predicted at step {step:,}", width="stretch")


def _clone_run(run: RunDirectory) -> None:
    config = run.read_config()
    get_workspace().set_selection("Data set", run_service.ensure_dataset_entry(get_workspace(), config).id)
    get_session_state().cloned_config = config
    get_session_state().next_view = View.NEW_RUN
    st.rerun()


def _show_details(run: RunDirectory) -> None:
    show_command(["train", *run.read_config().to_cli_args(), "--out", run.path.name])
    with st.container(horizontal=True, gap="xsmall"):
        paths = {"Best checkpoint": run.best_checkpoint_path, "Metrics": run.metrics_path, "Log": run.log_path}
        for label, path in paths.items():
            if path.exists():
                st.link_button(
                    label, create_download_url(path, f"{run.path.name}-{path.name}"), icon=":material/download:"
                )
    if run.log_path.exists():
        st.code(
            run.log_path.read_text("utf-8", errors="replace")[-_MAX_LOG_CHARACTERS:],
            language=None,
            wrap_lines=True,
            height=200,
        )
