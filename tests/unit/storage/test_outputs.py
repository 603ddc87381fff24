"""No command replaces its input or another command's output, and none leaves temporary files."""

import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import rasterio
import rasterio.shutil

import gmb
from gmb.cli import console
from gmb.errors import OutputError
from gmb.geo import block_writer
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.storage.atomic import write_text_atomically
from gmb.storage.outputs import check_not_inputs, reserve_outputs
from gmb.storage.temporary import create_temporary_directory
from tests.support.commands import GMB_COMMAND
from tests.support.factories import UTM_PROFILE, make_image, read_raster, wait_until, write_raster


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_image())


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_output_linked_to_input_is_rejected(scene, tmp_path, link):
    link(scene, tmp_path / "link.tif")
    with pytest.raises(OutputError, match="is an input"):
        check_not_inputs([tmp_path / "link.tif"], [scene])


def test_output_directory_containing_input_is_rejected(scene, tmp_path):
    with pytest.raises(OutputError, match="contains"):
        check_not_inputs([tmp_path], [scene])


@pytest.mark.parametrize(
    "options",
    [
        ("predict", "-o", "scene.tif"),
        ("predict", "-o", "map.tif", "--probabilities", "scene.tif"),
        ("predict", "-o", "map.tif", "--confidence", "scene.tif"),
        ("overview", "-o", "scene.tif"),
    ],
)
def test_source_of_nested_vrt_is_never_replaced(cli, scene, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    rasterio.shutil.copy(scene, "inner.vrt", driver="VRT")
    (tmp_path / "outer.vrt").write_text((tmp_path / "inner.vrt").read_text().replace("scene.tif", "inner.vrt"))
    original = scene.read_bytes()
    cli(options[0], "outer.vrt", *options[1:], "--overwrite", fails="is an input")
    assert scene.read_bytes() == original


def test_two_predictions_cannot_share_polygons(scene, tmp_path):
    polygons = tmp_path / "green.gpkg"
    with reserve_outputs([polygons], [], overwrite=False), pytest.raises(OutputError, match="Another process"):
        gmb.predict(scene, tmp_path / "map.tif", polygons=polygons)
    assert list_names(tmp_path) == ["scene.tif"]


def kill_between_outputs(first, second):
    code = """
import os, sys
from pathlib import Path
from gmb.storage.atomic import write_atomically, write_text_atomically
from gmb.storage.outputs import reserve_outputs
first, second = map(Path, sys.argv[1:])
with reserve_outputs([first, second], [], overwrite=False):
    write_text_atomically(first, "interrupted")
    with write_atomically(second) as temporary_path:
        temporary_path.touch()
        os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code, first, second], check=True)


def test_killed_command_can_be_repeated_and_leaves_nothing(tmp_path):
    outputs = tmp_path / "a.csv", tmp_path / "b.csv"
    kill_between_outputs(*outputs)
    with reserve_outputs(outputs, [], overwrite=False):
        for path in outputs:
            write_text_atomically(path, "finished")
    assert list_names(tmp_path) == ["a.csv", "b.csv"]
    with pytest.raises(OutputError, match="already exists"), reserve_outputs(outputs, [], overwrite=False):
        pass


def test_output_edited_after_kill_is_not_replaced(tmp_path):
    outputs = tmp_path / "a.csv", tmp_path / "b.csv"
    kill_between_outputs(*outputs)
    outputs[0].write_text("edited by the user")
    with pytest.raises(OutputError, match="already exists"), reserve_outputs(outputs, [], overwrite=False):
        pass


def test_output_of_killed_command_is_not_replaced_by_another_command(tmp_path):
    kill_between_outputs(tmp_path / "a.csv", tmp_path / "b.csv")
    outputs = tmp_path / "a.csv", tmp_path / "c.csv"
    with pytest.raises(OutputError, match="already exists"), reserve_outputs(outputs, [], overwrite=False):
        pass


def test_predict_resumes_after_interruption_between_outputs(scene, tmp_path, monkeypatch, clean_map):
    options = {"polygons": tmp_path / "green.gpkg", "confidence": tmp_path / "confidence.tif"}
    write_cog = block_writer.BlockWriter.write_cog

    def interrupt_before_map(self, blocks, area, grid, output):
        if output.path.name == "map.tif":
            raise KeyboardInterrupt
        write_cog(self, blocks, area, grid, output)

    with monkeypatch.context() as patch:
        patch.setattr(block_writer.BlockWriter, "write_cog", interrupt_before_map)
        with pytest.raises(KeyboardInterrupt):
            gmb.predict(scene, tmp_path / "map.tif", **options)
    assert options["confidence"].exists()
    np.testing.assert_array_equal(read_raster(gmb.predict(scene, tmp_path / "map.tif", **options).path), clean_map)
    assert list_names(tmp_path) == ["confidence.tif", "green.gpkg", "map.tif", "scene.tif"]


@pytest.mark.parametrize("name", ["a.tif.msk", "a.tif.ovr", "a.tif.aux.xml", "a.gpkg-wal"])
def test_atomic_write_removes_stale_sidecar(tmp_path, name):
    (tmp_path / name).touch()
    output_name = "a.gpkg" if "gpkg" in name else "a.tif"
    write_text_atomically(tmp_path / output_name, "new")
    assert list_names(tmp_path) == [output_name]


def test_temporary_directory_of_killed_process_is_removed_and_live_one_remains(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    code = "import os\nfrom gmb.storage.temporary import *\nwith create_temporary_directory(): os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    (stale_directory,) = tmp_path.iterdir()
    os.utime(stale_directory, (0, 0))
    with create_temporary_directory() as live:
        assert not stale_directory.exists()
        os.utime(live.parent, (0, 0))
        with create_temporary_directory():
            assert live.is_dir()
    assert list_names(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_gives_conventional_exit_status_and_releases_output(tmp_path, signal_number):
    scene = write_raster(tmp_path / "scene.tif", make_image(1024, 1024))
    command = [*GMB_COMMAND, "predict", scene, "-o", tmp_path / "map.tif", "--window=256", "--stride=8"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(lambda: list(tmp_path.glob(".gmb-parts-*/lock")))
        process.send_signal(signal_number)
    assert process.returncode == 128 + signal_number
    assert list(tmp_path.glob(".gmb-*.lock")) == []


@pytest.mark.parametrize(
    "options",
    [("predict", "a.tif", "-o", "a", "-o", "b"), ("area", "a.tif", "--zones=a", "--zones=b")],
)
def test_repeated_single_value_option_is_rejected(cli, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        cli(*options)
    assert "given both a and b" in capsys.readouterr().err


def test_redirected_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(console, "_BAR_DELAY_SECONDS", -1)
    monkeypatch.setattr(console, "_progress_bar", console._ProgressBar())
    with console.open_console() as progress:
        progress("Mapping", 1, 4)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(console, "_LOG_INTERVAL_SECONDS", -1)
        progress("Mapping", 1, 4)
    assert capsys.readouterr().err == "Mapping: 25%\n"


@pytest.mark.parametrize("max_empty_pixels", [0, 10**9])
def test_overviews_hold_every_second_pixel(tmp_path, monkeypatch, max_empty_pixels):
    monkeypatch.setattr(block_writer, "_MAX_EMPTY_PIXELS", max_empty_pixels)
    grid = RasterGrid(1501, 4099, UTM_PROFILE["transform"], rasterio.CRS.from_string(UTM_PROFILE["crs"]))
    block = PixelBounds(1024, 2000, 1501, 4099)
    expected = np.full(grid.pixel_bounds.shape, 255, np.uint8)
    expected[block.to_slices(grid.pixel_bounds)] = np.random.default_rng(0).integers(3, size=block.shape)
    with block_writer.open_block_writer(tmp_path / "map.tif", "job") as writer:
        writer.save_block(block, block_writer.encode_block(expected[None, *block.to_slices(grid.pixel_bounds)]))
        writer.write_cog(
            [block], grid.pixel_bounds, grid, block_writer.OutputSpec(tmp_path / "map.tif", {0: "class"}, nodata=255)
        )
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), expected)
    for level, step in enumerate((2, 4, 8, 16)):
        with rasterio.open(tmp_path / "map.tif", OVERVIEW_LEVEL=level) as overview:
            np.testing.assert_array_equal(overview.read(1), expected[::step, ::step])


def test_small_area_of_source_past_size_limit_is_predicted(cli, scene, tmp_path):
    rasterio.shutil.copy(scene, tmp_path / "world.vrt", driver="VRT")
    text = (tmp_path / "world.vrt").read_text()
    text = text.replace('rasterXSize="256" rasterYSize="256"', 'rasterXSize="500000" rasterYSize="500000"')
    (tmp_path / "world.vrt").write_text(text)
    cli("predict", tmp_path / "world.vrt", "-o", tmp_path / "map.tif", fails="the limit is")
    cli("predict", tmp_path / "world.vrt", "-o", tmp_path / "map.tif", "--area", 0, 0, 400, 400)
    assert np.count_nonzero(read_raster(tmp_path / "map.tif") != 255) == 256 * 256
