"""Show the progress, outcome and command line of background jobs."""

from collections.abc import Sequence

import streamlit as st

from dashboard.components.messages import display_errors, escape_markdown, format_duration
from dashboard.session import get_session_state, get_workspace
from gmb.jobs.queue import Job, JobStatus, JobSummary, format_command_line
from gmb.storage.process_state import ExecutionState

_FAILURE_STATES = (ExecutionState.FAILED, ExecutionState.INTERRUPTED)


def show_command(arguments: Sequence[object]) -> None:
    st.code(format_command_line(arguments), language=None, wrap_lines=True)


def show_job_progress(status: JobStatus) -> None:
    remaining_text = f", {format_duration(status.seconds_left)} left" if status.seconds_left else ""
    label = "Waiting for its turn" if status.state == ExecutionState.QUEUED else status.stage + remaining_text
    st.progress(min(1, status.done / status.total) if status.total else 0.0, escape_markdown(label))


def show_job_status(job: Job) -> None:
    """Show an unfinished job with its controls. The page reruns when the job ends."""
    status = job.get_status()
    key = job.directory.name
    if status.state == ExecutionState.FINISHED:
        return
    if status.is_active:
        _poll_job(job)
    elif status.error:
        st.error(escape_markdown(status.error))
    else:
        st.warning(escape_markdown(f"The job was {status.state}."))
    with st.container(horizontal=True, gap="xsmall"):
        if status.is_active:
            st.button("Stop", icon=":material/stop:", on_click=job.request_stop, key=f"stop {key}")
        else:
            st.button(
                "Go on",
                icon=":material/resume:",
                on_click=get_workspace().queue.resubmit_job,
                args=[job],
                key=f"again {key}",
            )
        with st.popover("Command"):
            show_command(job.job_spec.command)


def notify_job_failures() -> None:
    """Notify each browser tab once of each failed or interrupted job."""
    summaries = get_workspace().queue.list_unfinished_jobs()
    failed_directories = {summary.job.directory for summary in summaries if summary.status.state in _FAILURE_STATES}
    session = get_session_state()
    if failed_directories - session.notified_job_failures:
        st.toast("A background job has failed. See Library, Jobs.", icon=":material/error:", duration="long")
    session.notified_job_failures = failed_directories


def show_jobs() -> None:
    summaries = get_workspace().queue.list_unfinished_jobs()
    if not summaries:
        st.caption("No job is queued or running, and none has failed.")
    for summary in summaries:
        with st.container(border=True), display_errors():
            _show_job(summary)


def _show_job(summary: JobSummary) -> None:
    job, status, job_spec = summary
    title = f"gmb {job_spec.command[0]}" if job_spec else "Unreadable job"
    st.markdown(f"**{escape_markdown(title)}** :gray-badge[{status.state}]")
    if job_spec:
        show_job_status(job)
    elif status.error:
        st.error(escape_markdown(status.error))
    if not status.is_active:
        if log := job.read_log_tail():
            st.expander("Log").code(log, language=None, wrap_lines=True)
        st.button(
            "Dismiss", key=f"dismiss {job.directory.name}", on_click=get_workspace().queue.dismiss_job, args=[job]
        )


@st.fragment(run_every=0.7)
def _poll_job(job: Job) -> None:
    status = job.get_status()
    if not status.is_active:
        st.rerun()
    show_job_progress(status)
