"""Combine FLAIR and the pseudo-labeled NAIP cities into one dataset.

python -m bundling.data DATA OUT [--leave-out ZONE]
"""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from affine import Affine
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from rasterio.enums import Resampling
from rasterio.windows import Window

from bundling.naip import generate_pseudo_labels, load_chips
from bundling.recoloring import darken_roofs, generate_water_tile, recolor_vegetation, simulate_satellite_sensor
from bundling.terraces import add_terraced_streets
from gmb.datasets.label_schema import LABEL_PRESETS

TRAINING_CITIES = ("bishop", "chico", "claremont", "palm_springs")
"""Long Beach is held out for evaluation."""
_CITY_COPIES = 3
"""Cities are the target domain. With these copies they supply a quarter of the crops."""
_PIXEL_SIZE_METERS = 0.2
_LAND_TILES = 90
_LAND_TILE_SIZE = 768
_NORTHERN_TILES = 500
_NORTHERN_TILE_SIZE = 320
_NORTHERN_SCALE = 2.4
_SALT_MARSH = ("marsh_3", "marsh_5", "marsh_7")
"""Excluded: after blurring, a small network cannot distinguish it from the canopy of a northern park."""
# FLAIR's codes. Brush and vineyards are not recolored: in green they resemble a canopy and waves.
_BUILDING = 1
_BRUSH = 8
_VINEYARD = 9
_GRASS = (10, 11)
_TREES = (6, 7, 16, 17)


def build_dataset(data_directory: Path, output_directory: Path, holdout_zone: str | None = None) -> None:
    """Write the training dataset. `holdout_zone` replaces the `val` split. FLAIR's `test` split is not used."""
    for image in sorted((data_directory / "flair").glob("*/images/*.tif")):
        split = image.parts[-3]
        zone = image.stem.rpartition("_")[0]
        if split != "test" and image.stem not in _SALT_MARSH and (split == "train" or holdout_zone in (None, zone)):
            split_directory = output_directory / ("val" if zone == holdout_zone else split)
            _create_link(image, split_directory / "images")
            _create_link(image.parents[1] / "labels" / image.name, split_directory / "labels")
    value_to_class = LABEL_PRESETS["flair"].value_to_class
    codes = np.zeros(256, np.uint8)
    codes[list(value_to_class.values())] = list(value_to_class)  # any one of FLAIR's codes for each class
    for city in (load_chips(data_directory / "naip", name) for name in TRAINING_CITIES):
        for chip, labels in zip(city, generate_pseudo_labels(city), strict=True):
            for copy in range(_CITY_COPIES):
                name = f"{chip.path.stem}_{copy}"
                if copy:
                    _exclude_from_bank(output_directory / "train", name)
                _create_link(chip.path, output_directory / "train" / "images", name)
                Image.fromarray(codes[labels]).save(output_directory / "train" / "labels" / f"{name}.png")
    masks = sorted((output_directory / "train" / "labels").glob("*.tif"))
    rng = np.random.default_rng(0)
    _add_recolored_tiles(output_directory / "train", masks, codes, rng)
    _add_northern_tiles(output_directory / "train", masks, rng)


class _LandTile(NamedTuple):
    rgb: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    georeference: dict[str, Any]

    @property
    def is_tree(self) -> NDArray:
        return np.isin(self.labels, _TREES)

    def recolor_image(self, rng: Generator) -> NDArray[np.uint8]:
        recolored = recolor_vegetation(self.rgb, np.isin(self.labels, _GRASS), self.is_tree, rng)
        return darken_roofs(recolored, self.labels == _BUILDING, rng)


def _sample_land_tile(
    masks: list[Path], tile_size: int, downscale: float, is_suitable: Callable[[NDArray], bool], rng: Generator
) -> _LandTile:
    """Return a random tile whose labels satisfy `is_suitable`, or the last of 100 attempts."""
    for _ in range(100):
        path = masks[rng.integers(len(masks))]
        with rasterio.open(path) as mask:
            size = min(*mask.shape, round(tile_size * downscale))
            window = Window(*rng.integers(np.subtract(mask.shape[::-1], size - 1)), size, size)
            labels = mask.read(1, window=window, out_shape=(min(tile_size, size),) * 2)
        if is_suitable(labels):
            break
    with rasterio.open(path.parents[1] / "images" / path.name) as image:
        bands = image.read(window=window, out_shape=(image.count, *labels.shape), resampling=Resampling.average)
        georeference = {"crs": image.crs, "transform": image.window_transform(window)}
    return _LandTile(np.dstack(bands[:3]), labels, georeference)


def _is_built_up(labels: NDArray) -> bool:
    return bool(np.mean(labels == _BUILDING) > 0.08)


def _is_park(labels: NDArray) -> bool:
    grass, trees, scrub = (np.isin(labels, codes).mean() for codes in (_GRASS, _TREES, (_BRUSH, _VINEYARD)))
    return bool(grass + trees > 0.3 and trees > 0.05 and scrub < 0.15)


def _add_recolored_tiles(directory: Path, masks: list[Path], codes: NDArray[np.uint8], rng: Generator) -> None:
    """Add recolored land tiles, half of them built up, and synthetic water tiles with the same georeference."""
    for index in range(_LAND_TILES):
        land = _sample_land_tile(masks, _LAND_TILE_SIZE, 1, _is_built_up if index % 2 else _is_park, rng)
        rgb = (
            simulate_satellite_sensor(land.recolor_image(rng), _PIXEL_SIZE_METERS, rng)
            if index % 3
            else land.recolor_image(rng)
        )
        _write_tile(directory, f"land_{index}", rgb, land.labels, land.georeference)
        water = generate_water_tile(rng)
        labels = np.full(water.shape[:2], codes[0])
        _write_tile(directory, f"water_{index}", water, labels, land.georeference)


def _add_northern_tiles(directory: Path, masks: list[Path], rng: Generator) -> None:
    """Add parks among terraces at a satellite's pixel size. The land is downscaled less, which widens the crowns."""
    for index in range(_NORTHERN_TILES):
        land = _sample_land_tile(masks, _NORTHERN_TILE_SIZE, rng.uniform(1, _NORTHERN_SCALE), _is_park, rng)
        land.labels[land.labels == _BRUSH] = _TREES[0]
        rgb, is_built = add_terraced_streets(
            land.recolor_image(rng), land.is_tree, _PIXEL_SIZE_METERS * _NORTHERN_SCALE, rng
        )
        rgb = simulate_satellite_sensor(rgb, _PIXEL_SIZE_METERS * _NORTHERN_SCALE, rng) if index % 3 else rgb
        georeference = land.georeference | {"transform": land.georeference["transform"] @ Affine.scale(_NORTHERN_SCALE)}
        _write_tile(directory, f"north_{index}", rgb, np.where(is_built, _BUILDING, land.labels), georeference)


def _write_tile(directory: Path, name: str, rgb: NDArray, labels: NDArray, georeference: dict[str, Any]) -> None:
    path = directory / "images" / f"{name}.tif"
    with rasterio.open(path, "w", "GTiff", *labels.shape[::-1], 3, dtype="uint8", **georeference) as file:
        file.write(np.moveaxis(rgb, 2, 0))
    Image.fromarray(labels).save(directory / "labels" / f"{name}.png")
    _exclude_from_bank(directory, name)


def _exclude_from_bank(directory: Path, name: str) -> None:
    """Write an all-NaN NDVI raster, so that the memory gate rejects synthetic and duplicate tiles."""
    (directory / "ndvi").mkdir(exist_ok=True)
    Image.new("F", (1, 1), np.nan).save(directory / "ndvi" / f"{name}.tif")


def _create_link(file: Path, directory: Path, stem: str | None = None) -> None:
    link = directory / file.with_stem(stem or file.stem).name
    directory.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(file.resolve())


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains flair/ and naip/")
    parser.add_argument("out", type=Path)
    parser.add_argument("--leave-out", metavar="ZONE")
    options = parser.parse_args()
    build_dataset(options.data, options.out, options.leave_out)
