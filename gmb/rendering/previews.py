"""Previews of a few fixed crops with their labels and a model's predictions."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gmb.classes import NO_DATA, build_class_palette
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.geo.grid import PixelBounds
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.storage.atomic import write_atomically

PREVIEW_SIZE = 256


def select_preview_crops(
    dataset: SegmentationDataset, split: str, crop_count: int = 4
) -> list[tuple[Sample, PixelBounds]]:
    """Select crops deterministically, from different samples if possible.

    Of four random candidates per crop, it prefers the least overlap and then the most balanced classes.
    """
    samples = dataset.get_split(split)
    rng = np.random.default_rng(0)
    crops: list[tuple[Sample, PixelBounds]] = []
    for index in np.linspace(0, len(samples) - 1, crop_count).round().astype(int):
        sample = samples[index]
        rows, columns = (min(PREVIEW_SIZE, length) for length in sample.bounds.shape)
        corners = rng.integers(
            sample.bounds[:2], (sample.bounds.bottom - rows + 1, sample.bounds.right - columns + 1), (4, 2)
        )
        boxes = [PixelBounds(top, left, top + rows, left + columns) for top, left in corners.tolist()]
        class_balances = [
            np.sqrt(np.bincount(dataset.read_labels(sample, box).ravel())[:NO_DATA]).sum() for box in boxes
        ]
        selected_boxes = [box for crop_sample, box in crops if crop_sample is sample]
        overlap_areas = [
            sum(math.prod(overlap.shape) for selected_box in selected_boxes if (overlap := box.intersect(selected_box)))
            for box in boxes
        ]
        crops.append((sample, boxes[int(np.lexsort([np.negative(class_balances), np.array(overlap_areas)])[0])]))
    return crops


def render_image_strip(crops: Sequence[tuple[Sample, PixelBounds]]) -> Image.Image:
    return _concatenate_images([sample.scene.read_image(box).rgb for sample, box in crops])


def render_class_strip(class_maps: Sequence[NDArray], class_names: Sequence[str]) -> Image.Image:
    return _concatenate_images([build_class_palette(class_names)[class_map] for class_map in class_maps])


def render_class_overlay(predictor: SlidingWindowPredictor) -> Image.Image:
    """Predict a small scene and blend the class colors over its image."""
    image = Image.fromarray(predictor.scene.read_image(predictor.scene.grid.pixel_bounds).rgb)
    return Image.blend(
        image, Image.fromarray(build_class_palette(predictor.card.classes)[predictor.predict_classes(), :3]), 0.55
    )


def save_image(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path)


def _concatenate_images(images: Sequence[NDArray], gap: int = 6) -> Image.Image:
    """Concatenate `images` horizontally, `gap` pixels apart."""
    strip = Image.new("RGBA", ((PREVIEW_SIZE + gap) * len(images) - gap, max(map(len, images))))
    for index, image in enumerate(images):
        strip.paste(Image.fromarray(image), (index * (PREVIEW_SIZE + gap), 0))
    return strip
