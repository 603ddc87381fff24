"""Compute the spectral index that gates writes to the memory."""

import math

import numpy as np
from numpy.typing import NDArray

from gmb.errors import ConfigError, Parameter
from gmb.geo.bands import SPECTRAL_INDICES
from gmb.geo.grid import PixelBounds
from gmb.geo.image_data import ImageData
from gmb.geo.scene import Scene
from gmb.geo.spectral_indices import compute_green_leaf_index
from gmb.models.registry import MemoryConfig

GATE_DISPLAY_NAMES = {"ndvi": "NDVI", "green-leaf": "the green leaf index of RGB", "ndwi": "NDWI", "ndbi": "NDBI"}
_CELL_SIZE = 16


def compute_gate_scores(gate_index: NDArray[np.float32], memory_config: MemoryConfig) -> NDArray[np.float32]:
    """Average `gate_index` (N, H, W) over each unit that the memory writes: a cell or a crop."""
    if memory_config.rule_spec.write_unit == "cells":
        return np.asarray(
            gate_index.reshape(-1, _CELL_SIZE, gate_index.shape[-1] // _CELL_SIZE, _CELL_SIZE).mean(axis=(1, 3)).ravel()
        )
    with np.errstate(invalid="ignore"):  # a crop with no index has no mean
        return np.asarray(np.nansum(gate_index, (1, 2)) / np.isfinite(gate_index).sum((1, 2)))


def describe_gate_pass_rate(memory_config: MemoryConfig, pass_rate: float) -> str:
    rule_spec = memory_config.rule_spec
    message = (
        f"A gate on {GATE_DISPLAY_NAMES[memory_config.gate]} at {memory_config.threshold:g} "
        f"admits {pass_rate:.0%} of the first {rule_spec.write_unit} to {rule_spec.gate_destination}."
    )
    if pass_rate == 0:
        message += " Slots may stay random: lower the threshold."
    return message


def read_with_gate_index(
    scene: Scene, bounds: PixelBounds, shape: tuple[int, int], memory_config: MemoryConfig | None
) -> ImageData:
    """Read `bounds` resampled to `shape`, with the gate's index if the scene has the bands for it."""
    if memory_config is None or memory_config.gate not in GATE_DISPLAY_NAMES:
        return scene.read_resampled(bounds, shape)
    if memory_config.gate_pixel_size is None:
        return _read_with_index(scene, bounds, shape, memory_config.gate)
    pixels = scene.read_resampled(bounds, shape)
    return ImageData(
        pixels.rgb,
        pixels.valid_mask,
        _read_coarse_index(scene, bounds, shape, memory_config.gate, memory_config.gate_pixel_size),
    )


def _read_with_index(scene: Scene, bounds: PixelBounds, shape: tuple[int, int], gate: str) -> ImageData:
    pixels = scene.read_resampled(
        bounds, shape, spectral_index=gate if gate in SPECTRAL_INDICES and scene.has_spectral_index(gate) else None
    )
    return (
        pixels
        if gate in SPECTRAL_INDICES
        else ImageData(pixels.rgb, pixels.valid_mask, compute_green_leaf_index(pixels.rgb))
    )


def _read_coarse_index(
    scene: Scene, bounds: PixelBounds, shape: tuple[int, int], gate: str, pixel_size: float
) -> NDArray[np.float32] | None:
    """Simulate a satellite index: compute it on a fixed grid of `pixel_size` metres, and upsample it bilinearly."""
    if scene.pixel_size is None:
        raise ConfigError(
            t"gate_pixel_size needs the pixel size of {scene.name}. Give it with {Parameter('pixel_size')}."
        )
    factor = max(1, round(pixel_size / math.sqrt(math.prod(scene.pixel_size))))
    snapped = PixelBounds(
        *(edge // factor * factor for edge in bounds[:2]), *(-(-edge // factor) * factor for edge in bounds[2:])
    )
    padded_bounds = snapped.expand(factor).intersect(scene.grid.pixel_bounds) or bounds
    rows, columns = (max(1, round(length / factor)) for length in padded_bounds.shape)
    top, left, bottom, right = np.multiply(
        bounds.translate(-padded_bounds.top, -padded_bounds.left), (rows, columns) * 2
    ) / (padded_bounds.shape * 2)
    return (
        _read_with_index(scene, padded_bounds, (rows, columns), gate)
        .resample_extent((top, left, bottom, right), shape)
        .spectral_index
    )
