"""GDAL's process-wide settings and the warning filters are restored for the caller."""

import subprocess
import sys
import warnings

import pytest
from rasterio.env import get_gdal_config

import gmb
from gmb.config import ReaderConfig
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.overview import write_overview
from gmb.geo.scene import Scene
from tests.support.factories import NO_GEOREFERENCE, make_image, write_raster


def test_outermost_block_cache_limit_applies():
    original_size = get_gdal_config("GDAL_CACHEMAX")
    with limit_block_cache(2**26):
        with limit_block_cache(2**23):
            assert get_gdal_config("GDAL_CACHEMAX") == 2**26
        assert get_gdal_config("GDAL_CACHEMAX") == 2**26
    assert get_gdal_config("GDAL_CACHEMAX") == original_size


def test_block_cache_limit_is_released_after_error():
    original_size = get_gdal_config("GDAL_CACHEMAX")
    with pytest.raises(KeyError), limit_block_cache(2**26):
        raise KeyError
    assert get_gdal_config("GDAL_CACHEMAX") == original_size
    with limit_block_cache(2**23):
        assert get_gdal_config("GDAL_CACHEMAX") == 2**23


@pytest.mark.slow
def test_import_does_not_filter_georeference_warning():
    script = "import warnings, gmb.geo.overview; print(warnings.filters)"
    assert "NotGeoreferencedWarning" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_reading_without_georeference_does_not_warn_or_change_filters(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_image(), **NO_GEOREFERENCE)
    with warnings.catch_warnings(action="error", category=UserWarning):
        original_filters = list(warnings.filters)
        with Scene(path) as scene:
            scene.read_image(scene.grid.pixel_bounds)
        write_overview([path], tmp_path / "overview.tif", ReaderConfig())
        assert warnings.filters == original_filters


@pytest.mark.slow
def test_prediction_and_areas_without_georeference_do_not_warn(tmp_path, recwarn):
    path = write_raster(tmp_path / "a.tif", make_image(600, 64), **NO_GEOREFERENCE)
    recwarn.clear()
    warnings.simplefilter("always")
    gmb.predict(path, tmp_path / "map.tif", polygons=tmp_path / "map.gpkg")
    gmb.measure_areas(tmp_path / "map.tif", pixel_size=0.5, grid=20, least_patch=5)
    assert [warning for warning in recwarn if warning.category.__name__ == "NotGeoreferencedWarning"] == []
