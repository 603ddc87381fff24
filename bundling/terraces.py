"""Draw synthetic streets of terraced houses over real imagery.

Neither the Hérault nor California has them, and a small network confuses their gray texture with stony scrub.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

_SUPERSAMPLING = 2
"""Streets are drawn at this multiple of the resolution, for antialiasing."""


class _StreetCanvas:
    """A canvas with coordinates in meters, on which streets run horizontally."""

    def __init__(self, size: int, pixel_size_meters: float, rng: Generator) -> None:
        self.image = Image.new("RGBA", (size, size))
        self.size_meters = size * pixel_size_meters
        self._draw = ImageDraw.Draw(self.image)
        self._pixel_size_meters = pixel_size_meters
        self._rng = rng

    def draw_rectangle(
        self, left: float, top: float, width: float, depth: float, color: NDArray, alpha: int = 255
    ) -> None:
        corners = np.array([left, top, left + width, top + depth]) / self._pixel_size_meters
        self._draw.rectangle(corners.tolist(), (*color.clip(1, 254).astype(int).tolist(), alpha))

    def sample_gray(self, darkest: float, lightest: float) -> NDArray:
        return np.asarray(self._rng.uniform(darkest, lightest) * self._rng.normal(1, 0.025, 3))

    def draw_clutter(
        self, left: float, top: float, width: float, depth: float, coverage: float, largest: float
    ) -> None:
        """Draw small rectangles that represent cars, dormers, sheds and patios."""
        rng = self._rng
        for _ in range(rng.poisson(coverage * width * depth / (largest / 1.6) ** 2)):
            object_width, object_depth = rng.uniform(largest / 4, largest, 2)
            color = self.sample_gray(30, 240) * (rng.uniform(0.6, 1.3, 3) if rng.random() < 0.06 else 1)
            self.draw_rectangle(
                left + rng.random() * width,
                top + rng.random() * max(0, depth - object_depth),
                object_width,
                object_depth,
                color,
            )

    def draw_city_block(self, left: float, top: float, width: float, depths: NDArray) -> None:
        """Draw a street, two terraces with yards between them, and a cross street."""
        rng = self._rng
        street, house, yards = depths
        paving = self.sample_gray(100, 185)
        road = self.sample_gray(60, 165)
        self.draw_rectangle(left, top, width, street, paving)
        self.draw_rectangle(left, top + 0.2 * street, width, 0.6 * street, road)
        self.draw_clutter(left, top, width, street, rng.uniform(0, 0.2), 3)
        if rng.random() < 0.4:
            self.draw_rectangle(left, top + street + house, width, yards, self.sample_gray(70, 160))
        self.draw_clutter(left, top + street + house, width, yards, rng.uniform(0.2, 1.2), 4)
        self._draw_terrace(left, top + street, width - street, house)
        self._draw_terrace(left, top + street + house + yards, width - street, house)
        self.draw_rectangle(left + width - street, top, street, street + 2 * house + yards, road)

    def _draw_terrace(self, left: float, top: float, width: float, depth: float) -> None:
        rng = self._rng
        roof_hue = np.array([1.5, 0.9, 0.75]) if rng.random() < 0.15 else np.array([1.03, 1, 1])
        roof = self.sample_gray(45, 125) * roof_hue
        shade_factor = rng.uniform(0.55, 1)
        self.draw_rectangle(left, top - (shadow := rng.uniform(1, 6)), width, shadow, self.sample_gray(25, 60), 200)
        for start in np.arange(left, left + width - 5, house_width := rng.uniform(5, 9)):
            house_color = roof * rng.normal(1, 0.07)
            self.draw_rectangle(start, top, house_width, depth / 2, house_color * shade_factor)
            self.draw_rectangle(start, top + depth / 2, house_width, depth / 2, house_color)
        self.draw_clutter(left, top, width - 3, depth, rng.uniform(0, 0.25), 2.5)


def add_terraced_streets(
    rgb: NDArray[np.uint8], is_tree: NDArray, pixel_size_meters: float, rng: Generator
) -> tuple[NDArray[np.uint8], NDArray]:
    """Return the image with streets, and the mask of built-up pixels. Some parks and street trees remain."""
    size = max(is_tree.shape) * _SUPERSAMPLING
    canvas = _StreetCanvas(size * 3 // 2, pixel_size_meters / _SUPERSAMPLING, rng)
    top = 0.0
    built_fraction = rng.uniform(0.3, 0.9)
    while top < canvas.size_meters:
        depths = rng.uniform((7, 8, 4), (18, 14, 24))
        left = -rng.uniform(0, 60)
        while left < canvas.size_meters:
            width = rng.uniform(40, 120)
            if rng.random() < built_fraction:
                canvas.draw_city_block(left, top, width, depths)
            left += width
        top += float(depths @ (1, 2, 1))
    rotated = canvas.image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR).reduce(_SUPERSAMPLING)
    built = np.asarray(rotated, float)[size // 8 :, size // 8 :][: len(rgb), : rgb.shape[1]]
    trunks = is_tree & (rng.random(is_tree.shape) < rng.uniform(0, 0.003) * pixel_size_meters**2)
    crowns = trunks.any() & is_tree & (ndimage.distance_transform_edt(~trunks) * pixel_size_meters < rng.uniform(2, 5))
    alpha = built[..., 3:] / 255 * (1 - ndimage.gaussian_filter(crowns.astype(float), 0.7)[..., None])
    noise = ndimage.gaussian_filter(rng.standard_normal(alpha.shape), rng.uniform(0.5, 2))
    textured = (built[..., :3] * np.exp(noise / noise.std() * rng.uniform(0.02, 0.14))).clip(1, 254)
    return np.asarray(rgb + alpha * (textured - rgb), np.uint8), alpha[..., 0] > 0.5
