"""Settings reach every run unchanged, or are rejected."""

from argparse import ArgumentParser

import pytest

from gmb.cli.commands import train
from gmb.errors import ConfigError, OutputError
from gmb.experiments.plans import StudyPlan, parse_grid
from gmb.experiments.study import Study, StudyConfig
from gmb.training.run_directory import RunDirectory

TABLE_PLAN = StudyPlan(name="gmbformer-table")


def parse_run_config(*arguments):
    parser = ArgumentParser()
    train.add_arguments(parser)
    return train.parse_run_config(parser.parse_args([*arguments, "--out=unused"]))


def get_learning_rates(study_config):
    return {recipe.arch: recipe.learning_rate for recipe in study_config.build_training_configs()}


def test_variant_uses_architecture_default_if_key_is_not_set():
    assert (
        get_learning_rates(StudyConfig.from_plan(parse_run_config("data"), TABLE_PLAN))["mask2former-small"] == 0.0003
    )


@pytest.mark.parametrize("plan", [TABLE_PLAN, StudyPlan(grid={"arch": ["gmbformer-b0", "mask2former"]})])
def test_explicit_default_reaches_every_variant_of_a_stored_study(plan, tmp_path):
    study = Study(tmp_path)
    study.initialize_directory(
        StudyConfig.from_plan(parse_run_config("data", "--set=learning_rate=0.001", "--steps=2000"), plan)
    )
    assert {(recipe.learning_rate, recipe.steps) for recipe in study.load_config().build_training_configs()} == {
        (0.001, 2000)
    }


def test_explicit_default_is_in_the_command_shown():
    run_config = parse_run_config("data", "--set=learning_rate=0.001")
    assert "--set=learning_rate=0.001" in run_config.to_cli_args()
    assert parse_run_config(*run_config.to_cli_args()) == run_config


def test_study_is_not_extended_with_an_explicit_default_that_changes_a_variant(tmp_path):
    Study(tmp_path).initialize_directory(StudyConfig.from_plan(parse_run_config("data"), TABLE_PLAN))
    Study(tmp_path).initialize_directory(StudyConfig.from_plan(parse_run_config("data", "--set=batch=8"), TABLE_PLAN))
    with pytest.raises(OutputError, match="other settings"):
        Study(tmp_path).initialize_directory(
            StudyConfig.from_plan(parse_run_config("data", "--set=learning_rate=0.001"), TABLE_PLAN)
        )


@pytest.mark.parametrize("plan", [StudyPlan(name="paper"), StudyPlan(grid={"slots": ["8", "16"]})])
def test_key_that_the_study_varies_cannot_be_set(plan):
    with pytest.raises(ConfigError, match="varies slots"):
        StudyConfig.from_plan(parse_run_config("data", "--set=slots=64"), plan)


@pytest.mark.parametrize(
    "option", ["--steps=2.000", "--set=steps=2,000", "--set=pool=1.000", "--set=learning_rate=0,001", "--seed=007"]
)
def test_ambiguous_number_is_rejected(option):
    with pytest.raises(ConfigError, match="ambiguous"):
        parse_run_config("data", option)


@pytest.mark.parametrize("axis", ["weight_decay=0,01", "warm_up=1,000", "dice_weight=0,5;1,5", "steps=1.000,2.000"])
def test_ambiguous_grid_is_rejected(axis):
    with pytest.raises(ConfigError, match="ambiguous"):
        StudyConfig.from_plan(parse_run_config("data"), StudyPlan(grid=parse_grid([axis])))


def test_class_weights_with_decimal_comma_are_rejected():
    with pytest.raises(ConfigError, match="ambiguous"):
        parse_run_config("data", "--set=class_weights=1+2,5").recipe.get_class_weights(3)


@pytest.mark.parametrize(
    "options",
    [
        ["--set=steps=2", "--set=steps=3"],
        ["--steps=2", "--set=steps=3"],
        ["--set=warm-up=2", "--set=WARM_UP=3"],
        ["--arch=unet", "--set=arch=gformer"],
    ],
)
def test_key_with_two_values_is_rejected(options):
    with pytest.raises(ConfigError, match="set twice"):
        parse_run_config("data", *options)


def test_relative_start_is_stored_as_absolute_path(tmp_path, monkeypatch):
    (tmp_path / "weights/mit").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    run = RunDirectory.create_run(tmp_path / "run", parse_run_config("data", "--set=start=weights/mit"))
    monkeypatch.chdir(run.path)
    assert run.read_config().recipe.start == str(tmp_path / "weights/mit")


def test_start_keyword_is_not_resolved_as_directory(tmp_path, monkeypatch):
    (tmp_path / "imagenet").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse_run_config("data", "--set=start=imagenet").recipe.start == "imagenet"
