"""Full disks, races and oversized inputs must not lose data or produce wrong results."""

import json
import os
import resource
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio.shutil
import shapely

import gmb
from gmb.correction.annotations import read_annotations
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import DatasetError, ModelError, SceneError, VectorError
from gmb.geo import vector_io
from gmb.geo.scene import Scene
from gmb.tables import Table
from gmb.training.metrics_log import read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.workspace import run_service
from gmb.workspace.importers import import_scene
from gmb.workspace.workspace import Workspace
from tests.support.area_factories import write_zones
from tests.support.commands import GMB_COMMAND
from tests.support.factories import (
    NO_GEOREFERENCE,
    make_image,
    make_upload,
    read_raster,
    wait_until,
    write_labeled_dataset,
    write_raster,
)
from tests.support.stub_backend import install_stub_backend
from tests.support.workspaces import launch_tiny_run, open_workspace


@pytest.fixture
def workspace(tmp_path):
    with open_workspace(tmp_path / "workspace") as opened_workspace:
        yield opened_workspace


def make_resource_limiter(limit, size):
    return lambda: resource.setrlimit(limit, (size, size))


@pytest.mark.slow
def test_full_disk_preserves_existing_map_and_saved_blocks(tmp_path):
    scene = write_raster(tmp_path / "a.tif", make_image(64, 4 * 2048))
    output = tmp_path / "map.tif"
    original_bytes = gmb.predict(scene, output).path.read_bytes()
    command = [*GMB_COMMAND, "predict", scene, "-o", output, "--overwrite"]
    limit_file_size = make_resource_limiter(resource.RLIMIT_FSIZE, int(0.95 * len(original_bytes)))
    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 1
    assert "disk full" in result.stderr
    assert output.read_bytes() == original_bytes
    block_paths = sorted(tmp_path.glob(".gmb-parts-*/*/[0-9]*.tif"))
    assert len(block_paths) == 4
    os.truncate(block_paths[0], block_paths[0].stat().st_size // 2)
    assert gmb.predict(scene, output, overwrite=True).path.read_bytes() == original_bytes


@pytest.mark.slow
def test_concurrent_servers_keep_selections_and_deduplicate_launches(workspace, dataset):
    servers = [workspace, Workspace.from_directory(workspace.root)] * 3
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(lambda index: servers[index % 2].set_selection(str(index), "a"), range(60)))
        runs = list(
            executor.map(
                lambda server, seed: launch_tiny_run(server, dataset, "a", seed=seed), servers, [0, 0, 0, 0, 1, 1]
            )
        )
    assert [workspace.get_selection(str(index)) for index in range(60)] == ["a"] * 60
    assert [run.read_config().recipe.seed for run in runs] == [0, 0, 0, 0, 1, 1]
    assert len(run_service.list_runs(workspace)) == 2
    assert len(workspace.queue.list_jobs()) == 2


@pytest.mark.slow
def test_corrupt_job_and_metrics_line_are_skipped(workspace, dataset):
    (workspace.queue.directory / "1").mkdir(parents=True)
    (workspace.queue.directory / "1" / "job.json").touch()
    launch_tiny_run(workspace, dataset, "a")
    wait_until(lambda: run_service.list_runs(workspace)[0].job.get_status().state == "running")
    run = RunDirectory(workspace.root)
    run.metrics_path.write_text('{"step": 1, "loss": 3}\n{"step": 2, "lo\n{"step": 3, "loss": 1}\n{"st')
    assert read_metric_curves(run.metrics_path) == {"loss": ([1, 3], [3, 1])}
    assert len(run.truncate_metrics(3)) == 2


@pytest.mark.slow
def test_interrupted_upload_is_not_listed_and_is_removed_when_stale(tmp_path):
    script = "import os, sys; import gmb.workspace.workspace as w\n"
    script += "with w.Workspace.from_directory(sys.argv[1]).scene_catalog.create_staging_directory(): os._exit(0)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    (temporary_directory,) = tmp_path.glob("scenes/.draft-*")
    assert list(Workspace.from_directory(tmp_path).scene_catalog.load_entries()) == ["sample"]
    assert temporary_directory.exists()
    os.utime(temporary_directory, (0, 0))
    Workspace.from_directory(tmp_path)
    assert not temporary_directory.exists()


@pytest.mark.parametrize("kind", ["nested", "raw", "service", "empty"])
def test_uploaded_vrt_cannot_reference_other_files(tmp_path, kind):
    private_path = write_raster(tmp_path / "private.tif", make_image())
    upload_directory = tmp_path / "sent"
    upload_directory.mkdir()
    rasterio.shutil.copy(private_path, upload_directory / "a.vrt", driver="VRT")
    text = (upload_directory / "a.vrt").read_text()
    raw_band = (
        f"<VRTRasterBand subClass='VRTRawRasterBand'><SourceFilename>{private_path}</SourceFilename></VRTRasterBand>"
    )
    files = {
        "nested": {"b.xml": text, "a.vrt": text.replace(f'"0">{private_path}', '"1">b.xml')},
        "raw": {"a.vrt": f"<VRTDataset rasterXSize='9' rasterYSize='9'>{raw_band * 3}</VRTDataset>"},
        "service": {
            "a.vrt": f"<GDAL_WMS><Service name='TMS'><ServerUrl>{private_path.as_uri()}</ServerUrl>"
            "</Service></GDAL_WMS>"
        },
        "empty": {"a.vrt": "<VRTDataset rasterXSize='400000' rasterYSize='400000'><VRTRasterBand/></VRTDataset>"},
    }[kind]
    for name, content in files.items():
        (upload_directory / name).write_text(content)
    causes = {"nested": "b.xml", "raw": "more than a mosaic", "service": "not a raster", "empty": "no raster"}
    with pytest.raises(SceneError, match=causes[kind]):
        import_scene(
            Workspace.from_directory(tmp_path / "workspace"), [make_upload(upload_directory / name) for name in files]
        )


@pytest.mark.slow
def test_oversized_model_is_rejected_before_allocation(tmp_path):
    oversized_config = {
        "model_type": "segformer",
        "hidden_sizes": [4096] * 4,
        "depths": [8] * 4,
        "num_attention_heads": [1] * 4,
    }
    (tmp_path / "config.json").write_text(json.dumps(oversized_config | {"id2label": {"0": "a", "1": "b"}}))
    (tmp_path / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    command = [
        *GMB_COMMAND,
        "predict",
        write_raster(tmp_path / "a.tif", make_image()),
        "-o",
        tmp_path / "map.tif",
        "--model",
        tmp_path,
    ]
    result = subprocess.run(
        command, preexec_fn=make_resource_limiter(resource.RLIMIT_DATA, 3 * 2**30), capture_output=True, timeout=120
    )
    assert b"the limit is 500,000,000" in result.stderr


def test_oversized_archive_is_rejected_before_extraction(tmp_path):
    for name in ("a.zip", "a.pth"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("./a.geojson", "{}")
            archive.writestr("padding", "")
            archive.infolist()[1].file_size = 10**12
    with pytest.raises(VectorError, match="limit"):
        vector_io.read_shapes(tmp_path / "a.zip")
    with pytest.raises(ModelError, match="limit"):
        gmb.load_model(tmp_path / "a.pth")


@pytest.mark.parametrize(
    "text",
    [
        "x,y,class\n593005.25,5746989.75,tree\n",
        "\ufeff\r\nClass ; Y; X\r\n\r\nTree;5746989,75;593005,25\r\n;;\r\n",
        "easting\tnorthing\tclass\r593005.25\t5746989.75\t2\r",
        'LON,LAT,class\n"{0}","{1}",tree',
    ],
)
def test_point_table_is_read_in_any_csv_dialect(tmp_path, text):
    degrees = rasterio.warp.transform("EPSG:32631", "EPSG:4326", [593005.25], [5746989.75])
    (tmp_path / "a.csv").write_bytes(text.format(*np.ravel(degrees)).encode())
    scene = Scene(write_raster(tmp_path / "a.tif", make_image()))
    classes = ("background", "low vegetation", "tree")
    assert read_annotations(tmp_path / "a.csv", scene, classes) == [(20, 10, 2)]
    (tmp_path / "a.csv").write_text("x,y,class\n593005,25,5746989,75,tree")
    with pytest.raises(VectorError, match="Row 1"):
        read_annotations(tmp_path / "a.csv", scene, classes)


@pytest.mark.parametrize("directory", ["splits", "ImageSets", "."])
def test_split_lists_are_read_in_any_directory_and_dialect(tmp_path, directory):
    for name in "abc":
        write_raster(tmp_path / "images" / f"{name}.tif", make_image(64, 64))
        write_raster(tmp_path / "labels" / f"{name}.tif", np.eye(64, dtype=np.uint8))
    (tmp_path / directory).mkdir(exist_ok=True)
    (tmp_path / directory / "val.txt").touch()
    with pytest.raises(DatasetError, match="lists no image"):
        SegmentationDataset(tmp_path)
    for name, text in {"Train.TXT": "\ufeffA\r\n\r\n", "val.txt": "images\\b.tif;\r", "test.txt": " c \n"}.items():
        (tmp_path / directory / name).write_bytes(text.encode())
    assert {sample.paths.image_path.stem: sample.split for sample in SegmentationDataset(tmp_path).samples} == {
        "a": "train",
        "b": "val",
        "c": "test",
    }


def test_fingerprints_depend_on_labels_schema_and_crs(tmp_path):
    root = write_labeled_dataset(tmp_path / "data")
    fingerprints = {
        SegmentationDataset(root, labels).fingerprint for labels in ("background=0,tree=1", "background=1,tree=0")
    }
    write_raster(root / "train/labels/0.tif", read_raster(root / "train/labels/0.tif")[::-1])
    assert len(fingerprints | {SegmentationDataset(root, "background=0,tree=1").fingerprint}) == 3
    path = write_raster(tmp_path / "a.png", make_image(), driver="PNG", **NO_GEOREFERENCE)
    fingerprints = set()
    for code in (32631, 32632):
        path.with_suffix(".prj").write_text(rasterio.CRS.from_epsg(code).to_wkt())
        fingerprints.add(Scene(path).fingerprint)
    assert len(fingerprints) == 2


def test_nodata_sidecar_changes_scene_fingerprint(tmp_path):
    original_fingerprint = Scene(write_raster(tmp_path / "a.tif", make_image())).fingerprint
    bands = "".join(f"<PAMRasterBand band='{band}'><NoDataValue>50</NoDataValue></PAMRasterBand>" for band in (1, 2, 3))
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    assert Scene(tmp_path / "a.tif").fingerprint != original_fingerprint


def test_nodata_color_is_not_predicted(tmp_path, monkeypatch):
    install_stub_backend(monkeypatch)
    values = make_image()
    values[:, 50:90] = np.array([255, 0, 255])[:, None, None]
    with rasterio.open(write_raster(tmp_path / "a.tif", values), "r+") as file:
        file.update_tags(NODATA_VALUES="255 0 255")
    is_empty = read_raster(gmb.predict(tmp_path / "a.tif", tmp_path / "map.tif").path) == 255
    assert np.flatnonzero(is_empty.any(axis=1)).tolist() == list(range(50, 90))


def test_path_that_pyogrio_truncates_is_rejected_before_prediction(cli, tmp_path):
    scene = write_raster(tmp_path / "a.tif", make_image())
    shapes = tmp_path / "trees!" / "a.gpkg"
    cli("predict", scene, "-o", tmp_path / "map.tif", "--polygons", shapes, fails="Rename it")
    assert list(tmp_path.iterdir()) == [scene]


def test_vertex_limit_is_checked_before_reading_full_file(tmp_path, monkeypatch):
    path = write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 9, 9)] * 3000)
    monkeypatch.setattr(vector_io, "MAX_VERTICES", 14_999)
    monkeypatch.delattr("pyogrio.read_dataframe")
    with pytest.raises(VectorError, match="over 14,999 vertices"):
        vector_io.read_shapes(path)


def test_csv_cell_cannot_inject_a_row():
    assert Table([{"name": "x\r=1+1", "ha": 123456789.12}]).to_csv() == "name,ha\nx =1+1,123456789.1\n"
