"""Map layers that compare two models, or a model and the labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from gmb.classes import NO_DATA, build_class_lookup, build_palette
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.raster_io import get_decimated_shape
from gmb.rendering.layers import FileLayer
from gmb.rendering.tiles import Layer, get_display_grid
from gmb.storage.hashing import compute_short_digest

_PANEL_SIZE = 640
_MARGIN_SIZE = 36


class CategoricalStyle(NamedTuple):
    legend: Mapping[str, str]
    """The color of each category, by its label."""
    compute_masks: Callable[..., list[NDArray]]
    """Takes each source's class indices and returns one mask per category. The first matching category wins."""


DISAGREEMENT_STYLE = CategoricalStyle({"they disagree": "#d55e00"}, lambda a, b: [a != b])
ERROR_STYLE = CategoricalStyle({"wrong": "#d55e00"}, lambda predicted, labels: [predicted != labels])
CORRECTNESS_STYLE = CategoricalStyle(
    {"only A is right": "#0072b2", "only B is right": "#e69f00", "they differ, and both are wrong": "#000000"},
    lambda a, b, labels: [(a != b) & (a == labels), (a != b) & (b == labels), a != b],
)


class LabelSource:
    """The labels of a dataset sample, readable like a `FileLayer`."""

    def __init__(self, dataset: SegmentationDataset, sample: Sample) -> None:
        self._dataset = dataset
        self._sample = sample
        self.cache_key = compute_short_digest(str(sample.paths.image_path), tuple(sample.bounds), dataset.signature)
        self.grid = get_display_grid(sample.scene.grid).get_subgrid(sample.bounds)

    def read_values(self, box: PixelBounds, decimation_factor: float) -> NDArray[np.uint8]:
        labels = self._dataset.read_labels(
            self._sample, box.translate(self._sample.bounds.top, self._sample.bounds.left)
        )
        return np.asarray(
            Image.fromarray(labels).resize(get_decimated_shape(box, decimation_factor)[::-1], Image.Resampling.NEAREST)
        )


ClassSource = tuple[FileLayer | LabelSource, Sequence[int]]
"""A source of class indices, and the index of each of its classes among the compared classes."""


class CategoricalLayer:
    """A layer that colors each pixel by comparing sources on the same grid."""

    is_imagery = False

    def __init__(self, style: CategoricalStyle, sources: Sequence[ClassSource]) -> None:
        self._style = style
        self._sources = sources
        self.cache_key = compute_short_digest(
            style.legend, [(source.cache_key, class_indices) for source, class_indices in sources]
        )
        self.grid = sources[0][0].grid

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        categories, _ = self._read_categories(box, decimation_factor)
        palette = build_palette(list(self._style.legend.values()))
        return palette.take(categories, axis=0), self.grid.get_subgrid(box, categories.shape)

    def compute_fractions(self) -> dict[str, float]:
        """Return each category's fraction of the valid pixels, from an even sample of at most four million."""
        categories, valid_mask = self._read_categories(
            self.grid.pixel_bounds, max(1, np.sqrt(self.grid.height * self.grid.width) / 2048)
        )
        return {
            name: np.count_nonzero(categories == index) / max(1, valid_mask.sum())
            for index, name in enumerate(self._style.legend)
        }

    def _read_categories(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], NDArray]:
        classes = [
            build_class_lookup(class_indices).take(source.read_values(box, decimation_factor))
            for source, class_indices in self._sources
        ]
        valid_mask = np.all([indices != NO_DATA for indices in classes], axis=0)
        masks = [mask & valid_mask for mask in self._style.compute_masks(*classes)]
        return np.select(masks, list(np.arange(len(masks), dtype=np.uint8)), NO_DATA), valid_mask


def build_class_style(colors: Mapping[str, str]) -> CategoricalStyle:
    return CategoricalStyle(colors, lambda classes: [classes == index for index in range(len(colors))])


def render_comparison_figure(image: Layer, area: PixelBounds, panels: Mapping[str, Layer | None]) -> Image.Image:
    """Render `area` of `image` once per panel, under that panel's layer. The layers must cover exactly `area`."""
    decimation_factor = max(1, max(area.shape) / _PANEL_SIZE)
    size = tuple(max(1, length * _PANEL_SIZE // max(area.shape)) for length in area.shape[::-1])
    background = Image.fromarray(image.render_rgba(area, decimation_factor)[0]).resize((size[0], size[1]))
    figure = Image.new(
        "RGB", ((_PANEL_SIZE + _MARGIN_SIZE) * len(panels) - _MARGIN_SIZE, background.height + _MARGIN_SIZE), "white"
    )
    for index, (title, layer) in enumerate(panels.items()):
        corner = index * (_PANEL_SIZE + _MARGIN_SIZE), _MARGIN_SIZE
        figure.paste(background, corner, background)
        if layer:
            overlay = Image.fromarray(layer.render_rgba(layer.grid.pixel_bounds, decimation_factor)[0]).resize(
                background.size, Image.Resampling.NEAREST
            )
            figure.paste(overlay, corner, overlay.getchannel("A").point(lambda alpha: alpha * 0.7))
        ImageDraw.Draw(figure).text((corner[0], 4), title, "black", font_size=22)
    return figure
