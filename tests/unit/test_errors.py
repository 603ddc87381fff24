"""Each front end names a setting in its own way."""

import pickle

import pytest

from gmb.errors import GmbError, Parameter, RunError, SceneError, TrainingParameter, format_error


@pytest.mark.parametrize(
    ("parameter", "cli_option", "form_label"),
    [
        (Parameter("pixel_size"), "--pixel-size", "“Pixel size”"),
        (Parameter("crs"), "--crs", "“CRS”"),
        (Parameter("bands", "blue,green,red"), "--bands blue,green,red", "“Bands” = blue,green,red"),
        (Parameter("resample", value=False), "--no-resample", "“Resample” off"),
        (TrainingParameter("start", "random"), "--set start=random", "“Start” = random"),
    ],
)
def test_parameter_is_formatted_per_front_end(parameter, cli_option, form_label):
    error = GmbError(t"Use {parameter}.")
    assert str(error) == f"Use {cli_option}."
    assert format_error(error, Parameter.to_form_label) == f"Use {form_label}."


def test_user_text_that_resembles_an_option_is_unchanged():
    filename = "--bands {x}.tif"
    error = SceneError(t"{filename!r} has {0.25:.1f} m pixels.")
    assert format_error(error, Parameter.to_form_label) == "'--bands {x}.tif' has 0.2 m pixels."


def test_wrapped_and_pickled_error_keeps_parameters():
    cause = SceneError(t"Give {Parameter('bands')}.")
    error = pickle.loads(pickle.dumps(RunError(t"The run failed. {cause}")))
    assert error.code == "RunError"
    assert error.parameter_names == ["bands"]
    assert str(error) == "The run failed. Give --bands."
