"""Fixtures and markers for all tests."""

import os
from pathlib import Path

import numpy as np
import pytest

import gmb
from gmb.cli.main import main
from gmb.storage.hashing import compute_short_digest
from tests.support.factories import make_image, read_raster, write_labeled_dataset, write_raster

SHARED_DIRECTORY = Path(os.environ.get("GMB_DATA", Path(__file__).parents[2] / "shared"))
FAST_TEST_TIMEOUT_SECONDS = int(os.environ.get("GMB_TEST_TIMEOUT", 30))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames or item.path.parent.name == "browser":
            item.add_marker(pytest.mark.browser)
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.reference_data)
        if not any(map(item.get_closest_marker, ("slow", "network", "browser", "timeout"))):
            item.add_marker(pytest.mark.timeout(FAST_TEST_TIMEOUT_SECONDS, func_only=True))


@pytest.fixture(scope="session", autouse=True)
def private_cache(pytestconfig):
    """Use a model cache that is not the user's, and that lasts until the code that exports models changes."""
    package_directory = Path(gmb.__file__).parent
    paths = sorted([*package_directory.glob("models/**/*.py"), *package_directory.glob("inference/backends/*.py")])
    source_digest = compute_short_digest([path.read_bytes() for path in paths])
    os.environ["GMB_CACHE"] = os.environ.get("GMB_TEST_CACHE") or str(pytestconfig.cache.mkdir(source_digest))


@pytest.fixture(scope="session")
def shared():
    """The directory of the reference data."""
    if not (SHARED_DIRECTORY / "reference").is_dir():
        message = f"no reference data at {SHARED_DIRECTORY}; set GMB_DATA"
        if os.environ.get("GMB_REQUIRE_DATA"):
            pytest.fail(message)
        pytest.skip(message)
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def reference(shared):
    return shared / "reference"


@pytest.fixture
def cli(capsys):
    """Run a command in this process. It must succeed, or fail with each substring of `fails` in its message."""

    def run_command(*arguments, fails=None):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert status == (1 if fails else 0), captured.err
        for substring in [fails] if isinstance(fails, str) else fails or []:
            assert substring in captured.err
        return captured

    return run_command


@pytest.fixture(scope="session", autouse=True)  # so that exporting the default model counts against no test's timeout
def clean_map(tmp_path_factory, private_cache):
    """The default model's prediction for `make_image()`, read from a plain GeoTIFF."""
    directory = tmp_path_factory.mktemp("clean")
    scene_path = write_raster(directory / "scene.tif", make_image())
    classes = read_raster(gmb.predict(scene_path, directory / "map.tif").path)
    assert set(np.unique(classes)) == {0, 1, 2}
    return classes


@pytest.fixture
def dataset(tmp_path):
    return write_labeled_dataset(tmp_path / "data")
