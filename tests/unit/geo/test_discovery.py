"""Scene paths as users type them."""

from gmb.geo.scene import Scene
from tests.support.factories import make_image, write_raster


def test_filename_that_starts_with_tilde_is_opened(tmp_path, monkeypatch):
    path = write_raster(tmp_path / "~ortho.tif", make_image())
    monkeypatch.chdir(tmp_path)
    with Scene("~ortho.tif") as scene:
        assert list(scene.paths) == [path]
