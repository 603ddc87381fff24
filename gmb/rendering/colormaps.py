"""Colormaps and palettes for continuous values and for changed pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor
from plotly.colors import diverging, sequential

from gmb.classes import NO_DATA, build_palette


@dataclass(frozen=True)
class Colormap:
    """A colormap with fixed limits, so that a color means the same value on every map."""

    colors: Sequence[str]
    vmin: float
    vmax: float

    def __call__(self, values: NDArray) -> NDArray[np.uint8]:
        """Return the RGBA colors of `values`, along a new last axis."""
        stops = np.linspace(self.vmin, self.vmax, len(self.colors))
        channels = np.transpose([ImageColor.getcolor(color, "RGBA") for color in self.colors])
        return np.stack([np.interp(values, stops, channel) for channel in channels], axis=-1).astype(np.uint8)


NDVI_COLORMAP = Colormap(diverging.BrBG, -0.4, 0.8)
CONFIDENCE_COLORMAP = Colormap(sequential.Viridis, 30, 100)
CHANGED_PIXELS_LEGEND = {"changed": "#d55e00"}


def render_changed_pixels(before: NDArray, after: NDArray) -> NDArray[np.uint8]:
    """Return an RGBA image that is transparent except where `before` and `after` differ."""
    return build_palette(list(CHANGED_PIXELS_LEGEND.values()))[np.where(before != after, 0, NO_DATA)]


def build_confidence_palette() -> NDArray[np.uint8]:
    """Return the RGBA color of each uint8 confidence in percent. Values above 100 are transparent."""
    return CONFIDENCE_COLORMAP(np.arange(256)) * (np.arange(256) <= 100)[:, None].astype(np.uint8)
