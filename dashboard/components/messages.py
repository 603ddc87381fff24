"""Messages, errors and progress bars. Text from a user or a file is always escaped."""

import html
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import streamlit as st

from gmb.errors import GmbError, Parameter, format_error
from gmb.progress import ProgressCallback


def escape_markdown(text: object) -> str:
    """Escape `text` for a widget that renders Markdown, and collapse its whitespace."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(text).split()))


def format_user_error(error: Exception) -> str:
    """Format an error as Markdown, naming each setting by its form label instead of its command-line option."""
    return escape_markdown(format_error(error, Parameter.to_form_label))


@contextmanager
def display_errors() -> Iterator[None]:
    """Show a `GmbError` or `OSError` raised in the block, and continue with the rest of the page."""
    try:
        yield
    except (GmbError, OSError) as error:
        show_user_error(error)


def show_user_error(error: Exception) -> bool:
    """Show `error` and return True if it is a user error. Streamlit also calls this for callbacks and fragments."""
    if is_user_error := isinstance(error, GmbError | OSError):
        st.error(format_user_error(error), icon=":material/error:")
    return is_user_error


def show_properties(values: Mapping[str, object]) -> None:
    rows = (f"<dt>{html.escape(name)}</dt><dd>{html.escape(str(value))}</dd>" for name, value in values.items())
    st.html(f"<dl class='gmb-facts'>{''.join(rows)}</dl>")


def confirm_action(action: str, question: str, key: str) -> bool:
    """Show a button for a destructive `action`, and return whether the user confirmed `question`."""
    with st.popover(action, icon=":material/delete:", key=f"{action} {key}"):
        st.markdown(escape_markdown(question))
        return st.button(f"Yes, {action.lower()} it", type="primary", key=f"yes {action} {key}")


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(1, seconds):.0f} s"


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback whose bar appears only after 0.6 seconds."""
    placeholder = st.empty()
    next_update_time = time.monotonic() + 0.6

    def report_progress(stage: str, completed_count: int, total_count: int) -> None:
        nonlocal next_update_time
        if time.monotonic() > next_update_time:
            placeholder.progress(completed_count / total_count if total_count else 0.0, escape_markdown(stage))
            next_update_time = time.monotonic() + 0.2

    try:
        yield report_progress
    finally:
        placeholder.empty()
