"""The Areas page, on a scene whose left half is vegetation."""

import json
import os

import numpy as np
import pytest
import shapely

from gmb.workspace.importers import import_scene, import_zones
from tests.support.app_actions import click_button, get_chart_traces, get_widget, set_widgets
from tests.support.area_factories import AREA_SCALE, write_zones
from tests.support.factories import write_raster
from tests.support.stub_backend import StubBackend

SCENE_SIZE = 256
HALF_HECTARES = SCENE_SIZE**2 / 2 * 0.25e-4 * AREA_SCALE


@pytest.fixture(autouse=True)
def select_scene(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("gmb.workspace.model_service.open_backend", lambda *arguments: StubBackend())
    image = np.full((3, SCENE_SIZE, SCENE_SIZE), 128, np.uint8)
    image[:, :, : SCENE_SIZE // 2] = np.reshape([100, 150, 90], (3, 1, 1))
    workspace.set_selection("Scene", import_scene(workspace, str(write_raster(tmp_path / "town.tif", image))).id)


@pytest.fixture
def accuracy_page(open_page):
    page = open_page("areas")
    set_widgets(page, {"View": "How sure is it?"})
    return page


def read_sample(workspace):
    (path,) = workspace.root.glob("scenes/*/checks/[!.]*.json")
    return json.loads(path.read_bytes())


def test_zone_table_uses_default_fields_and_applies_exclusion(workspace, open_page, tmp_path):
    halves = [shapely.box(0, 0, 128, 256), shapely.box(128, 0, 256, 256)]
    zones_path = write_zones(tmp_path / "districts.gpkg", halves, 32631, name=["West", "East"], population=[100, 50])
    farm_path = write_zones(tmp_path / "farm.gpkg", [shapely.box(0, 0, 128, 64)], 32631)
    workspace.set_selection("Zones", import_zones(workspace, str(zones_path)).id)
    farm_id = import_zones(workspace, str(farm_path)).id
    page = open_page("areas")
    table = page.dataframe[0].value
    assert table["zone"].tolist() == ["West", "East"]
    assert table["residents"].tolist() == [100, 50]
    assert table["vegetation cover (%)"].tolist() == pytest.approx([100, 0], abs=1)
    assert get_widget(page, "Unit").options == ["ha", "%", "m² per resident"]
    (bars,) = get_chart_traces(page)["Vegetation cover (%)"]
    assert bars["hovertext"] == ["West, raw count", "East, raw count"]

    set_widgets(page, {"Leave out, such as farmland": farm_id})
    assert page.dataframe[0].value["ha mapped"].tolist() == pytest.approx(
        [0.75 * HALF_HECTARES, HALF_HECTARES], rel=1e-3
    )


def test_point_labels_are_stored_and_undone_while_statistics_are_hidden(workspace, accuracy_page):
    page = accuracy_page
    assert "**Whole map** · raw count" in page.markdown.values
    click_button(page, "Draw them, and label them by hand")
    assert "**Whole map** · raw count" not in page.markdown.values
    for label in ("tree", "Cannot tell", "background"):
        click_button(page, label)
    assert read_sample(workspace)["labels"] == [2, None, 0]
    click_button(page, "Undo")
    assert read_sample(workspace)["labels"] == [2, None]


def test_reference_raster_corrects_every_grid_cell(accuracy_page, tmp_path):
    reference_path = write_raster(tmp_path / "reference.tif", np.full((SCENE_SIZE, SCENE_SIZE), 2, np.uint8))
    page = accuracy_page
    get_widget(page, "Path of a raster of true classes").set_value(str(reference_path))
    get_widget(page, "Its labels, if it does not say").set_value("background=0,low vegetation=1,tree=2")
    click_button(page, "Label the points from it")
    assert "**Whole map** · corrected by 300 points" in page.markdown.values
    set_widgets(page, {"View": "Figures", "Zones": "grid"})
    table = page.dataframe[0].value
    assert table["vegetation cover (%)"].tolist() == pytest.approx([100] * len(table))


def test_truncated_sample_is_archived_on_request(workspace, accuracy_page, open_page):
    click_button(accuracy_page, "Draw them, and label them by hand")
    (sample_path,) = workspace.root.glob("scenes/*/checks/[!.]*.json")
    os.truncate(sample_path, 100)
    page = open_page("areas")
    assert "truncated" in page.error[0].value
    click_button(page, "Set these points aside, and start a new check")
    assert "**Whole map** · raw count" in page.markdown.values
    assert len(list(sample_path.parent.glob("*.corrupt"))) == 1
