"""Synthesize green water, and recolor vegetation and roofs.

FLAIR's only water is a dark lagoon and its trees are dark, so a model trained on it confuses turbid water with lawn,
and light trees with brush. With all of them in one palette, the model must use texture.
"""

import colorsys

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

WATER_TILE_SIZE = 512


def generate_water_tile(rng: Generator) -> NDArray[np.uint8]:
    """Return synthetic water with directional ripples, sun glint and sediment."""
    frequency_y, frequency_x = np.meshgrid(*[np.fft.fftfreq(WATER_TILE_SIZE)] * 2, indexing="ij")
    angle = rng.uniform(0, np.pi)
    wavelength = np.exp(rng.uniform(np.log(5), np.log(36)))
    parallel = frequency_y * np.cos(angle) + frequency_x * np.sin(angle)
    perpendicular = frequency_x * np.cos(angle) - frequency_y * np.sin(angle)
    spectrum = np.exp(
        -(((np.abs(parallel) * wavelength - 1) / rng.uniform(0.4, 0.9)) ** 2)
        - (perpendicular * wavelength / rng.uniform(0.1, 0.8)) ** 2
    )
    ripples = np.fft.ifft2(np.fft.fft2(rng.standard_normal((WATER_TILE_SIZE, WATER_TILE_SIZE))) * spectrum).real
    ripples /= ripples.std()
    wind = _generate_smooth_noise(rng) ** 2 + rng.uniform(0.2, 1)
    glints = (ripples - rng.uniform(0, 2)).clip(0) * rng.uniform(0, 60) * rng.uniform(0.5, 1.5, ripples.shape)
    relief = wind * (ripples * rng.uniform(1, 12) + glints) + rng.normal(0, rng.uniform(0.5, 3), ripples.shape)
    first = _sample_green(rng, 0.58)
    second = _sample_green(rng, 0.58)
    mix = _generate_smooth_noise(rng)[..., None] * rng.random()
    return np.asarray((first + (second - first) * mix + relief[..., None]).clip(1, 254), np.uint8)


def recolor_vegetation(
    rgb: NDArray[np.uint8], is_grass: NDArray, is_tree: NDArray, rng: Generator
) -> NDArray[np.uint8]:
    """Recolor grass and trees for a wetter climate: smooth lawns, and light crowns with soft shadows."""
    recolored = rgb.astype(float)
    lawn = _sample_green(rng, 0.38)
    crown = (lawn + _sample_green(rng, 0.42)) / 2 * rng.uniform(0.55, 1)
    crown_noise = ndimage.gaussian_filter(rng.standard_normal(is_tree.shape), rng.uniform(2, 6))[..., None]
    crown = crown * np.exp(crown_noise / crown_noise.std() * rng.uniform(0, 0.18))
    smoothed = ndimage.gaussian_filter(recolored, (blur := rng.uniform(0, 2.5), blur, 0))
    for mask, color, grain, contrast in ((is_grass, lawn, smoothed, 0.7), (is_tree, crown, rgb, 1.1)):
        if mask.any():
            weight = ndimage.gaussian_filter(mask.astype(float), 1.5)[..., None]
            recolored += weight * (color * (grain / rgb[mask].mean(axis=0)) ** (contrast * rng.uniform(0.3, 1)) - rgb)
    return np.asarray(recolored.clip(1, 254), np.uint8)


def darken_roofs(rgb: NDArray[np.uint8], is_roof: NDArray, rng: Generator) -> NDArray[np.uint8]:
    """Recolor most roofs dark gray, as in northern cities. FLAIR's roofs are red tile."""
    roofs, count = ndimage.label(is_roof)
    luminance = rgb.mean(axis=2) + 1
    means = np.maximum(1, np.bincount(roofs.ravel(), luminance.ravel()) / np.bincount(roofs.ravel()).clip(1))
    grays = rng.uniform(40, 105, (count + 1, 1)) * rng.normal(1, 0.025, (count + 1, 3))
    weight = ndimage.gaussian_filter((is_roof & (rng.random(count + 1) < 0.75)[roofs]).astype(float), 1)[..., None]
    slate = grays[roofs] * ((luminance / means[roofs]) ** rng.uniform(0.5, 1.2))[..., None]
    return np.asarray((rgb + weight * (slate - rgb)).clip(1, 254), np.uint8)


def simulate_satellite_sensor(rgb: NDArray[np.uint8], pixel_size_meters: float, rng: Generator) -> NDArray[np.uint8]:
    """Add the blur, noise, haze and chroma blur of a pansharpened scene."""
    blur_sigma = rng.uniform(0.2, 0.6) / max(pixel_size_meters, 2 * pixel_size_meters - 0.2)
    luminance = rgb.mean(axis=2, keepdims=True)
    color = ndimage.gaussian_filter(rgb - luminance, (2 * blur_sigma, 2 * blur_sigma, 0)) * rng.uniform(0.55, 1)
    grain = ndimage.gaussian_filter(rng.standard_normal(luminance.shape), blur_sigma / 2)
    luminance = ndimage.gaussian_filter(luminance, blur_sigma) + grain / grain.std() * rng.uniform(1, 5)
    haze = rng.uniform(0, 0.3)
    return np.asarray(((1 - haze) * (luminance + color) + haze * 110).clip(1, 254), np.uint8)


def _sample_green(rng: Generator, max_hue: float) -> NDArray:
    hue, saturation, value = rng.uniform((0.2, 0.12, 0.28), (max_hue, 0.55, 0.6))
    return 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, value))


def _generate_smooth_noise(rng: Generator) -> NDArray:
    """Return low-frequency noise in the range 0 to 1."""
    noise = ndimage.zoom(rng.random((5, 5)), WATER_TILE_SIZE / 5, order=3)
    return np.asarray((noise - noise.min()) / np.ptp(noise))
