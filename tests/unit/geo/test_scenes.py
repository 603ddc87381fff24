"""Each raster gives the expected prediction, or an error that names the cause."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.control import GroundControlPoint

import gmb
from gmb.config import ReaderConfig
from gmb.geo.scene import Scene
from gmb.inference.prediction_raster import PredictionRaster
from tests.support.factories import NO_GEOREFERENCE, make_image, make_offset_profile, read_raster, write_raster
from tests.support.scene_cases import FOOTPRINT_MASK, RGB_BAND_NAMES, SCENE_CASES, add_collar

FAST_CASE_NAMES = {
    "write_bgr_with_descriptions",
    "write_12_bit_values",
    "write_nodata_as_mask",
    "write_black_collar_with_shadow",
    "write_nir_tagged_as_alpha",
    "write_crs_in_degrees",
    "write_finer_than_model_range",
    "write_above_max_pixel_size",
    "write_overlapping_files",
    "write_four_untagged_16_bit_bands",
    "write_truncated_tiff",
    "write_truncated_jpeg",
    "write_non_raster_file",
}


def read_full_extent(scene):
    return scene.read_image(scene.grid.pixel_bounds)


@pytest.mark.parametrize(
    "name", [name if name in FAST_CASE_NAMES else pytest.param(name, marks=pytest.mark.slow) for name in SCENE_CASES]
)
def test_scene_case_gives_expected_result(name, cli, tmp_path, clean_map):
    expected = SCENE_CASES[name](tmp_path)
    output = tmp_path / "out" / "map.tif"
    cli("predict", expected.path, "-o", output, fails=expected.error_substrings)
    if expected.error_substrings:
        assert not list(output.parent.glob("*"))
        return
    prediction = PredictionRaster.from_file(output)
    expected.assert_matches(read_raster(output), prediction.account(), clean_map)
    assert prediction.grid == Scene(expected.path).grid


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("all-nodata", "only nodata"),
        ("byte", "red, green and blue"),
        ("rotated", "red, green and blue"),
        *((name, "--no-resample") for name in ("rgb1", "rgb2", "alpha", "RGBA.uint16")),
    ],
)
def test_unsupported_real_raster_error_names_cause(shared, cli, tmp_path, name, message):
    cli("predict", shared / f"data/rasters/{name}.tif", "-o", tmp_path / "map.tif", fails=(name, message))


@pytest.mark.parametrize("name", ["RGBA.uint16", "alpha", "cog_rgb_mask", "cog_rgba"])
@pytest.mark.slow
def test_real_mask_is_nodata_in_prediction(shared, tmp_path, name):
    path = shared / f"data/rasters/{name}.tif"
    with rasterio.open(path) as file:
        valid = (file.read(4) if file.count == 4 else file.dataset_mask()) > 127
    gmb.predict(path, tmp_path / "map.tif", resample=False)
    assert 0 < valid.mean() < 1
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif") != 255, valid)


@pytest.mark.parametrize("name", ["naip_nir_tagged_alpha", "image_webp"])
@pytest.mark.slow
def test_real_raster_without_mask_has_no_nodata(shared, tmp_path, name):
    gmb.predict(shared / f"data/rasters/{name}.tif", tmp_path / "map.tif", resample=False)
    assert read_raster(tmp_path / "map.tif").max() < 255


@pytest.mark.slow
def test_adjacent_real_rasters_form_one_mosaic(shared, tmp_path):
    paths = [shared / f"data/rasters/rgb{number}.tif" for number in (1, 2)]
    gmb.predict(paths, tmp_path / "map.tif", resample=False)
    assert read_raster(tmp_path / "map.tif").shape == (400, 791)  # 400 and 392 columns, one of them shared


def test_bands_option_sets_band_order(cli, tmp_path, clean_map):
    path = write_raster(tmp_path / "a.tif", make_image(band_count=4)[[2, 1, 0, 3]] * np.uint16(257))
    cli("predict", path, "-o", tmp_path / "map.tif", "--bands", "Blue, Green, Red, NIR")
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), clean_map)


def test_mosaic_has_one_radiometric_scale(tmp_path):
    bright = make_image() * np.uint16(16)
    dark = make_image() * np.uint16(2)
    scene = Scene(
        [
            write_raster(tmp_path / "a.tif", bright, band_names=RGB_BAND_NAMES),
            write_raster(tmp_path / "b.tif", dark, band_names=RGB_BAND_NAMES, **make_offset_profile(256)),
        ]
    )
    rgb = read_full_extent(scene).rgb[..., 1]
    stored = np.vstack([bright[1], dark[1]])
    assert all(len(np.unique(rgb[stored == value])) == 1 for value in np.intersect1d(bright[1], dark[1]))
    assert rgb[:256].mean() > 2 * rgb[256:].mean()


def test_forest_in_raw_radiance_stays_dark_green(tmp_path):
    forest = np.random.default_rng(0).normal([[[60]], [[110]], [[50]]], 5, (3, 64, 64)).astype(np.uint16)
    scene = Scene(write_raster(tmp_path / "a.tif", forest * 3, band_names=RGB_BAND_NAMES))
    red, green, blue = read_full_extent(scene).rgb.mean(axis=(0, 1))
    assert blue < red
    assert red < 0.85 * green
    assert 0.85 * green < 128


def test_nodata_does_not_affect_radiometric_scale(tmp_path):
    values = make_image() * np.uint16(8)
    masked = Scene(write_raster(tmp_path / "a.tif", add_collar(65535, values), band_names=RGB_BAND_NAMES, nodata=65535))
    plain = Scene(write_raster(tmp_path / "b.tif", values, band_names=RGB_BAND_NAMES))
    np.testing.assert_array_equal(
        read_full_extent(masked).rgb[FOOTPRINT_MASK], read_full_extent(plain).rgb[FOOTPRINT_MASK]
    )


@pytest.mark.slow
def test_masked_values_do_not_affect_prediction(tmp_path):
    for value in (0, 255):
        gmb.predict(
            write_raster(tmp_path / f"{value}.tif", add_collar(value), mask=FOOTPRINT_MASK),
            tmp_path / f"map{value}.tif",
        )
    np.testing.assert_array_equal(read_raster(tmp_path / "map0.tif"), read_raster(tmp_path / "map255.tif"))


def test_collar_is_valid_when_detection_is_disabled(tmp_path):
    assert read_full_extent(
        Scene(write_raster(tmp_path / "a.tif", add_collar(0)), ReaderConfig(collar=False))
    ).valid_mask.all()


@pytest.mark.parametrize(("northing", "inflation"), [(3588500, 1.35), (6872776, 2.69)], ids=["Chengdu", "Potsdam"])
def test_pixel_area_corrects_web_mercator_distortion(tmp_path, northing, inflation):
    path = write_raster(
        tmp_path / "a.tif", make_image(8, 8), crs="EPSG:3857", transform=Affine(1, 0, 0, 0, -1, northing)
    )
    assert 1 / Scene(path).compute_pixel_areas(np.zeros(1), np.zeros(1))[0] == pytest.approx(inflation, rel=0.006)


def test_pixel_area_without_georeference_requires_pixel_size(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_image(8, 8), **NO_GEOREFERENCE)
    indices = np.zeros(1)
    assert Scene(path).compute_pixel_areas(indices, indices) is None
    assert Scene(path, ReaderConfig(pixel_size=0.5)).compute_pixel_areas(indices, indices) == [0.25]


def test_mosaic_reprojects_file_with_different_crs(tmp_path):
    # The same zone with its false northing of the southern hemisphere.
    southern_profile = {
        "crs": "EPSG:32731",
        "transform": Affine.translation(0, 10**7) @ make_offset_profile(left=128)["transform"],
    }
    scene = Scene(
        [
            write_raster(tmp_path / "a.tif", make_image()[:, :, :128]),
            write_raster(tmp_path / "b.tif", make_image()[:, :, 128:], **southern_profile),
        ]
    )
    np.testing.assert_allclose(read_full_extent(scene).rgb, np.dstack(make_image()), atol=1)


def test_mosaic_of_distant_files_is_rejected(cli, tmp_path):
    paths = [
        write_raster(tmp_path / f"{offset}.tif", make_image(8, 8), **make_offset_profile(offset, -offset))
        for offset in (0, 600_000)
    ]
    cli("predict", *paths, "-o", tmp_path / "map.tif", fails="far apart")


@pytest.mark.parametrize("collar", [0, 255])
@pytest.mark.slow
def test_nir_is_not_alpha_when_collar_dominates_tile(tmp_path, collar):
    values = np.full((4, 2048, 2048), collar, np.uint8)
    values[:, :150] = make_image(150, 2048, band_count=4)
    scene = Scene(write_raster(tmp_path / "a.tif", values))
    assert scene.has_ndvi
    assert read_full_extent(scene).valid_mask.sum() == 150 * 2048


@pytest.mark.slow
def test_prj_sidecar_sets_crs(tmp_path):
    path = SCENE_CASES["write_png_with_world_file"](tmp_path).path
    path.with_suffix(".prj").write_text(rasterio.CRS.from_epsg(32631).to_wkt(version="WKT1_ESRI"))
    assert gmb.predict(path, tmp_path / "map.tif").grid.crs.to_epsg() == 32631


def test_control_points_are_accepted_only_if_affine(cli, tmp_path):
    corners = [
        GroundControlPoint(row, column, *(make_offset_profile()["transform"] @ (column, row)))
        for row in (0, 256)
        for column in (0, 256)
    ]
    prediction = gmb.predict(
        write_raster(tmp_path / "a.tif", make_image(), transform=None, gcps=corners), tmp_path / "map.tif"
    )
    assert prediction.grid.transform.almost_equals(make_offset_profile()["transform"])
    assert prediction.grid.crs.to_epsg() == 32631
    corners[0].x += 20
    cli(
        "predict",
        write_raster(tmp_path / "b.tif", make_image(), transform=None, gcps=corners),
        "-o",
        tmp_path / "b map.tif",
        fails="Warp it",
    )
