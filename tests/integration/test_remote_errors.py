"""A failed transfer names its cause, and no error or log holds a URL's secrets."""

import json
import logging
import traceback

import numpy as np
import pytest
import rasterio

from gmb.errors import SceneError
from gmb.geo.remote import GDAL_HTTP_OPTIONS
from gmb.geo.scene import Scene
from tests.support.factories import make_image, write_raster
from tests.support.servers import serve_with_faults

pytestmark = pytest.mark.slow

LEFT_HALF = np.broadcast_to(np.arange(512) < 256, (512, 512))
PIXEL_OFFSET = 2**15
"""A byte offset past the header, which GDAL fetches first."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    (directory / "faults.json").write_text("{}")
    with serve_with_faults(directory) as port:
        yield directory, f"http://127.0.0.1:{port}"


@pytest.fixture
def publish_scene(server, tmp_path, monkeypatch):
    """Return a function that serves a scene with a fault, and returns its URL."""
    directory, base_url = server
    monkeypatch.setitem(GDAL_HTTP_OPTIONS, "GDAL_HTTP_RETRY_DELAY", "0.01")
    monkeypatch.setitem(GDAL_HTTP_OPTIONS, "GDAL_HTTP_LOW_SPEED_TIME", 2)
    monkeypatch.setitem(GDAL_HTTP_OPTIONS, "GDAL_HTTP_MAX_RETRY", 1)
    name = f"{tmp_path.name}.tif"

    def publish(fault, offset=0, suffix="", mask=None):
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
            write_raster(directory / name, make_image(512, 512), mask=mask, tiled=True)
        (directory / "faults.json").write_text(json.dumps({name + suffix: (fault, offset)}))
        return f"{base_url}/{name}"

    return publish


def read_scene(source):
    with Scene(source) as scene:
        return scene.read_image(scene.grid.pixel_bounds)


@pytest.mark.parametrize(
    ("fault", "offset", "query", "cause"),
    [
        (429, PIXEL_OFFSET, "sig=SECRET", "429"),
        (503, PIXEL_OFFSET, "sig=a/SECRET&expires=1", "503"),
        (429, 0, "sig=SECRET", "429"),
        ("drop", PIXEL_OFFSET, "sig=SECRET", "dropped"),
        ("drop", PIXEL_OFFSET, "sig=a/SECRET", "dropped"),
        ("drop", 0, "sig=a/SECRET", "dropped"),
        ("stall", PIXEL_OFFSET, "sig=SECRET", "timed out"),
    ],
)
def test_failed_transfer_names_cause_without_secrets(publish_scene, caplog, capfd, fault, offset, query, cause):
    url = f"{publish_scene(fault, offset)}?{query}"
    with caplog.at_level(logging.DEBUG), pytest.raises(SceneError, match=f"{cause}.*resumes") as raised:
        read_scene(url)
    assert "SECRET" not in "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize("status", [403, 404])
def test_permanent_status_does_not_suggest_retry(publish_scene, status):
    with pytest.raises(SceneError, match=str(status)) as raised:
        read_scene(publish_scene(status))
    assert "same command" not in str(raised.value)


def test_scene_is_readable_after_server_recovers(publish_scene):
    with Scene(publish_scene(None)) as scene:
        publish_scene("drop", PIXEL_OFFSET)
        with pytest.raises(SceneError, match="dropped"):
            scene.read_image(scene.grid.pixel_bounds)
        publish_scene(None)
        np.testing.assert_array_equal(scene.read_image(scene.grid.pixel_bounds).rgb, np.dstack(make_image(512, 512)))


@pytest.mark.parametrize("query", ["", "?sig=SECRET"])
def test_remote_mask_sidecar_is_applied(publish_scene, query):
    np.testing.assert_array_equal(read_scene(publish_scene(None, mask=LEFT_HALF) + query).valid_mask, LEFT_HALF)


@pytest.mark.parametrize("query", ["", "?sig=SECRET"])
@pytest.mark.parametrize("fault", [500, "drop"])
def test_failed_mask_sidecar_is_an_error(publish_scene, fault, query):
    with pytest.raises(SceneError, match=r"\.msk") as raised:
        read_scene(publish_scene(fault, suffix=".msk", mask=LEFT_HALF) + query)
    assert "SECRET" not in str(raised.value)
