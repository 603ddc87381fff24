"""The state of a browser tab, and access to the workspace that all tabs share."""

from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import streamlit as st

from dashboard.components.messages import display_errors, display_progress
from gmb.geo.grid import PixelBounds
from gmb.workspace import model_service
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.workspace import Workspace

if TYPE_CHECKING:
    from gmb.training.run_directory import RunConfig


class View(StrEnum):
    """The views that another page or view can navigate to. Each value is the label passed to `select_view`."""

    NEW_RUN = "New run"
    NEW_STUDY = "New study"
    RUNS = "Runs"
    STUDIES = "Studies"


class MapTool(StrEnum):
    """The tools of the Map page."""

    CLICK = "click"
    BOX = "box"
    TEACH = "teach"


class FocusedPatch(NamedTuple):
    """The patch of a dataset image that the Compare page zooms to."""

    image_index: int
    bounds: PixelBounds


@dataclass(slots=True)
class SessionState:
    """The state of one browser tab that no widget owns.

    Attributes:
        next_view: The view that the next call of `select_view` switches to.
        next_tool: The tool that the Map page switches to on its next run.
        focused_patch: The patch that the Compare page zooms to.
        cloned_config: The run configuration that fills the training form.
        study_template_name: The template that fills the study form.
        inspected_points: The (row, column) that the Memory page inspects, by map key.
        selections: This tab's copy of the workspace selections, by selection name.
        selected_points: Unhandled (latitude, longitude) input, by map key.
        notified_job_failures: The directories of the failed jobs that this tab has been notified of.
    """

    next_view: View | None = None
    next_tool: MapTool | None = None
    focused_patch: FocusedPatch | None = None
    cloned_config: RunConfig | None = None
    study_template_name: str | None = None
    inspected_points: dict[str, tuple[float, float]] = field(default_factory=dict)
    selections: dict[str, str | None] = field(default_factory=dict)
    selected_points: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    notified_job_failures: set[Path] = field(default_factory=set)


def get_session_state() -> SessionState:
    """Return the state of the current browser tab."""
    return st.session_state.setdefault("session", SessionState())


class _TabWorkspace(Workspace):
    """A workspace with selections per browser tab. A new tab starts from the stored selections."""

    def get_selection(self, selection_name: str) -> str | None:
        selections = get_session_state().selections
        if selection_name not in selections:
            selections[selection_name] = super().get_selection(selection_name)
        return selections[selection_name]

    def set_selection(self, selection_name: str, value: str) -> None:
        get_session_state().selections[selection_name] = value
        with suppress(OSError):  # a read-only workspace can still be viewed
            super().set_selection(selection_name, value)


@st.cache_resource(show_spinner=False)
def get_workspace() -> Workspace:
    return _TabWorkspace.from_directory()


def open_prediction_store(scene_entry: CatalogEntry, model_entry: CatalogEntry) -> PredictionStore:
    """Open the predictions of a model on a scene, and recompute truncated ones, showing progress."""
    with st.spinner("Preparing the model for this scene", show_time=True), display_progress() as progress:
        store = model_service.open_prediction_store(get_workspace(), scene_entry, model_entry, progress)
    with display_errors(), display_progress() as progress:
        store.repair_predictions(progress)
    return store
