"""The services behind the Map and Library pages."""

import gc
import weakref

import numpy as np
import pytest
from PIL import Image

from gmb.errors import CorrectionError
from gmb.geo.grid import PixelBounds
from gmb.models.hub import DEFAULT_MODEL
from gmb.workspace import model_service, scene_service
from gmb.workspace.correction_service import CorrectionService
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import SAMPLE_ENTRY_ID
from tests.support.factories import NO_GEOREFERENCE, make_image, write_raster
from tests.support.stub_backend import StubBackend


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    backend = StubBackend()
    monkeypatch.setattr("gmb.workspace.model_service.open_backend", lambda *arguments: backend)
    return backend


@pytest.fixture
def model_entry(workspace):
    return workspace.model_catalog.load_entries()[DEFAULT_MODEL]


@pytest.fixture
def open_store(workspace, model_entry, tmp_path):
    def open_store(pixels, **profile):
        scene_entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", pixels, **profile)))
        return model_service.open_prediction_store(workspace, scene_entry, model_entry)

    return open_store


def test_scene_stays_open_until_sidecar_is_added(workspace, tmp_path):
    entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image(64, 64), **NO_GEOREFERENCE)))
    scene = scene_service.open_scene(workspace, entry)
    assert scene_service.open_scene(workspace, entry) is scene
    (tmp_path / "a.tfw").write_text("0.5\n0\n0\n-0.5\n593000.25\n5746999.75\n")
    assert scene_service.open_scene(workspace, entry).grid.transform.c == 593000


def test_scene_is_reopened_after_band_order_changes(workspace, tmp_path):
    entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image(64, 64))))
    scene_service.open_scene(workspace, entry)
    scene_service.set_band_order(entry, "blue,green,red")
    scene = scene_service.open_scene(workspace, workspace.scene_catalog.load_entries()[entry.id])
    np.testing.assert_array_equal(scene.read_image(scene.grid.pixel_bounds).rgb[..., 0], make_image(64, 64)[2])


def test_dropped_scene_is_closed_while_still_referenced(workspace, monkeypatch):
    closed_scenes = []
    monkeypatch.setattr("gmb.geo.scene.Scene.close", lambda scene: closed_scenes.append(scene))
    scene = scene_service.open_scene(workspace, workspace.scene_catalog.load_entries()[SAMPLE_ENTRY_ID])
    assert scene not in closed_scenes
    scene_service.close_scenes(workspace)
    assert scene in closed_scenes


def test_truncated_sample_preview_is_recreated(workspace, model_entry, tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path / "cache"))
    assert model_service.find_sample_preview(model_entry) is None
    path = model_service.create_sample_preview(workspace, model_entry)
    assert model_service.find_sample_preview(model_entry) == path
    path.write_bytes(path.read_bytes()[:-1000])
    assert model_service.find_sample_preview(model_entry) is None
    model_service.create_sample_preview(workspace, model_entry)
    with Image.open(model_service.find_sample_preview(model_entry)) as image:
        assert image.size == (600, 600)


def test_patch_is_predicted_inline_and_large_region_is_queued(open_store):
    store = open_store(make_image(2600, 2600))
    store.predict_selection([(1300, 1300)])
    assert store.list_jobs() == []
    store.predict_region(store.scene_bounds)
    assert len(store.list_jobs()) == 1
    assert [prediction.pixel_bounds for prediction in store.list_predictions()] == [(1044, 1044, 1556, 1556)]


def test_click_annotates_inside_viewport_and_moves_viewport_outside(workspace, open_store, monkeypatch):
    monkeypatch.setattr("gmb.workspace.correction_service._VIEWPORT_SIZE", 64)
    service = CorrectionService.from_prediction_store(workspace, open_store(make_image(128, 128)))
    assert service.get_viewport() == PixelBounds(32, 32, 96, 96)
    base_prediction = service.predict_viewport()
    assert base_prediction.changed_fraction == 0

    class_index = (int(base_prediction.classes[8, 18]) + 1) % 3
    service.handle_click((40.7, 50.2), class_index)
    prediction = service.predict_viewport()
    assert prediction.annotations == [(40, 50, class_index)]
    assert prediction.classes[8, 18] == class_index
    assert prediction.changed_fraction == np.mean(prediction.classes != base_prediction.classes)
    assert list(prediction.class_fractions.values()) == [np.mean(prediction.classes == index) for index in range(3)]

    service.handle_click((-5, 10), 0)
    assert service.get_viewport() == PixelBounds(32, 32, 96, 96)
    service.handle_click((5, 120), 0)
    assert service.get_viewport() == PixelBounds(0, 64, 64, 128)
    assert len(service.annotation_store.point_annotations) == 1


def test_click_on_nodata_is_rejected_and_not_stored(workspace, open_store):
    pixels = make_image(64, 64)
    pixels[:, :16, :16] = 0
    service = CorrectionService.from_prediction_store(workspace, open_store(pixels, nodata=0))
    with pytest.raises(CorrectionError, match="row 5, column 5"):
        service.handle_click((5, 5), 1)
    assert service.annotation_store.point_annotations == []


def test_evicted_corrector_is_freed_without_garbage_collection(workspace, open_store):
    service = CorrectionService.from_prediction_store(workspace, open_store(make_image(64, 64)))
    service.handle_click((30, 30), 1)
    service.predict_viewport()
    corrector_reference = weakref.ref(service.corrector)
    gc.disable()
    try:
        del service
        workspace.resources.clear_values("corrector")
        assert corrector_reference() is None
    finally:
        gc.enable()
