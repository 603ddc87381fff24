"""Seeded property tests: a scene reads the same however GDAL encodes it."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from tests.support.factories import make_image, make_offset_profile, write_raster

RGB = ("red", "green", "blue")
MASK_ENCODINGS = ("nodata", "internal mask", "sidecar mask", "alpha")
VALUE_ENCODINGS = (("uint8", 1), ("uint16", 1), ("uint16", 257), ("int16", 1), ("float32", 1), ("float32", 1 / 255))


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def create_validity(rng, shape):
    valid = np.ones(shape, bool)
    for _ in range(3):
        top, left = rng.integers(0, shape)
        valid[top : top + rng.integers(10, 50), left : left + rng.integers(10, 50)] = False
    return valid


def write_encoded(path, colors, valid, rng, value_encoding, mask_encoding, **profile):
    dtype, factor = value_encoding
    values = (colors.astype(float) * factor).astype(dtype)
    profile |= {"compress": choose_item(rng, ["none", "deflate", "lzw", "zstd"])}
    profile |= {"interleave": choose_item(rng, ["band", "pixel"]), "photometric": "rgb"}
    if rng.random() < 0.5:
        profile |= {"tiled": True, "blockxsize": 32, "blockysize": 48, "sparse_ok": True}
    if mask_encoding == "nodata":
        nodata = choose_item(rng, {"float32": [np.nan, -9999], "int16": [0, -32768]}.get(dtype, [0]))
        return write_raster(path, np.where(valid, values, nodata).astype(dtype), nodata=nodata, **profile)
    values[:, ~valid] = values.max()
    if mask_encoding == "alpha":
        alpha = (valid * 255.0 * factor).astype(dtype)
        return write_raster(path, np.concatenate([values, alpha[None]]), color_tags=(*RGB, "alpha"), **profile)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mask_encoding == "internal mask"):
        return write_raster(path, values, mask=valid, **profile)


def assert_reads_as(source, colors, valid, rng):
    top, left = rng.integers(0, 60, 2).tolist()
    with Scene(source) as scene:
        for box in (scene.grid.pixel_bounds, PixelBounds(top, left, top + 33, left + 47)):
            pixels = scene.read_image(box)
            window = box.to_slices(scene.grid.pixel_bounds)
            np.testing.assert_array_equal(pixels.valid_mask, valid[window])
            np.testing.assert_array_equal(scene.read_valid_mask(box), valid[window])
            np.testing.assert_array_equal(pixels.rgb[pixels.valid_mask], np.dstack(colors)[window][pixels.valid_mask])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mask_encoding", MASK_ENCODINGS)
@pytest.mark.parametrize(
    "value_encoding",
    [VALUE_ENCODINGS[0], *(pytest.param(encoding, marks=pytest.mark.slow) for encoding in VALUE_ENCODINGS[1:])],
    ids=str,
)
def test_file_reads_the_same_in_any_encoding(tmp_path, value_encoding, mask_encoding, seed):
    rng = np.random.default_rng([seed, VALUE_ENCODINGS.index(value_encoding), MASK_ENCODINGS.index(mask_encoding)])
    colors = make_image(*rng.integers(120, 260, 2))
    valid = create_validity(rng, colors.shape[1:])
    path = write_encoded(tmp_path / "0.tif", colors, valid, rng, value_encoding, mask_encoding)
    assert_reads_as(path, colors, valid, rng)
    for index, driver in enumerate(rng.choice(["VRT", "COG"], 2), 1):
        copy_path = tmp_path / f"{index}.{'vrt' if driver == 'VRT' else 'tif'}"
        rasterio.shutil.copy(path, copy_path, driver=str(driver))
        assert_reads_as(copy_path, colors, valid, rng)
        path = copy_path


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_scene_reads_the_same_in_any_tiling(tmp_path, seed):
    rng = np.random.default_rng(seed)
    colors = make_image(200, 240)
    valid = create_validity(rng, (200, 240))
    value_encoding = choose_item(rng, VALUE_ENCODINGS)
    extent = PixelBounds(0, 0, 200, 240)
    for index, tile in enumerate(extent.split_into_blocks(*rng.integers(70, 130, 2).tolist())):
        box = tile.expand(int(rng.integers(8))).intersect(extent)
        rows, columns = box.to_slices(extent)
        path = tmp_path / choose_item(rng, [".", "a", "a/b"]) / f"{index}.tif"
        encodings = (value_encoding, choose_item(rng, MASK_ENCODINGS))
        write_encoded(
            path, colors[:, rows, columns], valid[rows, columns], rng, *encodings, **make_offset_profile(*box[:2])
        )
    assert_reads_as(tmp_path, colors, valid, rng)
