"""Window positions. They depend only on the scene, so a subregion gets the same prediction as the full extent."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gmb.config import WindowConfig
from gmb.errors import Parameter, PixelSizeError
from gmb.geo.scene import Scene
from gmb.models.metadata import ModelCard
from gmb.models.specs import FamilySpec

DEFAULT_WINDOW_SIZE = 512
DEFAULT_OVERLAP = 32
_MIN_OVERLAP = 16
_FITTED_SIZE_RANGE = (384, 640)
MAX_UPSAMPLING_FACTOR = 2
_OFFSET_ALIGNMENT = 4
"""Window offsets are multiples of this, so that the cells of overlapping windows are aligned."""
_MAX_ENCODER_STRIDE = 32
_SIZE_TOLERANCE = 1.02
"""Tolerance on the model's pixel size range, because the geodesic size differs slightly from the nominal size."""


@dataclass(frozen=True)
class WindowLayout:
    """The windows along one axis of a scene. A cell is one position of the model's logit grid."""

    scene_length: int
    resampled_length: int
    """In model input pixels, like `window_size` and `window_offsets`."""
    window_size: int
    window_offsets: tuple[int, ...]
    output_stride: int

    @classmethod
    def from_config(
        cls, scene_length: int, scale: float, window_config: WindowConfig, family_spec: FamilySpec
    ) -> WindowLayout:
        """Compute the layout of an axis of `scene_length` pixels, at `scale` model input pixels per scene pixel."""
        length = max(1, round(scene_length * scale))
        window_size = window_config.window or DEFAULT_WINDOW_SIZE
        if length <= window_size:
            # Without dynamic shapes each size needs a separate export, so rounding limits the number of exports.
            window_size = (
                max(length, _MAX_ENCODER_STRIDE) if family_spec.supports_dynamic_shapes else _round_up(length, 128)
            )
            return cls(scene_length, length, window_size, (0,), family_spec.output_stride)
        if window_config.window or window_config.stride:
            last_offset = _round_up(length, _OFFSET_ALIGNMENT) - window_size
            stride = window_config.stride or max(
                window_size - DEFAULT_OVERLAP, _round_up(window_size / 2, _OFFSET_ALIGNMENT)
            )
            return cls(
                scene_length,
                length,
                window_size,
                (*range(0, last_offset, stride), last_offset),
                family_spec.output_stride,
            )
        window_count, window_size = _fit_windows(length)
        last_offset = max(0, _round_up(length, _OFFSET_ALIGNMENT) - window_size)
        offsets = np.linspace(0, last_offset / _OFFSET_ALIGNMENT, window_count).round().astype(int) * _OFFSET_ALIGNMENT
        return cls(scene_length, length, window_size, tuple(offsets.tolist()), family_spec.output_stride)

    @property
    def window_cell_count(self) -> int:
        return math.ceil(self.window_size / self.output_stride)

    def get_window_cell_range(self, index: int) -> tuple[int, int]:
        """Return the half-open range of cells that window `index` covers."""
        first = self.window_offsets[index] // self.output_stride
        return first, first + self.window_cell_count

    def get_scene_span(self, index: int) -> tuple[float, float, int]:
        """Return the start and stop of window `index` in scene pixels, and its unpadded length in input pixels."""
        start = self.window_offsets[index]
        stop = min(start + self.window_size, self.resampled_length)
        return (
            start * self.scene_length / self.resampled_length,
            stop * self.scene_length / self.resampled_length,
            stop - start,
        )

    def get_cell_coordinates(self, start: int, stop: int) -> NDArray[np.float64]:
        """Return the centers of the scene pixels from `start` to `stop`, in cell coordinates."""
        cells_per_pixel = self.resampled_length / self.scene_length * self.window_cell_count / self.window_size
        return ((np.arange(start, stop) + 0.5) * cells_per_pixel - 0.5).clip(0, self.get_window_cell_range(-1)[1] - 1)

    def get_source_cell_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the half-open range of cells from which the pixels from `start` to `stop` are interpolated."""
        first_cell = math.floor(self.get_cell_coordinates(start, start + 1)[0])
        last_cell = math.ceil(self.get_cell_coordinates(stop - 1, stop)[0])
        return first_cell, last_cell + 1

    def find_overlapping_windows(self, start: int, stop: int) -> range:
        """Return the indices of the windows that contribute to the scene pixels from `start` to `stop`."""
        first, end = self.get_source_cell_range(start, stop)
        return range(
            bisect_right(self.window_offsets, (first - self.window_cell_count) * self.output_stride),
            bisect_left(self.window_offsets, end * self.output_stride),
        )

    def get_interpolation_weights(self, pixel: int) -> dict[int, dict[int, float]]:
        """Return the weight of each cell in a scene `pixel`, by window index and then by cell index in the window."""
        position = float(self.get_cell_coordinates(pixel, pixel + 1)[0])
        weights = dict[int, dict[int, float]]()
        for cell in range(*self.get_source_cell_range(pixel, pixel + 1)):
            cell_indices = {
                window: cell - self.get_window_cell_range(window)[0]
                for window in self.find_overlapping_windows(pixel, pixel + 1)
            }
            cell_indices = {
                window: cell_index
                for window, cell_index in cell_indices.items()
                if 0 <= cell_index < self.window_cell_count
            }
            scale = (1 - abs(position - cell)) / float(self.blend_weights[list(cell_indices.values())].sum())
            for window, cell_index in cell_indices.items():
                weights.setdefault(window, {})[cell_index] = scale * float(self.blend_weights[cell_index])
        return weights

    @cached_property
    def blend_weights(self) -> NDArray[np.float32]:
        """The weight of each cell of a window. It decreases across the overlap, where the model has least context."""
        overlap = self.window_size - max(np.diff(self.window_offsets), default=self.window_size)
        taper_length = np.clip(overlap / self.output_stride, 0.5, self.window_cell_count / 2)
        cell_centers = np.arange(self.window_cell_count) + 0.5
        taper_positions = np.minimum(cell_centers, cell_centers[::-1]) / taper_length
        return (np.sin(taper_positions.clip(max=1) * np.pi / 2) ** 2).astype(np.float32)


def compute_resampling_scale(scene: Scene, card: ModelCard, *, resample: bool) -> tuple[tuple[float, float], str]:
    """Return the model input pixels per scene pixel in y and x, and a description of that choice.

    Raises:
        PixelSizeError: If the scene needs upsampling by more than `MAX_UPSAMPLING_FACTOR`.
    """
    if not resample:
        return (1, 1), "none, as asked"
    if card.pixel_sizes is None:
        return (1, 1), "none: the model does not record the pixel sizes that it was trained on"
    min_size, max_size = card.pixel_sizes
    training_range = f"{min_size:.2g} to {max_size:.2g} m"
    if scene.pixel_size is None:
        return (1, 1), f"none: the pixel size is unknown, and the model was trained on {training_range}"
    y_size, x_size = scene.pixel_size
    size = math.sqrt(y_size * x_size)
    if size > max_size * MAX_UPSAMPLING_FACTOR * _SIZE_TOLERANCE:
        raise PixelSizeError(
            t"{scene.name} has pixels of {size:.3g} m. The model was trained on {training_range} and accepts at most "
            t"{max_size * MAX_UPSAMPLING_FACTOR:.2g} m. "
            t"To predict at this pixel size anyway, use {Parameter('resample', value=False)}."
        )
    is_square = max(y_size, x_size) < 1.1 * min(y_size, x_size)
    if is_square and min_size / _SIZE_TOLERANCE <= size <= max_size * _SIZE_TOLERANCE:
        return (1, 1), f"none needed: the model was trained on {training_range}"
    target_size = min(max(size, min_size), max_size)
    return (
        y_size / target_size,
        x_size / target_size,
    ), f"to {target_size:.3g} m, as the model was trained on {training_range}"


def get_low_discrepancy_order(count: int) -> list[int]:
    """Return a permutation of `range(count)` in which every prefix is evenly spread (golden ratio sequence)."""
    return list(np.argsort((np.arange(count) * 0.618034 + 0.5) % 1).tolist())


def _fit_windows(length: int) -> tuple[int, int]:
    """Return the window count and size that cover `length` at the lowest cost. A fixed size can waste a window."""
    min_size, max_size = _FITTED_SIZE_RANGE
    counts = range(max(1, length // max_size), length // (min_size - _MIN_OVERLAP) + 2)
    sizes = ((count, (length + (count - 1) * _MIN_OVERLAP) / count) for count in counts)
    candidates = (
        (count, _round_up(max(size, min_size), _MAX_ENCODER_STRIDE)) for count, size in sizes if size <= max_size
    )
    # Attention raises the cost per pixel by about 10% for every 250 pixels of window size.
    return min(candidates, key=lambda candidate: candidate[0] * candidate[1] * (1 + candidate[1] / 2500))


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
