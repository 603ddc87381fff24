"""Pseudo-labels for NAIP chips, from their NDVI and the trees that Ventura et al. (2024) annotated."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage, stats

from gmb.classes import NO_DATA
from gmb.geo.scene import Scene

# Dry grass lies between these thresholds, and is ignored.
MAX_BARE_NDVI = -0.04
MIN_VEGETATION_NDVI = 0.2
_MAX_EDGE_NDVI = 0.15
"""Next to bare ground, a pixel below this NDVI is more bare than green."""
# Vegetation this close to an annotated tree is its crown, and vegetation this far from it is lawn.
_MAX_CROWN_METERS = 1.5
_MIN_LAWN_METERS = 9.0
_MAX_SHADOW_VALUE = 55
"""A shadow this dark has a high NDVI, whatever it falls on."""


@dataclass(frozen=True)
class Chip:
    path: Path
    tree_positions: NDArray
    """Rows and columns of the marked trees."""
    rgb: NDArray
    ndvi: NDArray
    pixel_size: float

    @cached_property
    def tree_distance(self) -> NDArray:
        """The distance to the nearest annotated tree, in meters."""
        is_unmarked = np.ones(self.ndvi.shape, bool)
        is_unmarked[tuple(self.tree_positions.T)] = False
        return (
            ndimage.distance_transform_edt(is_unmarked) * self.pixel_size
            if len(self.tree_positions)
            else is_unmarked * np.inf
        )

    @cached_property
    def smoothed_ndvi(self) -> NDArray:
        return np.asarray(ndimage.gaussian_filter(self.ndvi, 0.7))

    @property
    def crown_mask(self) -> NDArray:
        return (self.smoothed_ndvi > MIN_VEGETATION_NDVI) & (self.tree_distance <= _MAX_CROWN_METERS)

    @property
    def lawn_mask(self) -> NDArray:
        return (
            (self.smoothed_ndvi > MIN_VEGETATION_NDVI)
            & (self.tree_distance > _MIN_LAWN_METERS)
            & (self.rgb[..., 1] > _MAX_SHADOW_VALUE)
        )

    @cached_property
    def appearance_features(self) -> NDArray:
        """Color and texture features that separate crowns from lawns, of shape (rows, columns, 7)."""
        red, green, blue = np.log(np.moveaxis(self.rgb, 2, 0) + np.float32(8))
        slope = ndimage.gaussian_gradient_magnitude(green, 0.7)
        roughness = [np.log(ndimage.median_filter(slope, size) + 0.003) for size in (3, 7)]
        color_features = [green, green - red, green - blue, ndimage.minimum_filter(green, 5)]
        return np.dstack(
            [*(ndimage.gaussian_filter(feature, 0.7) for feature in color_features), self.smoothed_ndvi, *roughness]
        )


def load_chips(directory: Path, city: str) -> list[Chip]:
    annotations = pd.read_csv(directory / "trees_2020.csv")
    chips = []
    for path in sorted((directory / "2020").glob(f"{city}_*.tif")):
        with Scene(path) as scene:
            pixels = scene.read_image(scene.grid.pixel_bounds, spectral_index="ndvi")
            size = scene.pixel_size
        assert pixels.spectral_index is not None
        assert size
        trees = (
            annotations.loc[annotations.image == path.name, ["y", "x"]]
            .to_numpy()
            .clip(0, np.array(pixels.valid_mask.shape) - 1)
        )
        chips.append(Chip(path, trees, pixels.rgb, pixels.spectral_index, size[0]))
    return chips


def generate_pseudo_labels(city: list[Chip]) -> Iterator[NDArray[np.uint8]]:
    """Yield each chip's labels. Ambiguous vegetation is classified by its appearance and its distance to a tree."""
    crown = _fit_gaussian(np.concatenate([chip.appearance_features[chip.crown_mask] for chip in city]))
    open_green = np.concatenate([chip.appearance_features[chip.lawn_mask] for chip in city])
    # Shrubs and the rims of wide crowns are also far from an annotation, and would bias the lawn model.
    lawn = _fit_gaussian(open_green[_fit_gaussian(open_green).logpdf(open_green) > crown.logpdf(open_green)])
    for chip in city:
        appearance_log_odds = ndimage.gaussian_filter(
            (crown.logpdf(chip.appearance_features) - lawn.logpdf(chip.appearance_features)).clip(-4, 4), 1
        )
        log_odds = appearance_log_odds + np.interp(
            chip.tree_distance, (_MAX_CROWN_METERS, 4, _MIN_LAWN_METERS), (4, 0, -1.5)
        )
        is_green = chip.smoothed_ndvi > MIN_VEGETATION_NDVI
        is_lit = chip.rgb[..., 1] > _MAX_SHADOW_VALUE
        # A thin strip that looks like lawn is nearly always the rim of a crown.
        is_lawn = ndimage.binary_opening(
            is_green & is_lit & (log_odds < 0) & (appearance_log_odds < 0), np.ones((3, 3))
        )
        is_tree = is_green & (log_odds > 0.5) & (is_lit | (chip.tree_distance < 3 * _MAX_CROWN_METERS))
        is_tree = ndimage.binary_dilation(is_tree, mask=is_green & ~is_lawn)
        is_tree |= (chip.tree_distance < _MAX_CROWN_METERS) | (
            (chip.tree_distance < 2 * _MAX_CROWN_METERS) & (chip.smoothed_ndvi > MIN_VEGETATION_NDVI / 2)
        )
        # If all edges were ignored, the loss would not penalize crowns that extend over roofs.
        is_edge = (chip.smoothed_ndvi < _MAX_EDGE_NDVI) & (chip.tree_distance > 2 * _MAX_CROWN_METERS)
        is_bare = ndimage.binary_dilation(chip.smoothed_ndvi < MAX_BARE_NDVI, iterations=2, mask=is_edge)
        yield np.select([is_tree, is_lawn, is_bare], [2, 1, 0], NO_DATA).astype(np.uint8)


def _fit_gaussian(features: NDArray) -> Any:
    return stats.multivariate_normal(features.mean(axis=0), np.cov(features.T))
