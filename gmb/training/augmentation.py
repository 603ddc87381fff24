"""Random color augmentations. They take only RGB, so they never alter the NDVI channel."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter

_LEVELS = np.arange(256.0)


def apply_photometric_distortion(image: Image.Image, rng: Generator) -> Image.Image:
    """Apply MMSegmentation's `PhotoMetricDistortion`: four adjustments, each with probability 0.5."""
    adjusts_brightness, adjusts_contrast, adjusts_saturation, adjusts_hue = rng.random(4) < 0.5
    gain = rng.uniform(0.5, 1.5) if adjusts_contrast else 1
    is_contrast_first = rng.random() < 0.5
    levels = (_LEVELS + adjusts_brightness * rng.uniform(-32, 32)).clip(0, 255)
    image = _apply_lookup_tables(image, [levels * (gain if is_contrast_first else 1)] * 3)
    if adjusts_saturation or adjusts_hue:
        hues = (_LEVELS + adjusts_hue * round(rng.uniform(-0.1, 0.1) * 256)) % 256  # ±36°
        saturations = _LEVELS * (rng.uniform(0.5, 1.5) if adjusts_saturation else 1)
        image = _apply_lookup_tables(image.convert("HSV"), [hues, saturations, _LEVELS]).convert("RGB")
    return _apply_lookup_tables(image, [_LEVELS * (1 if is_contrast_first else gain)] * 3)


def apply_sensor_jitter(image: Image.Image, rng: Generator) -> Image.Image:
    """Simulate another aerial sensor: jitter exposure, haze, white balance, gamma, saturation and sharpness."""
    if rng.random() < 0.25:
        return image
    image = ImageEnhance.Color(image).enhance(np.exp(rng.uniform(-0.3, 0.5)))
    if rng.random() < 0.2:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.2)))
    gains = np.exp(rng.uniform(-0.25, 0.2) + rng.normal(0, 0.035, 3))
    haze = rng.uniform(-0.12, 0.12)
    gamma = np.exp(rng.uniform(-0.25, 0.25))
    return _apply_lookup_tables(image, [255 * gain * (haze + (1 - haze) * (_LEVELS / 255) ** gamma) for gain in gains])


def apply_strong_jitter(image: Image.Image, rng: Generator) -> Image.Image:
    """Apply sensor jitter or, with probability 0.5, the wider jitter of raw satellite bands, haze and drone JPEGs."""
    if rng.random() < 0.5:
        return apply_sensor_jitter(image, rng)
    size = image.size
    sharpness_draw = rng.random()
    if sharpness_draw < 0.3:  # simulate upsampling from a lower resolution
        reduced_size = round(size[0] / rng.uniform(1.2, 2.5))
        image = image.resize((reduced_size, reduced_size), Image.Resampling.BILINEAR).resize(
            size, Image.Resampling.BILINEAR
        )
    elif sharpness_draw < 0.5:
        image = ImageEnhance.Sharpness(image).enhance(rng.uniform(1.5, 4))
    image = ImageEnhance.Color(image).enhance(np.exp(rng.uniform(-0.4, 0.9)))
    red_blue_shift = rng.normal(0, 0.12)
    green_shift = rng.normal(0, 0.04)
    gains = np.exp(rng.uniform(-0.35, 0.3) + np.array([red_blue_shift, green_shift, -red_blue_shift]))
    hazes = rng.uniform(-0.15, 0.2) + rng.uniform(0, 0.06) * np.array([-1, 0, 1])  # haze is strongest in blue
    levels = (_LEVELS / 255) ** np.exp(rng.uniform(-0.35, 0.35))
    image = _apply_lookup_tables(
        image, [255 * gain * (haze + (1 - haze) * levels) for gain, haze in zip(gains, hazes, strict=True)]
    )
    if rng.random() < 0.25:
        noise = rng.standard_normal((*size[::-1], 1), np.float32) * rng.uniform(1, 6)
        image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    return image


COLOR_AUGMENTATIONS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "none": lambda image, rng: image,
    "paper": apply_photometric_distortion,
    "sensors": apply_sensor_jitter,
    "strong": apply_strong_jitter,
}


def _apply_lookup_tables(image: Image.Image, lookup_tables: list[NDArray]) -> Image.Image:
    return image.point(np.concatenate(lookup_tables).round().clip(0, 255).astype(int).tolist())
