"""Sample training crops from the rasters. Each crop depends only on the seed, the step and its batch index."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from gmb.classes import NO_DATA
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.geo.grid import PixelBounds
from gmb.geo.image_data import ImageData
from gmb.geo.scene import Scene
from gmb.inference.windows import MAX_UPSAMPLING_FACTOR
from gmb.models.registry import Architecture
from gmb.training.augmentation import COLOR_AUGMENTATIONS
from gmb.training.config import TrainingConfig
from gmb.training.memory_gate import read_with_gate_index

_MAX_ATTEMPTS = 10


class Batch(NamedTuple):
    """One crop, or a batch of them along a first axis."""

    pixels: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    gate_index: NDArray[np.float32]
    """Computed before color augmentation. NaN where it is unavailable."""
    valid_mask: NDArray[np.bool_]
    teacher_pixels: NDArray[np.uint8]
    """The same crop with an independent color augmentation if there is a teacher, else equal to `pixels`."""

    @classmethod
    def make_synthetic(cls, pixels: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Batch:
        """Build a batch with all pixels valid and a gate index of 1, for timing a step."""
        return cls(pixels, labels, np.ones(labels.shape, np.float32), np.ones(labels.shape, bool), pixels)


class SamplingConfig(NamedTuple):
    """The fields of `TrainingConfig` that `CropSampler` can read. Configs that agree on them give the same crops."""

    seed: int
    batch: int
    crop: int
    pool: int | None
    smallest_scale: float
    largest_scale: float
    log_scales: bool
    class_cap: float
    turns: bool
    colours: str
    teacher: str | None
    unlabelled: str | None

    @classmethod
    def from_training_config(cls, config: TrainingConfig) -> Self:
        return cls._make(getattr(config, name) for name in cls._fields)

    def get_scale_range(self, pixel_size_ratio: float) -> tuple[float, float]:
        """Return the scale factor range for an image whose pixel size is `pixel_size_ratio` times the median."""
        max_scale = max(self.largest_scale, MAX_UPSAMPLING_FACTOR)
        smallest_scale = min(max_scale, self.smallest_scale * pixel_size_ratio)
        largest_scale = min(max_scale, self.largest_scale * pixel_size_ratio)
        return smallest_scale, largest_scale


class SamplingRegion(NamedTuple):
    scene: Scene
    bounds: PixelBounds
    sample: Sample | None
    """None for imagery with no labels."""


class CropSampler:
    """Samples augmented crops, choosing each image with probability proportional to its area."""

    def __init__(self, dataset: SegmentationDataset, config: TrainingConfig, architecture: Architecture) -> None:
        self._dataset = dataset
        self._config = SamplingConfig.from_training_config(config)
        self._architecture = architecture
        unlabeled_path = self._config.unlabelled
        self.unlabeled_scenes = dataset.open_unlabeled_scenes(unlabeled_path) if unlabeled_path else []
        self._regions = [SamplingRegion(sample.scene, sample.bounds, sample) for sample in dataset.get_split("train")]
        self._regions += [SamplingRegion(scene, scene.grid.pixel_bounds, None) for scene in self.unlabeled_scenes]
        areas = np.array([math.prod(region.bounds.shape) for region in self._regions], float)
        if self.unlabeled_scenes:  # cap the unlabelled imagery at half of the crops
            unlabeled_areas = areas[-len(self.unlabeled_scenes) :]
            unlabeled_areas *= min(1, (areas.sum() - unlabeled_areas.sum()) / unlabeled_areas.sum())
        self._cumulative_probabilities = areas.cumsum() / areas.cumsum()[-1]
        pixel_sizes = np.array(
            [math.sqrt(math.prod(region.scene.pixel_size or (math.nan,))) for region in self._regions]
        )
        labeled_count = len(dataset.get_split("train"))
        median_pixel_size = np.quantile(
            pixel_sizes[:labeled_count], 0.5, weights=areas[:labeled_count], method="inverted_cdf"
        )
        pixel_size_ratios = np.nan_to_num(pixel_sizes / median_pixel_size, nan=1).round(2)
        self._scale_ranges = np.array([self._config.get_scale_range(ratio) for ratio in pixel_size_ratios])
        # An unknown pixel size is skipped for an unlabelled image. For a labelled one it makes the range unknown.
        self._crop_pixel_sizes = (pixel_sizes[:, None] / self._scale_ranges)[
            (np.arange(len(pixel_sizes)) < labeled_count) | np.isfinite(pixel_sizes)
        ]

    @property
    def pixel_size_range(self) -> tuple[float, float] | None:
        """The minimum and maximum pixel size of a crop in metres, or None if a labelled image's is unknown."""
        finest = round(float(self._crop_pixel_sizes.min()), 4)
        coarsest = round(float(self._crop_pixel_sizes.max()), 4)
        return None if math.isnan(finest) else (finest, coarsest)

    def iter_batches(
        self, steps: Iterable[int], worker_count: int, crop_indices: range | None = None
    ) -> Iterator[Batch]:
        """Yield the batches of `steps`, prefetched in threads. `crop_indices` selects a subset of each batch."""
        pool = ThreadPoolExecutor(worker_count, "crops")
        try:
            yield from pool.map(
                partial(self.sample_batch, crop_indices=crop_indices), steps, buffersize=2 * worker_count
            )
        finally:
            pool.shutdown(cancel_futures=True)

    def sample_batch(self, step: int, crop_indices: range | None = None) -> Batch:
        crops = [self.sample_crop(step, index) for index in crop_indices or range(self._config.batch)]
        return Batch(*map(np.stack, zip(*crops, strict=True)))

    def sample_crop(self, step: int, index: int) -> Batch:
        config = self._config
        rng = step_rng = np.random.default_rng([config.seed, step, index])
        if config.pool:  # the same for every seed, so that runs share their cached features
            rng = np.random.default_rng(step_rng.integers(config.pool))
        scene, bounds, labels = self._sample_window(rng)
        pixels = read_with_gate_index(scene, bounds, labels.shape, self._architecture.memory)
        gate_index = np.where(
            pixels.valid_mask, np.float32("nan") if pixels.spectral_index is None else pixels.spectral_index, np.nan
        )
        layers = (
            self._pad_to_crop(np.where(pixels.valid_mask, labels, NO_DATA), NO_DATA),
            self._pad_to_crop(gate_index, np.nan),
            self._pad_to_crop(pixels.valid_mask, fill_value=False),
        )
        if self._architecture.ndvi_input:
            pixels = scene.read_resampled(bounds, labels.shape, spectral_index="ndvi")
        else:
            pixels = replace(pixels, spectral_index=None)
        pixels = pixels.fill_nodata_by_reflection().pad_to_shape((config.crop, config.crop))
        teacher_pixels = self._augment_colors(pixels, rng)
        y_step, x_step, transpose_sign = rng.choice((1, -1), 3)
        student_pixels = self._augment_colors(pixels, step_rng) if config.teacher else teacher_pixels
        pixel_indices = np.arange(config.crop**2).reshape(config.crop, -1)[::y_step, ::x_step]
        pixel_indices = np.ascontiguousarray(pixel_indices.T if config.turns and transpose_sign < 0 else pixel_indices)
        # `take` is several times faster than copying a flipped view, whose contiguous runs are 3 bytes long.
        return Batch._make(
            layer.reshape(-1, *layer.shape[2:]).take(pixel_indices, 0)
            for layer in (student_pixels, *layers, teacher_pixels)
        )

    def _pad_to_crop(self, layer: NDArray, fill_value: float) -> NDArray:
        return np.pad(layer, [(0, self._config.crop - length) for length in layer.shape], constant_values=fill_value)

    def _augment_colors(self, pixels: ImageData, rng: Generator) -> NDArray[np.uint8]:
        rgb = COLOR_AUGMENTATIONS[self._config.colours](Image.fromarray(pixels.rgb), rng)
        return replace(pixels, rgb=np.asarray(rgb)).to_model_input()

    def _sample_window(self, rng: Generator) -> tuple[Scene, PixelBounds, NDArray[np.uint8]]:
        config = self._config
        region_index = int(np.searchsorted(self._cumulative_probabilities, rng.random()))
        scene, region_bounds, sample = self._regions[region_index]
        scales = self._scale_ranges[region_index]
        scale = math.exp(rng.uniform(*np.log(scales))) if config.log_scales else rng.uniform(*scales)
        rows, columns = (min(length, round(config.crop / scale)) for length in region_bounds.shape)
        height, width = (min(config.crop, math.ceil(length * scale)) for length in (rows, columns))
        if rows == columns == round(config.crop / scale):
            height = width = config.crop
        for _ in range(_MAX_ATTEMPTS):
            top = int(rng.integers(region_bounds.top, region_bounds.bottom - rows + 1))
            left = int(rng.integers(region_bounds.left, region_bounds.right - columns + 1))
            bounds = PixelBounds(top, left, top + rows, left + columns)
            if sample is None:
                return scene, bounds, np.full((height, width), NO_DATA, np.uint8)
            label_image = Image.fromarray(self._dataset.read_labels(sample, bounds))
            labels = label_image.resize((width, height), Image.Resampling.NEAREST)
            counts = labels.histogram()[:NO_DATA]
            if 0 < max(counts) <= config.class_cap * sum(counts):
                break
        return scene, bounds, np.asarray(labels)
