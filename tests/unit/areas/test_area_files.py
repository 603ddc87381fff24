"""`gmb area` protects its inputs, follows them in its cache, and takes paths as users type them."""

import json
import os

import geopandas
import numpy as np
import pytest
import shapely

import gmb
from gmb.areas import zonal_statistics
from gmb.areas.config import AreaConfig
from gmb.storage.outputs import reserve_outputs
from tests.support.area_factories import (
    add_gmb_tags,
    make_striped_map,
    write_vrt,
    write_zones,
)
from tests.support.factories import write_raster


@pytest.fixture
def map_path(tmp_path):
    return write_raster(tmp_path / "map.tif", make_striped_map())


def measure_fractions(path, **settings):
    return [record["share"] for record in gmb.measure_areas(path, **settings).records()]


def write_nested_vrt(source):
    inner = write_vrt(source.with_name("inner.vrt"), (120, 120), {source: (0, 0, 120, 120)})
    return write_vrt(source.with_name("outer.vrt"), (120, 120), {inner: (0, 0, 120, 120)})


@pytest.mark.parametrize("role", ["map", "--earlier", "--reference", "--earlier-reference"])
def test_output_never_replaces_source_of_nested_vrt(tmp_path, map_path, cli, role):
    source = write_raster(tmp_path / "source.tif", make_striped_map())
    original = source.read_bytes()
    inputs = dict.fromkeys(["map", "--earlier", "--reference", "--earlier-reference"], map_path)
    inputs[role] = write_nested_vrt(source)
    options = [f"{name}={path}" for name, path in inputs.items() if name != "map"]
    cli("area", inputs["map"], *options, "-o", source, "--overwrite", fails="is an input")
    assert source.read_bytes() == original


def test_output_never_replaces_exclusion_or_check(tmp_path, map_path, cli):
    first, second = (write_zones(tmp_path / name, [shapely.box(0, 0, 9, 9)]) for name in ("a.gpkg", "b.gpkg"))
    cli("area", map_path, "--exclude", first, "--exclude", second, "-o", first, "--overwrite", fails="is an input")
    gmb.measure_areas(map_path, reference=map_path).reference_sample.to_file(check_path := tmp_path / "points.md")
    cli("area", map_path, "--check", check_path, "-o", check_path, "--overwrite", fails="is an input")


def test_output_is_rejected_while_locked(tmp_path, map_path, cli):
    with reserve_outputs([tmp_path / "a.csv"], [], overwrite=False):
        cli("area", map_path, "-o", tmp_path / "a.csv", fails="Another process")


def test_work_directory_keeps_user_files(tmp_path, map_path, cli):
    paths = [tmp_path / name for name in ("tally-mine.npz", "cover-mine.tif", ".draft-notes.txt", "index.vrt")]
    for path in paths:
        path.write_text("mine")
    cli("area", map_path, "--work", tmp_path, "--least-patch=5", "--earlier", map_path)
    assert [path.read_text() for path in paths] == ["mine"] * 4
    cli("area", map_path, "--work", paths[0], fails="takes a directory")


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize("pattern", ["tally-*.npz", "cover-*.tif"])
def test_truncated_cache_file_is_recomputed(tmp_path, map_path, pattern, retained_fraction):
    settings = {"work": tmp_path / "work", "least_patch": 5, "reference": map_path}
    gmb.measure_areas(map_path, **settings)
    (path,) = settings["work"].glob(pattern)
    os.truncate(path, int(path.stat().st_size * retained_fraction))
    assert measure_fractions(map_path, **settings) == pytest.approx([1 / 3] * 3)


def test_cache_is_reused_while_inputs_are_unchanged(tmp_path, map_path, monkeypatch):
    settings = {"work": tmp_path / "work", "zones": write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 9, 9)])}
    expected = measure_fractions(map_path, **settings)
    monkeypatch.setattr(zonal_statistics, "compute_class_area_sums", None)
    assert measure_fractions(map_path, **settings) == expected


@pytest.mark.parametrize("least_patch", [0, 5])
def test_cache_follows_source_of_nested_vrt(tmp_path, map_path, least_patch):
    path = write_nested_vrt(map_path)
    settings = {"work": tmp_path / "work", "least_patch": least_patch}
    gmb.measure_areas(path, **settings)
    write_raster(map_path, np.maximum(make_striped_map(), 1))
    assert measure_fractions(path, **settings) == pytest.approx([0, 2 / 3, 1 / 3])


def test_cache_follows_nodata_in_sidecar(tmp_path, map_path):
    gmb.measure_areas(add_gmb_tags(map_path), work=tmp_path / "work")
    band = "<PAMRasterBand band='1'><NoDataValue>1</NoDataValue></PAMRasterBand>"
    (tmp_path / "map.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert measure_fractions(map_path, work=tmp_path / "work") == pytest.approx([0.5, 0, 0.5])


def test_every_exclusion_is_applied(tmp_path, map_path, cli):
    paths = [write_zones(tmp_path / f"{top}.gpkg", [shapely.box(0, top, 120, top + 20)], 32631) for top in (0, 40)]
    expected = pytest.approx([0.25, 0.25, 0.5])
    assert measure_fractions(map_path, exclude=paths) == expected
    records = json.loads(cli("area", map_path, *AreaConfig(exclude=paths).to_cli_args(), "--json").out)
    assert [record["share"] for record in records] == expected


def test_every_layer_of_one_exclusion_is_applied(tmp_path, map_path, cli):
    path = write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 120, 20)], 32631)
    second = write_zones(tmp_path / "b.gpkg", [shapely.box(0, 40, 120, 60)], 32631)
    geopandas.read_file(second).to_file(path, layer="b")
    assert measure_fractions(map_path, exclude=str(path), exclude_layer=["a", "b"]) == pytest.approx([0.25, 0.25, 0.5])
    cli("area", map_path, "--exclude", path, "--exclude", second, "--exclude-layer=a", fails="once for each")


@pytest.mark.parametrize("text", ['{"type": "FeatureCollection"}', "[1, 2]", '{"format": 1}', "null", '{"of', ""])
def test_other_json_is_rejected_as_check(tmp_path, map_path, cli, text):
    (tmp_path / "check.json").write_text(text)
    cli("area", map_path, "--check", tmp_path / "check.json", fails="not a point check")


def test_home_directory_is_expanded_and_single_output_is_accepted(tmp_path, map_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_zones(tmp_path / "a.gpkg", [shapely.box(0, 0, 90, 90)])
    write_zones(tmp_path / "b.gpkg", [shapely.box(0, 0, 9, 9)])
    gmb.measure_areas(
        "~/map.tif", "~/t.csv", work="~/work", zones="~/a.gpkg", exclude="~/b.gpkg", reference="~/map.tif"
    )
    assert (tmp_path / "t.csv").is_file()
    assert (tmp_path / "work").is_dir()
