"""Create a demonstration dataset from one scene, with pseudo-labels from its NDVI."""

import shutil
from pathlib import Path

import numpy as np
import rasterio

from gmb.classes import NO_DATA
from gmb.geo.gdal_environment import ignore_missing_georeference
from gmb.geo.integrity import is_complete_raster
from gmb.geo.scene import Scene
from gmb.storage.atomic import write_atomically

# Pixels between these thresholds are ambiguous, and are ignored.
MAX_BACKGROUND_NDVI = 0.2
MIN_VEGETATION_NDVI = 0.5


def write_ndvi_dataset(image_path: Path, output_directory: Path) -> None:
    """Write a copy of the image and its NDVI pseudo-labels, unless both already exist."""
    copy_path = output_directory / "images" / image_path.name
    mask_path = output_directory / "labels" / image_path.name
    if is_complete_raster(copy_path) and is_complete_raster(mask_path):
        return
    with Scene(image_path) as scene:
        grid = scene.grid
        image = scene.read_image(scene.grid.pixel_bounds, spectral_index="ndvi")
    ndvi = np.where(image.valid_mask, np.asarray(image.spectral_index), np.nan)
    labels = np.select([ndvi < MAX_BACKGROUND_NDVI, ndvi > MIN_VEGETATION_NDVI], [0, 1], NO_DATA).astype(np.uint8)
    for path in (copy_path, mask_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(copy_path) as temporary_path:
        shutil.copyfile(image_path, temporary_path)
    profile = {"crs": grid.crs, "transform": grid.transform, "dtype": "uint8", "compress": "deflate"}
    with (
        write_atomically(mask_path) as temporary_path,
        ignore_missing_georeference(),
        rasterio.open(temporary_path, "w", "GTiff", grid.width, grid.height, 1, **profile) as file,
    ):
        file.write(labels, 1)
        file.update_tags(GMB_PRODUCT="labels")
