"""Command-line options that tests share."""

from tests.support.factories import TINY_TRAINING_OPTIONS


def make_tiny_options(**overrides):
    """Return `TINY_TRAINING_OPTIONS` with `overrides` merged in, since a key may be set only once."""
    settings = dict(option.removeprefix("--set=").split("=") for option in TINY_TRAINING_OPTIONS) | overrides
    return [f"--set={key}={value}" for key, value in settings.items()]


TWO_STEP_OPTIONS = ("--arch=unet-small", "--steps=2", *make_tiny_options(validate_every=1))
SINGLE_RUN_GRID = ("--grid=dice_weight=0.5", "--seeds=1")
