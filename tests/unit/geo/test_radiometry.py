"""Without metadata, photographs are scaled linearly and reflectance gets a gamma curve."""

import numpy as np
import pytest
import rasterio

from gmb.geo.radiometry import RadiometricScale, detect_radiometric_scale
from gmb.geo.scene import Scene
from tests.support.factories import make_image, write_raster

PHOTOGRAPH_ENCODINGS = [("uint16", 2047), ("uint16", 4095), ("uint16", 16_383), ("uint16", 65_535), ("float32", 1)]
REFLECTANCE_ENCODINGS = [("float32", 1), ("float32", 100), ("uint16", 10_000), ("uint16", 65_535)]


def dither_image(colors):
    """Return values from 0 to 1 in which the 8-bit levels cannot be recognized."""
    return (colors + np.random.default_rng(0).uniform(-0.5, 0.5, colors.shape)).clip(0, 255) / 255


@pytest.fixture(scope="module")
def held_out_images(shared):
    """Pixels of real images that were used neither to fit the detector nor to choose its features."""
    patterns = ["naip/2020/*[28].tif", "wallonia/*[0-9].tif"]
    patterns += [f"tiles/{name}/???[29].jpg" for name in ("geneva", "japan_namie", "south_tyrol")]
    images = []
    for path in sorted(path for pattern in patterns for path in (shared / "data").glob(pattern)):
        with rasterio.open(path) as dataset:
            images.append(dither_image(dataset.read((1, 2, 3), window=((0, 256), (0, 256))).reshape(3, -1)[:, ::5]))
    assert len(images) >= 100
    return images


@pytest.mark.parametrize("exposure", [0.7, 0.85, 1])
@pytest.mark.parametrize(("dtype", "full_scale"), PHOTOGRAPH_ENCODINGS)
def test_photograph_without_8_bit_levels_is_scaled_linearly(tmp_path, dtype, full_scale, exposure):
    image = dither_image(make_image()) * exposure
    path = write_raster(tmp_path / "a.tif", (image * full_scale).astype(dtype), band_names=("red", "green", "blue"))
    with Scene(path) as scene:
        np.testing.assert_allclose(scene.read_image(scene.grid.pixel_bounds).rgb, np.dstack(image) * 255, atol=1)


def test_declared_bit_depth_overrides_histogram():
    values = (0.5 * dither_image(make_image()).reshape(3, -1) ** 2.2 * 4095 + 500).astype(np.uint16)
    assert detect_radiometric_scale(values, None).gamma == 2.2
    assert detect_radiometric_scale(values, 12) == RadiometricScale(4095, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "full_scale"), PHOTOGRAPH_ENCODINGS)
def test_real_photographs_are_scaled_linearly(held_out_images, dtype, full_scale):
    scales = [detect_radiometric_scale((image * full_scale).astype(dtype), None) for image in held_out_images]
    assert np.mean([scale.gamma == 1 for scale in scales]) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "unit"), REFLECTANCE_ENCODINGS)
def test_reflectance_of_real_images_gets_gamma_curve(held_out_images, dtype, unit):
    white_reflectances = np.random.default_rng(0).uniform(0.15, 1, len(held_out_images))
    scales = [
        detect_radiometric_scale((white_reflectance * image**2.2 * unit).astype(dtype), None)
        for image, white_reflectance in zip(held_out_images, white_reflectances, strict=True)
    ]
    assert np.mean([scale.gamma == 2.2 for scale in scales]) >= 0.9
