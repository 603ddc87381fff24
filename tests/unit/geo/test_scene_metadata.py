"""Pixel values, validity and geometry mean what the files declare."""

import importlib
import os
import tracemalloc

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import ExifTags, Image, ImageOps
from rasterio.rpc import RPC

import gmb
from gmb.config import ReaderConfig
from gmb.errors import BandOrderError, PixelSizeError, SceneError
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.workspace.workspace import SAMPLE_SCENE_PATH
from tests.support.factories import (
    NO_GEOREFERENCE,
    UTM_PROFILE,
    make_image,
    make_offset_profile,
    read_raster,
    write_raster,
)

RGB = ("red", "green", "blue")
LEFT_HALF = np.broadcast_to(np.arange(256) < 128, (256, 256))


def read_scene(source, **settings):
    with Scene(source, ReaderConfig(**settings)) as scene:
        return scene.read_image(scene.grid.pixel_bounds)


def get_fingerprint(source):
    with Scene(source) as scene:
        return scene.fingerprint


def create_reflectance(maximum=0.4):
    return maximum * (make_image() / 255) ** 2.2


def write_vrt(path, sources):
    """Write a 256 × 256 mosaic as gdalbuildvrt does. `sources` maps a file name to its size and its target box."""
    elements = [
        "".join(
            f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>{band}</SourceBand>'
            f'<SrcRect xOff="0" yOff="0" xSize="{width}" ySize="{height}"/>'
            f'<DstRect xOff="{box.left}" yOff="{box.top}" xSize="{box.shape[1]}" ySize="{box.shape[0]}"/>'
            "</SimpleSource>"
            for name, ((height, width), box) in sources.items()
        )
        for band in (1, 2, 3)
    ]
    bands = "".join(f'<VRTRasterBand dataType="Byte">{element}</VRTRasterBand>' for element in elements)
    transform = ",".join(map(str, UTM_PROFILE["transform"].to_gdal()))
    path.write_text(
        f'<VRTDataset rasterXSize="256" rasterYSize="256"><SRS>{UTM_PROFILE["crs"]}</SRS>'
        f"<GeoTransform>{transform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def write_coarse_tile(path, values, factor, left=0):
    return write_raster(
        path,
        values[:, ::factor, ::factor],
        transform=make_offset_profile(left=left)["transform"] @ Affine.scale(factor),
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_gap_in_vrt_is_nodata(tmp_path, is_nested):
    boxes = PixelBounds(0, 0, 256, 256).split_into_blocks(86, 86)
    sources = {f"{index}.tif": (box.shape, box) for index, box in enumerate(boxes) if index != 4}
    for name, (_, box) in sources.items():
        write_raster(
            tmp_path / name,
            make_image()[:, box.top : box.bottom, box.left : box.right],
            **make_offset_profile(box.top, box.left),
        )
    path = write_vrt(tmp_path / "inner.vrt", sources)
    if is_nested:
        path = write_vrt(tmp_path / "outer.vrt", {"inner.vrt": ((256, 256), PixelBounds(0, 0, 256, 256))})
    expected = np.ones((256, 256), bool)
    expected[86:172, 86:172] = False
    np.testing.assert_array_equal(read_scene(path).valid_mask, expected)


@pytest.mark.parametrize("remaining_fraction", [0, 0.1, 0.5, 0.95])
@pytest.mark.parametrize("is_in_vrt", [False, True])
def test_truncated_mask_sidecar_is_an_error(tmp_path, remaining_fraction, is_in_vrt):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_raster(tmp_path / "a.tif", make_image(), mask=LEFT_HALF)
    if is_in_vrt:
        rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")
        path = tmp_path / "a.vrt"
    mask_path = tmp_path / "a.tif.msk"
    os.truncate(mask_path, int(remaining_fraction * mask_path.stat().st_size))
    with pytest.raises(SceneError, match=r"a\.tif\.msk"):
        read_scene(path)


def test_truncated_auxiliary_metadata_is_an_error(tmp_path):
    path = write_raster(tmp_path / "a.png", make_image(), driver="PNG")
    os.truncate(tmp_path / "a.png.aux.xml", 100)
    with pytest.raises(SceneError, match=r"a\.png\.aux\.xml is truncated"):
        read_scene(path)


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, -0.1), (2.75e-5, -0.2), (0.01, -10)])
def test_band_scale_and_offset_are_applied(tmp_path, scale, offset):
    reflectance = create_reflectance()
    expected = read_scene(write_raster(tmp_path / "float.tif", reflectance.astype(np.float32), band_names=RGB)).rgb
    unit = 100 if offset == -10 else 1
    path = write_raster(
        tmp_path / "a.tif", ((reflectance * unit - offset) / scale).round().astype(np.uint16), band_names=RGB
    )
    with rasterio.open(path, "r+") as dataset:
        dataset.scales = [scale] * 3
        dataset.offsets = [offset] * 3
    np.testing.assert_allclose(read_scene(path).rgb, expected, atol=2)


@pytest.mark.parametrize("maximum", [0.1, 0.2, 0.25, 0.4, 0.8])
@pytest.mark.parametrize(
    ("dtype", "unit"), [("float32", 100), ("float32", 10_000), ("uint16", 10_000), ("int16", 10_000), ("uint16", 65535)]
)
def test_reflectance_reads_the_same_in_any_unit(tmp_path, maximum, dtype, unit):
    reflectance = create_reflectance(maximum)
    expected = read_scene(write_raster(tmp_path / "a.tif", reflectance.astype(np.float32), band_names=RGB)).rgb
    actual = read_scene(write_raster(tmp_path / "b.tif", (reflectance * unit).astype(dtype), band_names=RGB)).rgb
    np.testing.assert_allclose(actual, expected, atol=3)


@pytest.mark.parametrize("order", [[3, 0, 1], [1, 0, 3]], ids=["nir-red-green", "green-red-nir"])
def test_false_color_is_an_error_unless_band_order_is_set(tmp_path, order):
    with rasterio.open(SAMPLE_SCENE_PATH) as dataset:
        path = write_raster(tmp_path / "a.tif", dataset.read([band + 1 for band in order]))
    with pytest.raises(BandOrderError, match=r"false-color.*--bands"):
        read_scene(path)
    assert read_scene(path, bands="red,green,blue").valid_mask.all()


@pytest.mark.slow
def test_real_true_color_imagery_is_accepted(shared):
    paths = [*shared.glob("data/flair/val/images/*.tif"), *shared.glob("data/tiles/*/0010.jpg")]
    assert len(paths) >= 20
    for path in paths:
        with Scene(path) as scene:
            assert scene.describe_reader()["Bands"].startswith("red, green, blue")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.dstack(make_image(96, 160))).save(path, exif=exif)
    with path.open("rb") as file, Image.open(file) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    with Scene(path) as scene:
        assert scene.grid.pixel_bounds.shape == expected.shape[:2]
        np.testing.assert_allclose(scene.read_image(PixelBounds(5, 10, 50, 90)).rgb, expected[5:50, 10:90], atol=3)


def test_padded_jpeg_is_read_unless_truncated(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.dstack(make_image())).save(path)
    expected = read_scene(path).rgb
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    np.testing.assert_array_equal(read_scene(path).rgb, expected)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(SceneError, match="truncated"):
        read_scene(path)


def test_rpcs_are_named_and_give_the_pixel_size(tmp_path):
    one, longitude, latitude = np.eye(20)[:3].tolist()
    rpcs = RPC(
        height_off=0, height_scale=100, lat_off=0, lat_scale=64 / 110_574, long_off=3, long_scale=64 / 111_320,
        line_off=128, line_scale=-128, line_num_coeff=latitude, line_den_coeff=one,
        samp_off=128, samp_scale=128, samp_num_coeff=longitude, samp_den_coeff=one,
    )  # fmt: skip
    with Scene(write_raster(tmp_path / "a.tif", make_image(), rpcs=rpcs, **NO_GEOREFERENCE)) as scene:
        assert scene.describe_reader()["Pixel size"].startswith("0.5 m, estimated from the RPCs, which the map keeps")
    prediction = gmb.predict(tmp_path / "a.tif", tmp_path / "map.tif", area=(28, 8, 99, 99))
    with rasterio.open(prediction.path) as dataset:
        assert dataset.rpcs.line_off == 128 - 28
        assert dataset.rpcs.samp_off == 128 - 8


def test_digest_key_of_bounds_has_the_text_of_format_1():
    assert repr(PixelBounds(1, 2, 3, 4).to_digest_key()) == "Box(top=1, left=2, bottom=3, right=4)"


@pytest.mark.parametrize("is_vrt", [False, True])
def test_coarse_tile_in_mosaic_is_named(tmp_path, is_vrt):
    write_raster(tmp_path / "tiles/fine.tif", make_image()[:, :, :128])
    write_coarse_tile(tmp_path / "tiles/coarse.tif", make_image()[:, :, 128:], 8, left=128)
    sources = {
        "tiles/fine.tif": ((256, 128), PixelBounds(0, 0, 256, 128)),
        "tiles/coarse.tif": ((32, 16), PixelBounds(0, 128, 256, 256)),
    }
    source = write_vrt(tmp_path / "a.vrt", sources) if is_vrt else tmp_path / "tiles"
    with pytest.raises(PixelSizeError, match=r"coarse\.tif.* 4 m.*--no-resample"):
        gmb.predict(source, tmp_path / "map.tif")
    gmb.predict(source, tmp_path / "map.tif", resample=False)
    assert read_raster(tmp_path / "map.tif").max() < 255


@pytest.mark.parametrize("factor", [2, 16])
def test_finer_file_overrides_preview(tmp_path, factor):
    write_coarse_tile(tmp_path / "a_preview.tif", make_image(), factor)
    write_raster(tmp_path / "b.tif", make_image())
    np.testing.assert_array_equal(read_scene(tmp_path).rgb, np.dstack(make_image()))
    with Scene(tmp_path) as scene:
        scene.check_source_pixel_sizes(1.2)


def test_outputs_in_tile_directory_are_not_imagery(tmp_path):
    write_raster(tmp_path / "tile.tif", make_image())
    gmb.predict(tmp_path, tmp_path / "m.tif", probabilities=tmp_path / "p.tif")
    expected = read_raster(tmp_path / "m.tif")
    for source in (tmp_path, sorted(tmp_path.glob("*.tif"))):
        gmb.predict(source, tmp_path / "m.tif", overwrite=True)
        np.testing.assert_array_equal(read_raster(tmp_path / "m.tif"), expected)
    with pytest.raises(SceneError, match="output of gmb"):
        Scene(tmp_path / "p.tif")


def test_subdirectories_are_searched_once_unless_hidden(tmp_path):
    expected = [
        write_raster(tmp_path / "a.tif", make_image(8, 8)),
        write_raster(tmp_path / "b/c/a.tif", make_image(8, 8), **make_offset_profile(8)),
    ]
    write_raster(tmp_path / ".cache/a.tif", make_image(8, 8))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert Scene(tmp_path).paths == expected


@pytest.mark.parametrize(("crs", "x_max", "step"), [("EPSG:4326", 180, 4e-6), ("EPSG:3857", 20037508.342789244, 0.5)])
def test_mosaic_joins_across_antimeridian(tmp_path, crs, x_max, step):
    for name, x, values in (
        ("a", x_max - 128 * step, make_image()[:, :, :128]),
        ("b", -x_max, make_image()[:, :, 128:]),
    ):
        write_raster(tmp_path / f"{name}.tif", values, crs=crs, transform=Affine(step, 0, x, 0, -step, -16))
    with Scene(tmp_path) as scene:
        assert scene.grid.pixel_bounds.shape == (256, 256)
        np.testing.assert_array_equal(scene.read_image(scene.grid.pixel_bounds).rgb, np.dstack(make_image()))
        assert scene.grid.to_pixel_coordinates([-x_max + 10 * step], [-16], scene.grid.crs)[1] == pytest.approx(
            138, abs=0.01
        )


@pytest.mark.parametrize("changed_name", ["a.tif", "a.tif.msk", "inner.vrt"])
def test_fingerprint_follows_nested_files(tmp_path, changed_name):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_raster(tmp_path / "a.tif", make_image(), mask=LEFT_HALF)
    extent = ((256, 256), PixelBounds(0, 0, 256, 256))
    write_vrt(tmp_path / "inner.vrt", {"a.tif": extent})
    path = write_vrt(tmp_path / "outer.vrt", {"inner.vrt": extent})
    before = get_fingerprint(path)
    assert get_fingerprint(path) == before
    os.utime(tmp_path / changed_name, (1e9, 1e9))
    assert get_fingerprint(path) != before


def test_fingerprint_follows_scale_but_not_statistics_in_sidecar(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_image().astype(np.uint16), band_names=RGB)
    before = get_fingerprint(path)
    with rasterio.open(path) as dataset:
        dataset.stats()
    assert get_fingerprint(path) == before
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>0.5</Scale></PAMRasterBand></PAMDataset>'
    )
    assert get_fingerprint(path) != before


@pytest.mark.parametrize("nodata", [None, 0])
@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.slow
def test_sparse_raster_opens_without_reading_absent_blocks(tmp_path, nodata, has_data):
    path = tmp_path / "a.tif"
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "sparse_ok": True, "bigtiff": "yes"}
    with rasterio.open(
        path, "w", "GTiff", 440_000, 440_000, 3, dtype="uint8", nodata=nodata, **UTM_PROFILE, **layout
    ) as file:
        if has_data:
            file.write(make_image(512, 512), window=((299_008, 299_520), (399_872, 400_384)))
    importlib.import_module("scipy.ndimage")  # a traced import is slow
    tracemalloc.start()
    try:
        with Scene(path) as scene:
            if has_data:
                scene.describe_reader()
                assert scene.may_have_data(PixelBounds(299_008, 399_872, 299_009, 399_873))
                assert not scene.may_have_data(PixelBounds(0, 0, 200_000, 440_000))
            else:
                with pytest.raises(SceneError, match="only nodata"):
                    scene.describe_reader()
        assert tracemalloc.get_traced_memory()[1] < 150 * 2**20
    finally:
        tracemalloc.stop()
