"""The widgets of a training configuration."""

from collections.abc import Callable

import streamlit as st

from dashboard.components.forms import ask_for_overrides
from gmb.datasets.dataset import SegmentationDataset
from gmb.models.registry import ARCHITECTURES
from gmb.storage.hashing import compute_short_digest
from gmb.training.config import TrainingConfig, make_training_config
from gmb.training.presets import RECIPE_NAMES
from gmb.training.run_directory import RunConfig
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.run_service import TrainingTemplate, build_run_config

_MAIN_FIELDS = ("steps", "start")
_RECIPE_HELP = (
    "quick gives a useful model on a CPU. transfer makes one for other surveys, and distil learns from a teacher. "
    "The papers' recipes need a GPU, and most need ImageNet weights."
)


def show_training_form(
    entry: CatalogEntry, dataset: SegmentationDataset, template: TrainingTemplate | None = None
) -> Callable[[], RunConfig]:
    """Show the form, filled from `template` if given, and return a function that builds the config.

    Call that function after drawing every widget: a validation error would reset the widgets after it.
    """
    architecture_names = list(ARCHITECTURES)
    template = template or TrainingTemplate(architecture_names[0], RECIPE_NAMES[0], {})
    left, right = st.columns(2)
    arch = left.selectbox("Architecture", architecture_names, architecture_names.index(template.architecture_name))
    recipe_name = right.selectbox("Recipe", RECIPE_NAMES, RECIPE_NAMES.index(template.recipe_name), help=_RECIPE_HELP)
    defaults = make_training_config(recipe_name, {"arch": arch})
    key = f"recipe {compute_short_digest(template.overrides)}"
    overrides = ask_for_overrides(defaults, template.overrides, _MAIN_FIELDS, key)
    with st.expander("All settings"):
        st.caption("An empty field takes the recipe's value for each architecture. A filled one applies to all.")
        other_fields = [name for name in TrainingConfig.model_fields if name not in ("arch", *_MAIN_FIELDS)]
        overrides |= ask_for_overrides(defaults, template.overrides, other_fields, key, column_count=3)

    def build_config() -> RunConfig:
        training_config = make_training_config(recipe_name, overrides | {"arch": arch})
        training_config.resolve_architecture(dataset.spectral_indices)  # raises if the dataset lacks a band
        return build_run_config(entry, recipe_name, training_config, explicit_keys=overrides)

    return build_config
