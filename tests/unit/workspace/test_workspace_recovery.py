"""Files of the workspace that have moved, changed or been truncated."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil

import gmb
from gmb.config import PredictionConfig, ReaderConfig
from gmb.correction.annotations import PointAnnotation
from gmb.errors import WorkspaceError
from gmb.geo.overview import write_overview
from gmb.geo.scene import Scene
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.jobs.queue import Job
from gmb.models.hub import DEFAULT_MODEL
from gmb.training.config import TrainingConfig
from gmb.training.run_directory import RunDirectory
from gmb.workspace import run_service
from gmb.workspace.annotation_store import AnnotationRecord, AnnotationStore
from gmb.workspace.importers import import_dataset, import_scene, import_zones
from gmb.workspace.integrity import is_intact
from gmb.workspace.overviews import ensure_overview
from gmb.workspace.prediction_store import PredictionStore, list_full_scene_predictions
from gmb.workspace.relocation import relocate_entry, repair_entry
from gmb.workspace.result_cache import get_cached_comparison, get_predictions_directory
from gmb.workspace.signatures import get_scene_signature
from gmb.workspace.workspace import SAMPLE_ENTRY_ID, Workspace
from tests.support.factories import make_image, make_offset_profile, make_upload, read_raster, write_raster
from tests.support.stub_backend import StubBackend, install_stub_backend

ZONES_GEOJSON = json.dumps({"type": "Polygon", "coordinates": [[[4, 51], [4.1, 51], [4.1, 51.1], [4, 51]]]})


@pytest.fixture
def open_store():
    backend = StubBackend()

    def open_store(workspace, scene_id):
        entry = workspace.scene_catalog.load_entries()[scene_id]
        predictor = SlidingWindowPredictor(Scene(entry.source_paths, entry.reader_config), backend)
        return PredictionStore(entry, workspace.model_catalog.load_entries()[DEFAULT_MODEL], predictor, workspace.queue)

    return open_store


@pytest.fixture
def store(workspace, open_store, tmp_path):
    """A store with the full prediction of a scene that was imported by path."""
    store = open_store(
        workspace, import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image(128, 128)))).id
    )
    store.predict_region(store.scene_bounds)
    return store


def move_and_touch(source, destination):
    shutil.copyfile(source, destination)
    os.utime(destination, (1, 1))
    source.unlink()
    return str(destination)


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize("has_source_record", [True, False])
@pytest.mark.parametrize("is_large", [True, False])
def test_relocated_scene_keeps_predictions_and_annotations(
    workspace, open_store, tmp_path, monkeypatch, has_source_record, is_large
):
    if is_large:
        monkeypatch.setattr("gmb.workspace.prediction_sources._MAX_HASHED_PIXELS", 1)
    store = open_store(
        workspace, import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image(128, 128)))).id
    )
    store.predict_region(store.scene_bounds)
    AnnotationStore(store).add_annotation(PointAnnotation(5, 7, 1))
    if not has_source_record:
        (store.directory / "source.json").unlink()
    assert relocate_entry(workspace, store.scene_entry, move_and_touch(tmp_path / "a.tif", tmp_path / "b.tif")) == 0
    relocated = open_store(workspace, store.scene_entry.id)
    assert relocated.list_predictions() == [store.get_prediction(store.scene_bounds)]
    assert AnnotationStore(relocated).point_annotations == [(5, 7, 1)]


@pytest.mark.parametrize("has_source_record", [True, False])
def test_relocation_to_other_pixels_shows_no_old_map(workspace, store, open_store, tmp_path, has_source_record):
    if not has_source_record:
        (store.directory / "source.json").unlink()
    relocate_entry(workspace, store.scene_entry, str(write_raster(tmp_path / "b.tif", make_image(128, 128)[:, ::-1])))
    assert open_store(workspace, store.scene_entry.id).list_predictions() == []
    assert store.get_prediction(store.scene_bounds).is_intact


def test_relocation_to_other_region_is_rejected(workspace, store, tmp_path):
    with pytest.raises(WorkspaceError, match="does not cover the maps"):
        relocate_entry(
            workspace,
            store.scene_entry,
            str(write_raster(tmp_path / "b.tif", make_image(128, 128), **make_offset_profile(5000, 0))),
        )
    assert workspace.scene_catalog.load_entries()[store.scene_entry.id].source_paths == [tmp_path / "a.tif"]


def test_relocation_to_directory_selects_file_by_name(workspace, store, tmp_path):
    write_raster(tmp_path / "new" / "other.tif", make_image(64, 64))
    move_and_touch(tmp_path / "a.tif", tmp_path / "new" / "a.tif")
    relocate_entry(workspace, store.scene_entry, str(tmp_path / "new"))
    assert workspace.scene_catalog.load_entries()[store.scene_entry.id].source_paths == [tmp_path / "new" / "a.tif"]


def test_touched_scene_keeps_maps(workspace, store, open_store, tmp_path):
    os.utime(tmp_path / "a.tif", (1, 1))
    assert open_store(workspace, store.scene_entry.id).list_predictions() == [store.get_prediction(store.scene_bounds)]


def test_scene_with_one_edited_pixel_shows_no_old_map(workspace, store, open_store, tmp_path):
    pixels = make_image(128, 128)
    pixels[0, 3, 3] += 1
    write_raster(tmp_path / "a.tif", pixels)
    assert open_store(workspace, store.scene_entry.id).list_predictions() == []


def test_other_settings_show_no_old_map(workspace, store, open_store):
    store.scene_entry.update_manifest(settings=PredictionConfig(precision="float32"))
    assert open_store(workspace, store.scene_entry.id).list_predictions() == []


@pytest.mark.parametrize("has_source_record", [True, False])
def test_sample_maps_survive_reinstall(open_store, tmp_path, monkeypatch, has_source_record):
    sample_path = write_raster(tmp_path / "sample.tif", make_image(128, 128))
    monkeypatch.setattr("gmb.workspace.workspace.SAMPLE_SCENE_PATH", sample_path)
    workspace = Workspace.from_directory(tmp_path / "workspace")
    store = open_store(workspace, SAMPLE_ENTRY_ID)
    store.predict_region(store.scene_bounds)
    if not has_source_record:
        (store.directory / "source.json").unlink()
    os.utime(sample_path, (1, 1))
    assert open_store(workspace, SAMPLE_ENTRY_ID).list_predictions() == [store.get_prediction(store.scene_bounds)]


def test_relocated_dataset_is_found_by_its_runs(workspace, dataset, tmp_path):
    entry = import_dataset(workspace, str(dataset))
    run = RunDirectory.create_run(
        workspace.runs_directory / "first", run_service.build_run_config(entry, "quick", TrainingConfig())
    )
    relocate_entry(workspace, entry, str(dataset.rename(tmp_path / "moved")))
    assert workspace.dataset_catalog.load_entries()[entry.id].source_paths == [tmp_path / "moved"]
    assert run.read_config().dataset == str(tmp_path / "moved")


def test_zones_file_is_relocated(workspace, tmp_path):
    (tmp_path / "a.geojson").write_text(ZONES_GEOJSON)
    entry = import_zones(workspace, str(tmp_path / "a.geojson"))
    relocate_entry(workspace, entry, move_and_touch(tmp_path / "a.geojson", tmp_path / "b.geojson"))
    assert workspace.zone_catalog.load_entries()[entry.id].source_paths == [tmp_path / "b.geojson"]


@pytest.mark.parametrize("output_type", ["classes", "confidence"])
@pytest.mark.parametrize("size", [0, 300, -40])
def test_truncated_prediction_is_recomputed(store, output_type, size):
    path = store.get_prediction(store.scene_bounds).get_output_path(output_type)
    expected = read_raster(path)
    truncate_file(path, size)
    assert output_type not in store.get_prediction(store.scene_bounds).get_existing_outputs()
    assert len(list_full_scene_predictions(store.scene_entry)) == (output_type != "classes")
    store.repair_predictions()
    np.testing.assert_array_equal(read_raster(path), expected)


def test_sparse_map_truncated_anywhere_is_detected(tmp_path):
    classes = np.full((4096, 4096), 255, np.uint8)
    classes[:64, 500:564] = make_image(64, 64)[0] // 100
    source = write_raster(tmp_path / "source.tif", classes, nodata=255)
    rasterio.shutil.copy(source, tmp_path / "map.tif", driver="COG", sparse_ok=True, overview_resampling="nearest")
    assert is_intact(tmp_path / "map.tif")
    content = (tmp_path / "map.tif").read_bytes()
    for size in range(0, len(content) - 8, len(content) // 60):
        (tmp_path / f"{size}.tif").write_bytes(content[:size])
        assert not is_intact(tmp_path / f"{size}.tif")


def test_truncated_polygons_are_detected(store, monkeypatch):
    install_stub_backend(monkeypatch)
    path = store.get_prediction(store.scene_bounds).get_output_path("polygons")
    gmb.predict(store.scene_entry.source_paths, path.with_name("other.tif"), polygons=path)
    assert is_intact(path)
    truncate_file(path, -4096)
    assert not is_intact(path)


def test_truncated_overview_is_rebuilt(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("gmb.workspace.overviews.needs_overview", lambda scene: True)
    entry = import_scene(workspace, str(write_raster(tmp_path / "a.tif", make_image())))
    scene = Scene(entry.source_paths)
    path = entry.directory / "overviews" / f"{scene.fingerprint}.tif"
    write_overview(entry.source_paths, path, ReaderConfig())
    assert isinstance(ensure_overview(workspace, entry, scene), Scene)
    truncate_file(path, -100)
    assert not is_intact(path)
    assert isinstance(ensure_overview(workspace, entry, scene), Job)


def test_truncated_workspace_record_keeps_complete_selections(workspace):
    workspace.set_selection("Shape", "POLYGON EMPTY")
    workspace.set_selection("Scene", "abcdef")
    path = workspace.root / "workspace.json"
    truncate_file(path, path.read_text().index("def"))
    truncated = path.read_bytes()
    reopened = Workspace.from_directory(workspace.root)
    assert reopened.get_selection("Scene") is None
    reopened.set_selection("Model", "x")
    assert reopened.get_selection("Shape") == "POLYGON EMPTY"
    assert [backup.read_bytes() for backup in workspace.root.glob("workspace.json.damaged-*")] == [truncated]


@pytest.mark.parametrize("content", [b"", b"{}", b"[1]\n", b"\0\0\n\0", b'{"format": 1, "chosen": 3}\n'])
def test_invalid_workspace_record_is_reported_and_opens(workspace, content):
    (workspace.root / "workspace.json").write_bytes(content)
    assert "is corrupt" in Workspace.from_directory(workspace.root).describe_recovery()


def test_truncated_annotation_record_recovers_prefix(tmp_path):
    annotations = ((1.5, 2.5, 12), (3.5, 4.5, 10))
    AnnotationRecord(examples=annotations, middle=(1, 2)).to_file(tmp_path / "a.json")
    content = (tmp_path / "a.json").read_bytes()
    recovered = set()
    for size in range(len(content)):
        (tmp_path / "a.json").write_bytes(content[:size])
        recovered.add(AnnotationRecord.load_or_recover(tmp_path / "a.json").examples)
    assert recovered == {(), annotations[:1], annotations}


def test_adding_annotation_backs_up_truncated_record(store):
    annotation_store = AnnotationStore(store)
    annotation_store.add_annotation(PointAnnotation(5, 7, 1))
    (path,) = store.scene_entry.directory.glob("examples/*.json")
    truncate_file(path, -5)
    annotation_store.add_annotation(PointAnnotation(9, 9, 2))
    assert annotation_store.point_annotations == [(5, 7, 1), (9, 9, 2)]
    assert "examples" in annotation_store.describe_recovery()
    assert len(list(path.parent.glob("*.damaged-*"))) == 1


@pytest.mark.parametrize("content", ['{"format": 2}', '{\n"format": 2,\n"na'])
def test_entry_of_newer_format_is_not_modified(workspace, content):
    entry = workspace.scene_catalog.load_entries()[SAMPLE_ENTRY_ID]
    entry.directory.mkdir(parents=True)
    (entry.directory / "entry.json").write_text(content)
    assert workspace.scene_catalog.list_corrupt_entries() == []
    with pytest.raises(WorkspaceError, match="Upgrade"):
        entry.update_manifest(settings=PredictionConfig(window=256))
    assert (entry.directory / "entry.json").read_text() == content


@pytest.mark.parametrize(("is_upload", "size"), [(True, 0), (True, -5), (False, -5)])
def test_truncated_entry_is_repaired(workspace, tmp_path, is_upload, size):
    path = write_raster(tmp_path / "a.tif", make_image(64, 64))
    entry = import_scene(workspace, [make_upload(path)] if is_upload else str(path))
    truncate_file(entry.directory / "entry.json", size)
    repair_entry(workspace, *workspace.scene_catalog.list_corrupt_entries())
    assert workspace.scene_catalog.load_entries()[entry.id].source_paths == entry.source_paths


def test_repair_requires_path_if_manifest_lost_it(workspace, store, open_store, tmp_path):
    truncate_file(store.scene_entry.directory / "entry.json", 0)
    (entry,) = workspace.scene_catalog.list_corrupt_entries()
    with pytest.raises(WorkspaceError, match="Enter its path"):
        repair_entry(workspace, entry)
    repair_entry(workspace, entry, str(tmp_path / "a.tif"))
    assert open_store(workspace, entry.id).list_predictions() == [store.get_prediction(store.scene_bounds)]


@pytest.mark.parametrize("change", ["source", "sidecar", "link"])
def test_scene_signature_follows_nested_vrt(tmp_path, change):
    source = write_raster(tmp_path / "tiles" / "a.tif", make_image(64, 64))
    link = tmp_path / "link.tif"
    link.symlink_to(source)
    rasterio.shutil.copy(link, tmp_path / "inner.vrt", driver="VRT")
    outer = tmp_path / "outer.vrt"
    outer.write_text((tmp_path / "inner.vrt").read_text().replace("link.tif", "inner.vrt"))
    os.utime(tmp_path, (1, 1))
    signature = get_scene_signature([outer])
    assert get_scene_signature([outer]) == signature
    if change == "source":
        os.utime(source, (1, 1))
    elif change == "sidecar":
        (tmp_path / "link.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:2154</SRS></PAMDataset>")
    else:
        link.unlink()
        link.symlink_to(write_raster(tmp_path / "tiles" / "b.tif", make_image(64, 64)))
    assert get_scene_signature([outer]) != signature


def store_comparison(workspace, entry):
    models = list(workspace.model_catalog.load_entries().values())[:2]
    cached_result = get_cached_comparison(workspace, entry, "val", models, {})
    cached_result.submit_job()
    map_path = write_raster(get_predictions_directory(workspace) / "a.tif", make_image(64, 64, band_count=1))
    (result_path,) = workspace.queue.get_jobs_by_output_path()
    comparison = json.loads((Path(__file__).parents[1] / "evaluation/comparison_format_1.json").read_bytes())
    result_path.write_text(json.dumps(comparison | {"images": [{"name": "0.tif", "maps": [map_path.name] * 2}]}))
    assert cached_result.read_result()
    return models, result_path, map_path


def test_comparison_follows_mask_behind_linked_directory(workspace, dataset, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for split in ("train", "val"):
        (links / split).symlink_to(dataset / split)
    entry = import_dataset(workspace, str(links))
    models, _, _ = store_comparison(workspace, entry)
    os.utime(dataset / "val" / "labels" / "2.tif", (1, 1))
    assert get_cached_comparison(workspace, entry, "val", models, {}).read_result() is None


@pytest.mark.parametrize("kind", ["result", "map"])
def test_truncated_comparison_is_not_used(workspace, dataset, kind):
    entry = import_dataset(workspace, str(dataset))
    models, result_path, map_path = store_comparison(workspace, entry)
    truncate_file(result_path if kind == "result" else map_path, -10)
    assert get_cached_comparison(workspace, entry, "val", models, {}).read_result() is None
