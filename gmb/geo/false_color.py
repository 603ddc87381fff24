"""Detect false-color and grayscale imagery that is tagged as RGB, from its pixel statistics.

Visible bands are strongly correlated with each other, and near infrared is not. In color infrared (NIR, red, green),
vegetation is also magenta, whereas red roofs and soil have less blue than green.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gmb.errors import BandOrderError, Parameter

_MIN_PIXEL_COUNT = 2048
_MAX_PIXEL_COUNT = 2**14
_MIN_STANDARD_DEVIATION = 3
"""In 8-bit levels. Below it, noise dominates the correlations."""


def check_true_color(samples: Mapping[str, NDArray[np.uint8]], scene_name: str) -> None:
    """Raise BandOrderError if the scene, or one of its files, is color infrared or grayscale.

    Args:
        samples: (3, pixels) of valid 8-bit colors, by file name.
        scene_name: The name of all files together.
    """
    samples = {name: sample[:, :: max(1, sample.shape[1] // _MAX_PIXEL_COUNT) | 1] for name, sample in samples.items()}
    pooled = np.hstack(list(samples.values()))
    # A single tile can be dominated by one red object, such as a running track, so its thresholds are stricter.
    candidates = [(name, sample, True) for name, sample in samples.items()] + [(scene_name, pooled, False)]
    for name, sample, is_strict in candidates:
        if is_color_infrared(sample, is_strict=is_strict) or is_color_infrared(sample[::-1], is_strict=True):
            raise BandOrderError(
                t"{name} is a false-color image: a band that is read as a color has the statistics of near infrared. "
                t"The model needs red, green and blue. Set the band order, such as "
                t"{Parameter('bands', 'nir,red,green,blue')}. The order red,green,blue confirms true color."
            )
    if _has_contrast(pooled) and not np.ptp(pooled, axis=0).any():
        raise BandOrderError(
            t"{scene_name} is grayscale: its three bands are equal, and the model needs true color. "
            t"To use it anyway, set {Parameter('bands', 'red,green,blue')}."
        )


def is_color_infrared(sample: NDArray[np.uint8], *, is_strict: bool) -> bool:
    """Return whether the first of the (3, pixels) bands is near infrared. docs/mapping.md gives the error rates."""
    if not _has_contrast(sample):
        return False
    first, second, third = bands = sample.astype(np.float32) + 8  # the offset damps the ratios of shadows
    correlations = np.asarray(np.corrcoef(bands))
    decorrelation_ratio = (1 - correlations[0, 1]) / (1.001 - correlations[1, 2])
    magenta_fraction = np.mean((first > 1.3 * second) & (first > third) & (third > second))
    if magenta_fraction >= 0.3 and decorrelation_ratio > 2:
        return True
    if is_strict:
        return bool(magenta_fraction >= 0.05 and correlations[0, 1] < 0.7 and decorrelation_ratio > 8)
    return bool(
        (magenta_fraction >= 0.01 and correlations[0, 1] < 0.88 and decorrelation_ratio > 6)
        or (magenta_fraction >= 0.02 and decorrelation_ratio > 10)
        or (correlations[0, 1] < 0.85 and decorrelation_ratio > 18)  # dry vegetation is not magenta
    )


def _has_contrast(sample: NDArray[np.uint8]) -> bool:
    return sample.shape[1] >= _MIN_PIXEL_COUNT and bool(sample.std(axis=1).min() >= _MIN_STANDARD_DEVIATION)
