"""`gmb area` on class rasters in any encoding, against pixel counts of the arrays that were written."""

import json

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from pyproj import CRS

import gmb
from gmb.classes import BINARY_CLASSES, VEGETATION_CLASSES, build_class_palette
from gmb.errors import GmbError
from tests.support.area_factories import (
    AREA_SCALE,
    add_gmb_tags,
    make_striped_map,
    write_vrt,
)
from tests.support.factories import NO_GEOREFERENCE, UTM_PROFILE, make_offset_profile, read_raster, write_raster

PIXEL_HECTARES = 0.25e-4 * AREA_SCALE


def measure_hectares(path, **settings):
    return [record["hectares"] for record in gmb.measure_areas(path, **settings).records()]


def copy_as_vrt(path):
    rasterio.shutil.copy(path, vrt_path := path.with_name(f"{path.name}.vrt"), driver="VRT")
    return vrt_path


def fill_nodata(values, valid, fill_value, dtype):
    return np.where(valid, values.astype(dtype), np.array(fill_value, dtype))


ENCODINGS = {
    "nodata 255": lambda path, values, valid: write_raster(path, fill_nodata(values, valid, 255, "uint8"), nodata=255),
    "nodata 7": lambda path, values, valid: write_raster(path, fill_nodata(values, valid, 7, "uint8"), nodata=7),
    "int8": lambda path, values, valid: write_raster(path, fill_nodata(values, valid, -128, "int8"), nodata=-128),
    "int16": lambda path, values, valid: write_raster(path, fill_nodata(values, valid, -9999, "int16"), nodata=-9999),
    "uint32": lambda path, values, valid: write_raster(
        path, fill_nodata(values, valid, 2**32 - 1, "uint32"), nodata=2**32 - 1
    ),
    "NaN": lambda path, values, valid: write_raster(path, fill_nodata(values, valid, np.nan, "float32")),
    "float64": lambda path, values, valid: write_raster(
        path, fill_nodata(values, valid, -1e300, "float64"), nodata=-1e300
    ),
    "mask band": lambda path, values, valid: write_raster(path, values * valid, mask=valid),
    "mask band and nodata": lambda path, values, valid: write_raster(path, values, mask=valid, nodata=255),
    "alpha": lambda path, values, valid: write_raster(path, np.stack([values, valid * np.uint8(255)]), alpha="yes"),
    "RGBA": lambda path, values, valid: write_raster(
        path,
        np.moveaxis(build_class_palette(VEGETATION_CLASSES)[np.where(valid, values, 255)], 2, 0),
        photometric="rgb",
        alpha="yes",
    ),
    "small tiles": lambda path, values, valid: write_raster(
        path, values, mask=valid, tiled=True, blockxsize=16, blockysize=32, compress="lzw"
    ),
}


@pytest.mark.parametrize("is_from_gmb", [pytest.param(False, marks=pytest.mark.slow), True], ids=["foreign", "gmb"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_hectares_are_invariant_under_reencoding(tmp_path, encoding, is_from_gmb):
    for seed in range(2):
        rng = np.random.default_rng(seed)
        shape = rng.integers(5, 40), rng.integers(900, 1300)
        values = rng.choice(3, shape, p=rng.dirichlet([5, 5, 5])).astype(np.uint8)
        valid = rng.random(shape) < rng.uniform(0.3, 0.9)
        expected = pytest.approx(np.bincount(values[valid]) * PIXEL_HECTARES, rel=1e-4)
        path = ENCODINGS[encoding](tmp_path / f"{seed}.tif", values, valid)
        if is_from_gmb:
            add_gmb_tags(path)
        assert measure_hectares(path) == expected
        assert measure_hectares(copy_as_vrt(path)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_hectares_are_invariant_under_tiling_with_gaps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 3, (60, 90), np.uint8)
    corners = rng.permutation([(top, left) for top in (0, 30) for left in (0, 30, 60)])[:4].tolist()
    tiles = {}
    for top, left in corners:
        tile = write_raster(
            tmp_path / f"{top}-{left}.tif", values[top : top + 30, left : left + 30], **make_offset_profile(top, left)
        )
        tiles[tile] = top, left, 30, 30
    expected = np.bincount(np.ravel([read_raster(tile) for tile in tiles])) * PIXEL_HECTARES
    assert measure_hectares(write_vrt(tmp_path / "map.vrt", values.shape, tiles)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_from_gmb", [False, True], ids=["foreign", "gmb"])
def test_undeclared_255_is_vegetation_in_binary_raster(tmp_path, is_from_gmb):
    path = write_raster(tmp_path / "map.tif", (make_striped_map() > 0) * np.uint8(255))
    if is_from_gmb:
        add_gmb_tags(path, BINARY_CLASSES, {"pixels per class": [4800, 9600]})
    assert measure_hectares(path) == pytest.approx(np.array([4800, 9600]) * PIXEL_HECTARES, rel=1e-4)


def test_declared_255_is_nodata_in_binary_raster(tmp_path):
    path = write_raster(tmp_path / "map.tif", (make_striped_map() > 0) * np.uint8(255), nodata=255)
    assert measure_hectares(path) == pytest.approx([4800 * PIXEL_HECTARES, 0], rel=1e-4)


def test_nodata_zero_is_not_counted(tmp_path):
    path = write_raster(tmp_path / "map.tif", make_striped_map(), nodata=0)
    assert measure_hectares(path, labels="other=1,tree=2") == pytest.approx([4800 * PIXEL_HECTARES] * 2, rel=1e-4)
    assert measure_hectares(add_gmb_tags(path)) == pytest.approx([0, *[4800 * PIXEL_HECTARES] * 2], rel=1e-4)


def test_reference_of_0_and_255_with_mask_band_labels_valid_points(tmp_path):
    values = (make_striped_map() > 0).astype(np.uint8)
    valid = np.tile(np.arange(120) >= 6, (120, 1))
    reference = write_raster(tmp_path / "reference.tif", values * valid * np.uint8(255), mask=valid)
    sample = gmb.measure_areas(write_raster(tmp_path / "map.tif", values), reference=reference).reference_sample
    assert list(sample.labels) == [point.predicted_class if point.column >= 6 else None for point in sample.points]


def test_png_with_world_file_and_prj_has_hectares(tmp_path):
    path = write_raster(tmp_path / "map.png", make_striped_map(), driver="PNG", **NO_GEOREFERENCE)
    (tmp_path / "map.pgw").write_text("0.5\n0\n0\n-0.5\n593000.25\n5746999.75\n")
    (tmp_path / "map.prj").write_text(CRS(UTM_PROFILE["crs"]).to_wkt("WKT1_ESRI"))
    assert measure_hectares(path) == pytest.approx([4800 * PIXEL_HECTARES] * 3, rel=1e-4)


def test_vrt_of_gmb_maps_keeps_their_classes(tmp_path):
    tile = add_gmb_tags(write_raster(tmp_path / "a.tif", make_striped_map() % 2, nodata=255), ("background", "water"))
    report = gmb.measure_areas(write_vrt(tmp_path / "map.vrt", (120, 120), {tile: (0, 0, 120, 120)}))
    assert [row["class"] for row in report.build_summary_table().rows] == ["background", "water"]


def test_vrt_of_maps_with_different_classes_is_rejected(tmp_path):
    tiles = {
        add_gmb_tags(write_raster(tmp_path / "a.tif", make_striped_map() % 2), BINARY_CLASSES): (0, 0, 120, 120),
        add_gmb_tags(write_raster(tmp_path / "b.tif", make_striped_map())): (120, 0, 120, 120),
    }
    with pytest.raises(GmbError, match="different classes"):
        gmb.measure_areas(write_vrt(tmp_path / "map.vrt", (240, 120), tiles))


def test_confidence_raster_is_rejected_behind_vrt_and_as_reference(tmp_path, cli):
    confidence = add_gmb_tags(
        write_raster(tmp_path / "confidence.tif", make_striped_map(), band_names=["confidence (%)"], nodata=255)
    )
    cli("area", write_vrt(tmp_path / "map.vrt", (120, 120), {confidence: (0, 0, 120, 120)}), fails="confidence (%)")
    cli(
        "area",
        write_raster(tmp_path / "map.tif", make_striped_map()),
        "--reference",
        confidence,
        fails="confidence (%)",
    )


@pytest.mark.parametrize("nodata", [255, None])
def test_gmb_map_with_unknown_value_is_rejected_until_labelled(tmp_path, cli, nodata):
    path = add_gmb_tags(write_raster(tmp_path / "map.tif", make_striped_map() * 40, nodata=nodata))
    cli("area", path, fails=["holds the value", "--labels"])
    hectares = measure_hectares(path, labels="background=0,tree=40+80")
    assert hectares == pytest.approx(np.array([4800, 9600]) * PIXEL_HECTARES, rel=1e-4)


def write_map_with_recorded_counts(path, values, original, **profile):
    write_raster(path, values, **profile)
    return add_gmb_tags(path, tag_values={"pixels per class": np.bincount(original.ravel()).tolist()})


@pytest.mark.parametrize("nodata", [255, None])
def test_gmb_map_with_permuted_values_is_rejected_until_labelled(tmp_path, cli, nodata):
    original = np.tile(np.repeat(np.uint8([0, 1, 2]), [600, 400, 100]), (8, 1))
    path = write_map_with_recorded_counts(tmp_path / "map.tif", 2 - original, original, nodata=nodata)
    other_path = write_raster(tmp_path / "other.tif", original)
    cli("area", path, fails=["permuted", "--labels"])
    cli("area", path, "--least-patch=5", fails="permuted")
    cli("area", other_path, "--earlier", path, fails="permuted")
    cli("area", other_path, "--reference", path, fails=["permuted", "--reference-labels"])
    hectares = measure_hectares(path, labels="background=2,lawn=1,tree=0")
    assert hectares == pytest.approx(np.array([4800, 3200, 800]) * PIXEL_HECTARES, rel=1e-4)


def test_gmb_map_with_edited_pixels_is_measured(tmp_path):
    original = np.tile(np.repeat(np.uint8([0, 1, 2]), [600, 400, 100]), (8, 1))
    edited = original.copy()
    edited[:, :550] = 2
    path = write_map_with_recorded_counts(tmp_path / "map.tif", edited, original, nodata=255)
    assert measure_hectares(path) == pytest.approx(np.array([400, 3200, 5200]) * PIXEL_HECTARES, rel=1e-4)


def test_recorded_pixel_size_is_not_applied_to_resized_map(tmp_path):
    tag_values = {"area": [0, 0, 120, 120], "settings": {"pixel_size": 2}}
    original = add_gmb_tags(
        write_raster(tmp_path / "a.tif", make_striped_map(), nodata=255, **NO_GEOREFERENCE), tag_values=tag_values
    )
    resized = add_gmb_tags(
        write_raster(tmp_path / "b.tif", make_striped_map(60, 60), nodata=255, **NO_GEOREFERENCE), tag_values=tag_values
    )
    assert measure_hectares(original) == pytest.approx([1.92] * 3)
    assert measure_hectares(original, least_patch=10) == pytest.approx([1.92] * 3)
    assert measure_hectares(resized) == [None] * 3


@pytest.mark.parametrize(
    ("labels", "vegetation", "expected_fraction"),
    [
        ("built,herbaceous,tree", None, 2 / 3),
        ("bare or no vegetation,grass,tree", "grass,tree", 2 / 3),
        ("background,Wiese,tree", "wiese+tree", 2 / 3),
        ("greenhouse,Low_Vegetation,water", None, 1 / 3),
    ],
)
def test_vegetation_is_sum_of_known_or_named_classes(tmp_path, labels, vegetation, expected_fraction):
    report = gmb.measure_areas(
        write_raster(tmp_path / "map.tif", make_striped_map()), labels=labels, vegetation=vegetation
    )
    assert report.records()[0]["vegetation_share"] == pytest.approx(expected_fraction)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("bare or no vegetation,grass,tree", "--vegetation"),
        ("background,green roof,tree", "--vegetation"),
        ("background,artificial grass,tree", "--vegetation"),
        ("background=0,tree=1,2", "--labels"),
        ("tree:2,lawn:1,background:0", "--labels"),
    ],
)
def test_ambiguous_legend_is_rejected(tmp_path, cli, labels, message):
    cli("area", write_raster(tmp_path / "map.tif", make_striped_map()), "--labels", labels, fails=message)


def test_vegetation_none_gives_classes_only(tmp_path):
    report = gmb.measure_areas(
        write_raster(tmp_path / "map.tif", make_striped_map()), labels="a,b,tree", vegetation="none"
    )
    assert [row["class"] for row in report.build_summary_table().rows] == ["a", "b", "tree"]


@pytest.mark.parametrize("labels", ["background,water", "tree:1,background:0"])
def test_reference_with_other_classes_is_rejected(tmp_path, cli, labels):
    path = write_raster(tmp_path / "map.tif", make_striped_map() % 2)
    cli("area", path, "--reference", path, "--reference-labels", labels, fails="--reference-labels")


def test_counted_geotiff_of_vrt_is_self_contained(tmp_path, cli):
    tile = write_raster(tmp_path / "tile.tif", make_striped_map() + 10)
    path = write_vrt(tmp_path / "map.vrt", (130, 120), {tile: (0, 0, 120, 120)})
    cli("area", path, "--labels=background=10,lawn=11,tree=12", "-o", tmp_path / "counted.tif")
    tile.unlink()
    assert np.array_equal(
        read_raster(tmp_path / "counted.tif"), np.pad(make_striped_map(), ((0, 10), (0, 0)), constant_values=255)
    )
    records = json.loads(cli("area", tmp_path / "counted.tif", "--json").out)
    assert [record["class"] for record in records] == ["background", "lawn", "tree"]


def test_reference_and_earlier_map_are_found_across_antimeridian(tmp_path):
    values = np.ascontiguousarray(make_striped_map().T)
    east, west = (
        write_raster(
            tmp_path / f"{x}.tif", values, crs="EPSG:4326", transform=Affine(1e-5, 0, x - 6e-4, 0, -1e-5, -16.8)
        )
        for x in (180, -180)
    )
    sample = gmb.measure_areas(east, reference=west).reference_sample
    assert list(sample.labels) == [point.predicted_class for point in sample.points]
    assert sum(measure_hectares(east, earlier=west)) == pytest.approx(sum(measure_hectares(east)))
