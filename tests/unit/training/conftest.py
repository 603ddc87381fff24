"""One two-step study per test session. Tests get a copy, which they may modify."""

import shutil

import pytest

from gmb.cli.main import main
from gmb.experiments.study import Study
from tests.support.factories import write_labeled_dataset
from tests.support.options import SINGLE_RUN_GRID, TWO_STEP_OPTIONS


@pytest.fixture(scope="session")
def shared_dataset(tmp_path_factory):
    return write_labeled_dataset(tmp_path_factory.mktemp("data") / "data")


@pytest.fixture(scope="session")
def trained_study_directory(shared_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    assert main(["ablate", str(shared_dataset), f"--out={directory}", *SINGLE_RUN_GRID, *TWO_STEP_OPTIONS]) == 0
    return directory


@pytest.fixture
def study(trained_study_directory, tmp_path):
    return Study(shutil.copytree(trained_study_directory, tmp_path / "study"))


@pytest.fixture
def run(study):
    return study.get_runs_by_variant(study.load_config())[0][0]
