"""Create small test files from the sample scene's pixels."""

import inspect
import io
import time
from functools import cache

import numpy as np
import rasterio
from affine import Affine

from gmb.geo.scene import Scene
from gmb.workspace.workspace import SAMPLE_SCENE_PATH

UTM_PROFILE = {"crs": "EPSG:32631", "transform": Affine(0.5, 0, 593000, 0, -0.5, 5747000)}
NO_GEOREFERENCE = {"crs": None, "transform": None}
TINY_TRAINING_OPTIONS = ("--set=crop=64", "--set=batch=2", "--set=decoder_width=16", "--set=validate_every=1000")
"""Settings that make a training step take milliseconds."""


@cache
def _load_sample():
    with Scene(SAMPLE_SCENE_PATH) as scene:
        pixels = scene.read_image(scene.grid.pixel_bounds, spectral_index="ndvi")
    rgb = np.moveaxis(pixels.rgb, 2, 0).clip(25, 250)
    nir = rgb[0] * (1 + pixels.spectral_index) / (1 - pixels.spectral_index).clip(0.05) / 2
    return np.concatenate([rgb, nir.clip(1, 230).astype(np.uint8)[None]])


def make_image(rows=256, columns=256, band_count=3):
    """Return (bands, rows, columns) of red, green, blue and NIR. The sample is reflected past its edges."""
    crop = _load_sample()[:band_count, 200:, 100:]
    padding = ((0, 0), (0, max(0, rows - crop.shape[1])), (0, max(0, columns - crop.shape[2])))
    return np.pad(crop, padding, "symmetric")[:, :rows, :columns].copy()


def write_raster(path, values, *, band_names=None, color_tags=None, mask=None, palette=None, driver="GTiff", **profile):
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **(UTM_PROFILE | profile)) as file:
        if color_tags:
            file.colorinterp = [rasterio.enums.ColorInterp[tag] for tag in color_tags]
        file.write(values)
        if band_names:
            file.descriptions = band_names
        if mask is not None:
            file.write_mask(mask)
        if palette:
            file.write_colormap(1, palette)
    return path


def read_raster(path, band=1):
    with rasterio.open(path) as file:
        return file.read(band)


def make_offset_profile(top=0, left=0):
    """Return the profile of a file whose origin is `top` rows and `left` columns from that of `UTM_PROFILE`."""
    return {"transform": UTM_PROFILE["transform"] @ Affine.translation(left, top)}


def write_labeled_dataset(root, size=128):
    """Write two training images and one validation image, labeled as green space where NIR exceeds red."""
    pixels = make_image(size, 3 * size, band_count=4)
    for index, split in enumerate(("train", "train", "val")):
        tile = pixels[:, :, index * size : (index + 1) * size]
        profile = make_offset_profile(left=index * size)
        write_raster(
            root / split / "images" / f"{index}.tif", tile, band_names=("red", "green", "blue", "nir"), **profile
        )
        write_raster(root / split / "labels" / f"{index}.tif", (tile[3] > tile[0]).astype(np.uint8), **profile)
    return root


def make_upload(path, name=None):
    file = io.BytesIO(path.read_bytes())
    file.name = name or path.name
    return file


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() >= deadline:
            description = _describe_callable(condition)
            raise AssertionError(
                f"Timed out after {timeout_seconds} s waiting for {description}; last result: {result!r}"
            )
        time.sleep(0.02)
    return result


def _describe_callable(function):
    try:
        return f"`{' '.join(inspect.getsource(function).split())}`"
    except OSError, TypeError:  # a partial or a built-in
        return repr(function)
