"""The form that the Train and Ablations pages share."""

import pytest
from streamlit.testing.v1 import AppTest

from gmb.experiments.plans import StudyPlan
from gmb.experiments.study import StudyConfig
from gmb.workspace.run_service import TrainingTemplate
from tests.support.app_actions import get_widget


def draw_form():
    from pathlib import Path
    from types import SimpleNamespace

    import streamlit as st

    from dashboard.components.training_form import show_training_form
    from gmb.workspace.catalog import CatalogEntry, EntryManifest

    entry = CatalogEntry("data", Path("/data"), EntryManifest(name="data", sources=("/data",)))
    dataset = SimpleNamespace(spectral_indices=["ndvi"])
    st.session_state["request"] = show_training_form(entry, dataset, st.session_state.get("template"))()


@pytest.fixture
def form():
    return AppTest.from_function(draw_form, default_timeout=120).run()


def get_learning_rates(form):
    study_config = StudyConfig.from_plan(form.session_state["request"], StudyPlan(name="gmbformer-table"), seed_count=1)
    return {recipe.learning_rate for recipe in study_config.build_training_configs()}


def test_empty_field_keeps_default_of_each_architecture(form):
    assert get_learning_rates(form) == {0.001, 0.0003}


def test_value_that_equals_default_applies_to_every_variant(form):
    get_widget(form, "Learning rate").set_value("0.001").run()
    assert get_learning_rates(form) == {0.001}


def test_clone_keeps_explicit_values(form):
    get_widget(form, "Learning rate").set_value("0.001")
    get_widget(form, "Smallest scale").set_value(str(1 / 7))
    get_widget(form, "Teacher").set_value("none")
    get_widget(form, "Dropout").set_value("true").run()
    original = form.session_state["request"]
    assert set(original.explicit_keys) == {"learning_rate", "smallest_scale", "teacher", "dropout"}
    form.session_state["template"] = TrainingTemplate.from_run_config(original)
    assert form.run().session_state["request"] == original


def test_cloned_dropdown_override_can_be_emptied(form):
    form.session_state["template"] = TrainingTemplate("gmbformer-b0", "quick", {"dropout": False, "colours": "none"})
    dropdown = get_widget(form.run(), "Dropout")
    assert dropdown.options == ["default (true)", "true", "false"]
    config = dropdown.set_value("").run().session_state["request"]
    assert config.recipe.dropout
    assert config.explicit_keys == ("colours",)
