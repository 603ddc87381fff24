"""The form that launches a run or a study: dataset, training configuration, name, time estimate and command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dashboard.components.dataset_preview import open_dataset, show_sample_crops
from dashboard.components.job_status import show_command
from dashboard.components.messages import display_errors, format_duration
from dashboard.components.selectors import select_dataset
from dashboard.components.training_form import show_training_form
from dashboard.session import get_workspace
from gmb.datasets.dataset import SegmentationDataset
from gmb.training.config import TrainingConfig
from gmb.training.run_directory import RunConfig
from gmb.workspace.run_service import TrainingTemplate, estimate_training_seconds


@dataclass(frozen=True)
class LaunchForm:
    """The values of a drawn form, and the containers that its page fills.

    Attributes:
        dataset: The selected dataset.
        name: The name that the user typed, which may be empty.
        build_run_config: Validates the fields. Call it after drawing every widget, or an error resets the rest.
        extra_fields: The container between the training fields and the name.
        actions: The container below the name, for validation errors and `show_launch_actions`.
        preview: The container below the sample crops.
    """

    dataset: SegmentationDataset
    name: str
    build_run_config: Callable[[], RunConfig]
    extra_fields: DeltaGenerator
    actions: DeltaGenerator
    preview: DeltaGenerator


def show_launch_form(template: TrainingTemplate | None, name_placeholder: str) -> LaunchForm:
    """Show the fields on the left, filled from `template` if given, and the dataset's sample crops on the right."""
    form_column, preview_column = st.columns(2, gap="large")
    with form_column:
        entry = select_dataset()
        dataset = open_dataset(entry)
        build_run_config = show_training_form(entry, dataset, template)
        extra_fields = st.container()
        name = st.text_input("Name", placeholder=name_placeholder)
    with preview_column:
        show_sample_crops(entry, dataset)
    return LaunchForm(dataset, name, build_run_config, extra_fields, form_column, preview_column)


def show_launch_actions(
    training_configs: Sequence[TrainingConfig], dataset: SegmentationDataset, cli_args: Sequence[object]
) -> bool:
    """Show the launch button, the time estimate and the equivalent command. Returns whether to launch."""
    label = "Launch" if len(training_configs) == 1 else f"Launch {len(training_configs)} runs"
    with st.container(horizontal=True, gap="xsmall"):
        should_launch = st.button(label, type="primary", icon=":material/play_arrow:")
        should_estimate = st.button("Estimate the time", icon=":material/timer:")
        with st.popover("Command"):
            show_command(cli_args)
    if should_estimate:
        with display_errors():
            with st.spinner("Timing a few steps on this machine", show_time=True):
                seconds = estimate_training_seconds(get_workspace(), training_configs, dataset)
            st.markdown(f":material/timer: About **{format_duration(seconds)}**, going by a few steps on this machine.")
    return should_launch
