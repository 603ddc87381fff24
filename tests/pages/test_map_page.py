"""The Map page with three kinds of raster. The CLI tests cover all of `SCENE_CASES`."""

import pytest

from gmb.inference.prediction_raster import PredictionRaster
from gmb.workspace.importers import import_scene
from gmb.workspace.prediction_store import list_full_scene_predictions
from tests.support import scene_cases
from tests.support.app_actions import click_button, get_page_text
from tests.support.factories import read_raster


@pytest.fixture
def open_map_page(workspace, open_page):
    def open_map_page(scene_path):
        entry = import_scene(workspace, str(scene_path))
        workspace.set_selection("Scene", entry.id)
        return open_page("map"), entry

    return open_map_page


def read_full_prediction(entry):
    (prediction,) = list_full_scene_predictions(entry)
    return PredictionRaster.from_file(prediction.path)


def test_png_with_world_file_is_predicted(open_map_page, tmp_path, clean_map):
    expected = scene_cases.write_png_with_world_file(tmp_path)
    page, entry = open_map_page(expected.path)
    assert "**The whole scene**" in page.markdown.values
    raster = read_full_prediction(entry)
    expected.assert_matches(read_raster(raster.path), raster.account(), clean_map)


def test_ambiguous_band_order_names_form_field_and_offers_orders(open_map_page, tmp_path):
    page, entry = open_map_page(scene_cases.write_four_untagged_16_bit_bands(tmp_path).path)
    assert "a.tif" in get_page_text(page)
    assert "“Bands”" in get_page_text(page)
    assert list_full_scene_predictions(entry) == []
    click_button(page, "red, green, blue, nir")
    assert read_full_prediction(entry).metadata.settings["bands"] == "red,green,blue,nir"


def test_coarse_scene_is_predicted_after_resampling_is_disabled(open_map_page, tmp_path):
    page, entry = open_map_page(scene_cases.write_above_max_pixel_size(tmp_path).path)
    (message,) = page.warning.values
    assert "10 m" in message
    assert "“Resample” off" in message
    click_button(page, "Map it without resampling")
    assert read_full_prediction(entry).metadata.settings["resample"] is False
