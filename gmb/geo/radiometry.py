"""Convert stored values to the gamma-encoded 8-bit colors that the models were trained on."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

_BIT_DEPTHS = (8, 11, 12, 14, 16)
MIN_PHOTOGRAPH_MEDIAN = 0.16
"""The median, as a fraction of full scale, below which values are linear radiance or reflectance."""
_MAX_PERCENT_REFLECTANCE = 105
_DISPLAY_GAMMA = 2.2
_MAX_RADIANCE_MEDIAN = 0.38**_DISPLAY_GAMMA
"""Limits the gain for radiance, so that a scene without white objects is not overexposed."""
_PHOTOGRAPH_WEIGHTS = (2.9, 1.2, 2.9, 6.0, -3.0, 2.6, -7.9)
"""Logistic regression weights for `compute_histogram_features`, fitted by benchmarks/radiometry.py."""


@dataclass(frozen=True)
class RadiometricScale:
    """A tone curve. It is the same for red, green and blue, which preserves the color balance."""

    white_level: float = 255
    gamma: float = 1
    overrides_bit_depth: bool = field(default=False, compare=False)
    """Whether the values' distribution gave another curve than their bit depth and median alone would."""

    def __call__(self, values: NDArray) -> NDArray[np.uint8]:
        if values.dtype == np.uint8 and self == RadiometricScale():
            return values
        return self._lookup_table[values] if values.dtype in (np.uint8, np.uint16) else self._apply_curve(values)

    def __str__(self) -> str:
        if self == RadiometricScale():
            return "8-bit values, as they are"
        return f"0 to {self.white_level:.5g} " + ("linearly" if self.gamma == 1 else f"with gamma {self.gamma:g}")

    @cached_property
    def _lookup_table(self) -> NDArray[np.uint8]:
        return self._apply_curve(np.arange(2**16))

    def _apply_curve(self, values: NDArray) -> NDArray[np.uint8]:
        fractions = np.nan_to_num(values.astype(np.float32) / np.float32(self.white_level)).clip(0, 1)
        if self.gamma != 1:
            fractions **= np.float32(1 / self.gamma)
        return (fractions * 255 + 0.5).astype(np.uint8)


def detect_radiometric_scale(sample: NDArray, bit_depth: int | None) -> RadiometricScale:
    """Return a linear scale for a gamma-encoded photograph, and a gamma curve for linear radiance or reflectance.

    Args:
        sample: (bands, pixels) of valid values: red, green, blue and optionally NIR.
        bit_depth: The file's NBITS, if it declares one.
    """
    colors = sample[:3].astype(float)
    median = float(np.median(colors))
    is_depth_declared = bool(bit_depth and 8 <= bit_depth < 16)
    full_scale = 2**bit_depth - 1 if bit_depth and is_depth_declared else estimate_full_scale(sample)
    is_bright = full_scale == 255 or not 0 < median < MIN_PHOTOGRAPH_MEDIAN * full_scale
    is_photograph = is_bright
    if is_bright and median > 0 and not is_depth_declared:
        is_photograph = _has_photograph_histogram(colors, full_scale)
    if is_photograph:
        return RadiometricScale(full_scale)
    # This curve is proportional to the values, so their unit does not matter.
    white_level = max(float(np.percentile(sample[:3], 99.5)), median / _MAX_RADIANCE_MEDIAN)
    return RadiometricScale(float(f"{white_level:.4g}"), _DISPLAY_GAMMA, overrides_bit_depth=is_bright)


def estimate_full_scale(sample: NDArray) -> float:
    """Return the maximum of the smallest common bit depth that fits (bands, pixels), or 1 for floats up to 2."""
    maximum = _get_robust_maximum(sample)
    if sample.dtype.kind == "f" and maximum <= 2:
        return 1
    # Resampling overshoots a little, so a float copy of an 8-bit image exceeds 255.
    return next((2**depth - 1 for depth in _BIT_DEPTHS if maximum <= 1.05 * 2**depth), maximum)


def compute_histogram_features(colors: NDArray) -> NDArray[np.float64]:
    """Return the features that separate gamma-encoded from linear values. `colors` is (3, pixels) over full scale.

    A photograph is exposed for its bit depth: its highlights clip at full scale, and its median is near mid-gray.
    Reflectance fits a bit depth only by chance. It has darker shadows, and larger ratios between its bands.
    """
    colors = colors.clip(0)
    shadow, median, highlight = np.log(np.percentile(colors.mean(axis=0).clip(1e-3), [2, 50, 98]))
    log_colors = np.log(colors + 0.01)
    chroma = np.log(np.abs(log_colors - log_colors.mean(axis=0)).mean() + 1e-3)
    reaches_full_scale = 0.97 <= colors.max() <= 1.001
    exceeds_full_scale = colors.max() > 1.1  # more than resampling overshoots
    return np.array([1, shadow, median, highlight, chroma, reaches_full_scale, exceeds_full_scale], float)


def _has_photograph_histogram(colors: NDArray, full_scale: float) -> bool:
    if full_scale == 255 and _get_robust_maximum(colors) > _MAX_PERCENT_REFLECTANCE:
        return True
    # An 8-bit image is widened by a multiplication or by a bit shift.
    if _has_8_bit_levels(colors, full_scale) or _has_8_bit_levels(colors, (full_scale + 1) * 255 / 256):
        return True
    return bool(compute_histogram_features(colors / full_scale) @ _PHOTOGRAPH_WEIGHTS > 0)


def _has_8_bit_levels(colors: NDArray, white_level: float) -> bool:
    """Return whether the values are those of an 8-bit image that was multiplied by `white_level` / 255."""
    levels = colors * (255 / white_level)
    tolerance = 255 / white_level if white_level > 2000 else 0.01  # integers are rounded or truncated
    return bool(np.mean(np.abs(levels - levels.round()) <= tolerance) > 0.99)


def _get_robust_maximum(sample: NDArray) -> float:
    """Return the maximum of (bands, pixels) without hot pixels."""
    return float(np.percentile(sample, 99.9, axis=1).max())
