"""Tests of `gmb.predict`: windows, output files, resuming and the model cache."""

import json
import signal
import subprocess
import sys

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from scipy import ndimage

import gmb
from gmb.config import WindowConfig
from gmb.errors import OutputError
from gmb.geo.scene import Scene
from gmb.inference import polygons
from gmb.inference.backends.base import open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from tests.support.factories import (
    NO_GEOREFERENCE,
    make_image,
    make_offset_profile,
    read_raster,
    write_raster,
)
from tests.support.stub_backend import compute_stub_logits, install_stub_backend


@pytest.fixture(scope="module")
def large_scene(tmp_path_factory):
    """A scene of several blocks whose size is not a multiple of the window size."""
    return write_raster(tmp_path_factory.mktemp("large") / "scene.tif", make_image(2101, 2203))


@pytest.fixture(scope="module")
def large_map(large_scene, tmp_path_factory):
    """The default model's class indices for `large_scene`."""
    return read_raster(gmb.predict(large_scene, tmp_path_factory.mktemp("map") / "map.tif").path)


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_image())


@pytest.fixture
def stub_backend(monkeypatch):
    return install_stub_backend(monkeypatch)


def run_script(script, *arguments):
    """Run Python code in a new process."""
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_output_is_cog_with_metadata(large_scene, tmp_path, stub_backend):
    output = gmb.predict(large_scene, tmp_path / "map.tif").path
    with rasterio.open(output) as dataset, rasterio.open(large_scene) as scene:
        assert dataset.dtypes == ("uint8",)
        assert dataset.nodata == 255
        assert dataset.shape == scene.shape
        assert dataset.transform == scene.transform
        assert dataset.crs == scene.crs
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert dataset.overviews(1) == [2, 4, 8]
        assert dataset.colormap(1)[2] == (0, 0x9E, 0x73, 255)
        assert json.loads(dataset.tags()["GMB_CLASSES"]) == ["background", "low vegetation", "tree"]
        metadata = json.loads(dataset.tags()["GMB_MAKING"])
        assert metadata["scene"] == ["scene.tif"]
        assert metadata["pixels per class"] == np.bincount(dataset.read(1).ravel()).tolist()
    assert list(tmp_path.iterdir()) == [output]


def test_blended_blocks_match_one_pass_over_the_scene(tmp_path, stub_backend):
    pixels = make_image(1100, 2200)  # four blocks
    logits = torch.from_numpy(compute_stub_logits(np.dstack(pixels)[None]))
    expected = torch.nn.functional.interpolate(logits, scale_factor=4, mode="bilinear")[0].numpy().argmax(0)
    assert set(np.unique(expected)) == {0, 1, 2}
    scene = write_raster(tmp_path / "scene.tif", pixels)
    classes = read_raster(gmb.predict(scene, tmp_path / "map.tif").path)
    assert np.mean(classes == expected) > 0.9999
    area_classes = read_raster(gmb.predict(scene, tmp_path / "area.tif", area=(900, 1900, 1100, 2200)).path)
    np.testing.assert_array_equal(area_classes, classes[900:, 1900:])


@pytest.mark.parametrize(
    ("precision", "agreement"), [("float32", 0.9999), pytest.param("auto", 0.99, marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("clean_map")  # exports the model outside the test's timeout
def test_openvino_matches_pytorch(scene, tmp_path, precision, agreement):
    model = gmb.load_model("greenspace-gmbformer")
    with torch.no_grad():
        expected = model(model.normalize_pixels(torch.from_numpy(np.dstack(make_image())[None]))).softmax(1)[0].numpy()
    gmb.predict(
        scene, tmp_path / "map.tif", "greenspace-gmbformer", probabilities=tmp_path / "p.tif", precision=precision
    )
    assert np.mean(read_raster(tmp_path / "map.tif") == expected.argmax(0)) >= agreement
    assert np.abs(read_raster(tmp_path / "p.tif", None) - 100 * expected).mean() < 0.6


def test_nir_band_does_not_affect_rgb_model(tmp_path, clean_map):
    for nir in (1, 230):
        values = np.concatenate([make_image(), np.full((1, 256, 256), nir, np.uint8)])
        path = write_raster(tmp_path / f"{nir}.tif", values, band_names=("red", "green", "blue", "nir"))
        np.testing.assert_array_equal(read_raster(gmb.predict(path, tmp_path / f"map{nir}.tif").path), clean_map)


@pytest.mark.slow
def test_ndvi_model_requires_and_uses_fourth_channel(reference, cli, tmp_path):
    expected = np.load(reference / "expected.npz")
    model = reference / "segformer_rgba_tiny.pth"
    path = write_raster(tmp_path / "a.png", np.moveaxis(expected["input_c"], 2, 0), driver="PNG", **NO_GEOREFERENCE)
    cli("predict", path, "-o", tmp_path / "map.tif", "--model", model, fails="fourth channel")
    options = ("--model", model, "--bands=red,green,blue,ndvi", "--precision=float32")
    assert "does not record the pixel sizes" in cli("predict", path, "-o", tmp_path / "map.tif", *options).err
    assert np.mean(read_raster(tmp_path / "map.tif") == expected["segformer_rgba_classes_c"]) > 0.9999


@pytest.mark.slow
def test_area_matches_full_scene(large_scene, large_map, tmp_path):
    gmb.predict(large_scene, tmp_path / "area.tif", area=(900, 1900, 1200, 2203))
    np.testing.assert_array_equal(read_raster(tmp_path / "area.tif"), large_map[900:1200, 1900:2203])


@pytest.mark.slow
def test_blocks_are_independent(large_scene, large_map):
    predictor = SlidingWindowPredictor(Scene(large_scene), open_backend())
    assert len(predictor.list_blocks()) == 6
    for block in predictor.list_blocks()[::-2]:
        (predicted_block,) = predictor.predict_blocks([block])
        expected = large_map[block.to_slices(predictor.scene.grid.pixel_bounds)]
        np.testing.assert_array_equal(predicted_block.layers["classes"][0], expected)


@pytest.mark.slow
def test_windows_leave_no_seams(large_scene, large_map):
    layout = SlidingWindowPredictor(Scene(large_scene), open_backend()).column_layout
    transition_rates = (large_map[:, 1:] != large_map[:, :-1]).mean(axis=0)
    edges = [edge for start in layout.window_offsets[1:] for edge in (start, start + layout.window_size)][:-1]
    assert transition_rates[np.array(edges) - 1].mean() < 1.5 * transition_rates.mean()


def test_window_and_stride_can_be_set(cli, tmp_path, stub_backend):
    scene = write_raster(tmp_path / "a.tif", make_image(320, 288))
    cli("predict", scene, "-o", tmp_path / "map.tif", "--window=256", "--stride=32")
    assert stub_backend.inferred_shapes == [(1, 256, 256, 3)] * 6  # three rows and two columns


def test_empty_windows_are_skipped(tmp_path, stub_backend):
    values = make_image(256, 1024)
    values[:, :, 200:] = 0
    scene = Scene(write_raster(tmp_path / "a.tif", values, nodata=0))
    SlidingWindowPredictor(scene, stub_backend, WindowConfig(window=256)).predict_classes()
    assert len(stub_backend.inferred_shapes) == 1


@pytest.mark.slow
def test_predict_resumes_after_sigkill(large_scene, large_map, tmp_path, monkeypatch):
    script = """
import os, signal, sys, gmb
def kill_halfway(stage, done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
gmb.predict(*sys.argv[1:], progress=kill_halfway)
"""
    output = tmp_path / "map.tif"
    assert run_script(script, large_scene, output).returncode == -signal.SIGKILL
    assert not output.exists()
    read_windows = []
    read_window = SlidingWindowPredictor.read_window

    def record_window(predictor, window):
        read_windows.append(window)
        return read_window(predictor, window)

    monkeypatch.setattr(SlidingWindowPredictor, "read_window", record_window)
    gmb.predict(large_scene, output)
    predictor = SlidingWindowPredictor(Scene(large_scene), open_backend())
    window_count = len(predictor.row_layout.window_offsets) * len(predictor.column_layout.window_offsets)
    assert 0 < len(read_windows) < window_count
    np.testing.assert_array_equal(read_raster(output), large_map)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("model_digest", "is_resumed"), [("stub", True), ("another model", False)])
def test_saved_blocks_are_reused_only_by_the_same_model(model_digest, is_resumed, tmp_path, monkeypatch):
    def interrupt_halfway(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    scene = write_raster(tmp_path / "scene.tif", make_image(64, 4 * 2048))
    backend = install_stub_backend(monkeypatch)
    expected = read_raster(gmb.predict(scene, tmp_path / "expected.tif").path)
    window_count = len(backend.inferred_shapes)
    with pytest.raises(KeyboardInterrupt):
        gmb.predict(scene, tmp_path / "map.tif", progress=interrupt_halfway)
    assert list(tmp_path.glob(".gmb-parts-*/*/*.tif"))
    backend = install_stub_backend(monkeypatch, model_digest=model_digest)
    np.testing.assert_array_equal(read_raster(gmb.predict(scene, tmp_path / "map.tif").path), expected)
    assert (len(backend.inferred_shapes) < window_count) == is_resumed


def test_concurrent_write_to_same_output_is_rejected(scene, tmp_path, stub_backend):
    errors = []

    def start_second_prediction(stage, done, total):
        if stage == "Writing the map":
            with pytest.raises(OutputError, match="Another process") as caught:
                gmb.predict(scene, tmp_path / "map.tif")
            errors.append(caught)

    assert gmb.predict(scene, tmp_path / "map.tif", progress=start_second_prediction).path.exists()
    assert errors


def test_overwrite_is_explicit_and_never_replaces_input(cli, scene, tmp_path, clean_map):
    output = tmp_path / "map.tif"
    stale = tmp_path / "map.tif.aux.xml"
    for path in (output, stale):
        path.write_text("mine")
    cli("predict", scene, "-o", output, fails="--overwrite")
    cli("predict", tmp_path / "absent.tif", "-o", output, "--overwrite", fails="absent.tif")
    cli("predict", scene, "-o", scene, "--overwrite", fails="is an input")
    assert output.read_text() == "mine"
    cli("predict", scene, "-o", output, "--overwrite")
    np.testing.assert_array_equal(read_raster(output), clean_map)
    assert not stale.exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--stride=600", "gaps"),
        ("--window=250", "multiple of 4"),
        ("--precision=half", "float32"),
        ("--bands=red,green", "red, green and blue"),
        ("--model=greenspace", "greenspace-gmbformer"),
        ("--polygons=shapes.shp", ".gpkg"),
    ],
)
def test_invalid_option_error_names_the_remedy(cli, scene, tmp_path, option, message):
    cli("predict", scene, "-o", tmp_path / "map.tif", option, fails=message)


def test_polygons_are_merged_across_strips(scene, tmp_path, clean_map, monkeypatch):
    monkeypatch.setattr(polygons, "STRIP_ROWS", 37)
    gmb.predict(scene, tmp_path / "map.tif", polygons=tmp_path / "green.gpkg")
    meta, _, shapes, fields = pyogrio.raw.read(tmp_path / "green.gpkg")
    fields = dict(zip(meta["fields"], fields, strict=True))
    shapes = shapely.from_wkb(shapes)
    assert meta["crs"] == "EPSG:32631"
    assert shapely.is_valid(shapes).all()
    for value, name in ((1, "low vegetation"), (2, "tree")):
        regions = np.bincount(ndimage.label(clean_map == value)[0].ravel())[1:]
        is_class = fields["class"] == name
        np.testing.assert_allclose(np.sort(shapely.area(shapes[is_class])), np.sort(regions) / 4)
        np.testing.assert_allclose(np.sort(fields["area_m2"][is_class]), np.sort(regions) / 4, rtol=1e-3)


@pytest.mark.slow
def test_background_only_prediction_writes_empty_geopackage(scene, tmp_path):
    model = gmb.load_model()
    model.decoder.classify.bias.data[0] = 1000
    gmb.predict(scene, tmp_path / "map.tif", model=model, polygons=tmp_path / "green.gpkg")
    assert pyogrio.read_info(tmp_path / "green.gpkg")["features"] == 0


def test_cached_model_predicts_without_importing_torch(scene, tmp_path, clean_map):
    script = "import gmb, sys; gmb.predict(*sys.argv[1:3], device=sys.argv[3]); print('torch' in sys.modules)"
    result = run_script(script, scene, tmp_path / "map.tif", "cpu" if torch.cuda.is_available() else "auto")
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == "False"
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), clean_map)


@pytest.mark.slow
def test_corrupt_model_cache_is_rebuilt(scene, tmp_path, clean_map, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path / "cache"))
    gmb.predict(scene, tmp_path / "first.tif")
    for pattern in ("*.blob", "graph.bin"):
        for path in (tmp_path / "cache").rglob(pattern):
            with path.open("r+b") as file:  # the size is unchanged, so OpenVINO would load it
                file.seek(path.stat().st_size // 2)
                file.write(b"\x3f" * 2**20)
    np.testing.assert_array_equal(read_raster(gmb.predict(scene, tmp_path / "second.tif").path), clean_map)


@pytest.mark.slow
def test_scene_larger_than_memory_is_streamed(tmp_path):
    """The mosaic has a billion pixels, nearly all of them nodata, which would take 3 GB in memory."""
    first_tile = write_raster(tmp_path / "first.tif", make_image())
    last_tile = write_raster(tmp_path / "last.tif", make_image(), **make_offset_profile(32000, 32000))
    open_backend().create_session((544, 544), 2)
    script = "import gmb, sys; gmb.predict(sys.argv[1:3], sys.argv[3]); print(open('/proc/self/status').read())"
    result = run_script(script, first_tile, last_tile, tmp_path / "map.tif")
    assert result.returncode == 0, result.stderr
    peak_kilobytes = int(result.stdout.split("VmHWM:")[1].split()[0])
    assert peak_kilobytes < 700_000
    with rasterio.open(tmp_path / "map.tif") as dataset:
        assert dataset.read(1, window=((32000, 32256), (32000, 32256))).max() < 255
        assert dataset.read(1, window=((9000, 9100), (9000, 9100))).min() == 255


def test_previous_output_in_input_directory_is_ignored(cli, scene, tmp_path, clean_map):
    for _ in range(2):
        cli("predict", tmp_path, "-o", tmp_path / "map.tif", "--overwrite")
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), clean_map)
    cli("predict", tmp_path, "-o", scene, "--overwrite", fails="scene.tif is an input")


@pytest.mark.slow
def test_openvino_dtype_lookup_is_initialized_before_window_threads(tmp_path):
    """Two threads that make the first call of `Type.to_dtype` concurrently deadlock."""
    script = """
import os, sys, threading
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import gmb, openvino
to_dtype = openvino.Type.to_dtype
def record_thread(element_type):
    os.write(1, f"{threading.current_thread().name}\\n".encode())
    return to_dtype(element_type)
openvino.Type.to_dtype = record_thread
sys.setswitchinterval(1e-6)
gmb.predict(*sys.argv[1:], window=64, device="cpu")
"""
    scene = write_raster(tmp_path / "scene.tif", make_image(128, 128))
    gmb.predict(scene, tmp_path / "expected.tif", window=64, device="cpu")  # an export would make the first call
    result = run_script(script, scene, tmp_path / "map.tif")
    assert result.returncode == 0, result.stderr
    first_thread, *later_threads = result.stdout.split()
    assert first_thread == "MainThread"
    assert "window_0" in later_threads
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), read_raster(tmp_path / "expected.tif"))
