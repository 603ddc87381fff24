"""Blend the logits of overlapping windows and interpolate them to the scene's resolution."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from gmb.classes import NO_DATA
from gmb.geo.grid import PixelBounds
from gmb.inference.windows import WindowLayout
from gmb.models.metadata import ModelCard

_STRIP_VALUE_COUNT = 2**17
"""The number of floats per strip, which must fit in the CPU cache."""
_OOD_DECIMATION_FACTOR = 8


def _compute_classes(logits: NDArray) -> NDArray:
    class_indices = np.zeros(logits.shape[1:], np.uint8)
    max_logits = logits[0]
    for index, class_logits in enumerate(logits[1:], 1):  # several times faster than argmax over a short first axis
        np.maximum(class_indices, (class_logits > max_logits) * np.uint8(index), out=class_indices)
        max_logits = np.maximum(max_logits, class_logits)
    return class_indices[None]


def _compute_probabilities(logits: NDArray) -> NDArray:
    exponentials = np.exp(logits - logits.max(axis=0))
    return (exponentials * (100 / exponentials.sum(axis=0)) + 0.5).astype(np.uint8)


def _compute_confidence(logits: NDArray) -> NDArray:
    return _compute_probabilities(logits).max(axis=0, keepdims=True)


LAYER_FUNCTIONS: dict[str, Callable[[NDArray], NDArray]] = {
    "classes": _compute_classes,
    "probabilities": _compute_probabilities,
    "confidence": _compute_confidence,
}
"""Functions from logits to a uint8 layer (bands, rows, columns). Probabilities and confidence are percentages."""


class LogitAccumulator:
    """Weighted sum of the window logits that cover one block. A cell is one position of the logit grid."""

    def __init__(
        self, block: PixelBounds, row_layout: WindowLayout, column_layout: WindowLayout, card: ModelCard
    ) -> None:
        self.block = block
        self._row_layout = row_layout
        self._column_layout = column_layout
        top, bottom = row_layout.get_source_cell_range(*block.axis_ranges[0])
        left, right = column_layout.get_source_cell_range(*block.axis_ranges[1])
        self._cell_bounds = PixelBounds(top, left, bottom, right)
        self._class_count = len(card.classes)
        channel_count = self._class_count + 1 if card.familiarity_width else self._class_count  # the OOD score is last
        self._sums = np.zeros((channel_count, *self._cell_bounds.shape), np.float32)
        self._weights = np.zeros(self._cell_bounds.shape, np.float32)

    def add_window(self, window: tuple[int, int], logits: NDArray) -> None:
        """Add the `logits` (channels, cell rows, cell columns) of the window at index `window` (row, column)."""
        top, bottom = self._row_layout.get_window_cell_range(window[0])
        left, right = self._column_layout.get_window_cell_range(window[1])
        window_cells = PixelBounds(top, left, bottom, right)
        if overlap := window_cells.intersect(self._cell_bounds):
            rows, columns = overlap.to_slices(window_cells)
            target_slices = overlap.to_slices(self._cell_bounds)
            weights = np.outer(self._row_layout.blend_weights[rows], self._column_layout.blend_weights[columns])
            self._sums[:, *target_slices] += logits[:, rows, columns] * weights
            self._weights[target_slices] += weights

    def compute_layers(self, names: Iterable[str], valid_mask: NDArray[np.bool_]) -> dict[str, NDArray[np.uint8]]:
        """Return the named `LAYER_FUNCTIONS` at the scene's resolution, with `NO_DATA` outside `valid_mask`."""
        logits = self._sums[: self._class_count] / self._weights.clip(1e-20)
        y_coordinates, x_coordinates = self._get_cell_coordinates()
        x_upsampled = _interpolate_axis(logits, x_coordinates, axis=2)
        strips: dict[str, list[NDArray]] = {name: [] for name in names}
        strip_height = max(1, _STRIP_VALUE_COUNT // (len(logits) * len(x_coordinates)))
        for start in range(0, len(y_coordinates), strip_height):
            upsampled = _interpolate_axis(x_upsampled, y_coordinates[start : start + strip_height], axis=1)
            for name, layer_strips in strips.items():
                layer_strips.append(LAYER_FUNCTIONS[name](upsampled))
        layers = {name: np.concatenate(layer_strips, axis=1) for name, layer_strips in strips.items()}
        if not valid_mask.all():
            for layer in layers.values():
                layer[:, ~valid_mask] = NO_DATA
        return layers

    def count_ood_pixels(self, valid_mask: NDArray[np.bool_]) -> int:
        """Estimate the number of valid pixels that are out of distribution, from a decimated sample."""
        decimate = np.s_[::_OOD_DECIMATION_FACTOR]
        cell_indices = [coordinates[decimate].round().astype(np.intp) for coordinates in self._get_cell_coordinates()]
        is_ood = np.asarray((self._sums[self._class_count :] > self._weights).any(axis=0))[np.ix_(*cell_indices)]
        valid_samples = is_ood[valid_mask[decimate, decimate]]
        return round(valid_samples.mean() * np.count_nonzero(valid_mask)) if valid_samples.size else 0

    def _get_cell_coordinates(self) -> tuple[NDArray, NDArray]:
        """Return the y and x coordinates of the block's pixels, in cells from the block's first cell."""
        return (
            self._row_layout.get_cell_coordinates(*self.block.axis_ranges[0]) - self._cell_bounds.top,
            self._column_layout.get_cell_coordinates(*self.block.axis_ranges[1]) - self._cell_bounds.left,
        )


def _interpolate_axis(values: NDArray, coordinates: NDArray, axis: int) -> NDArray:
    lower_indices = coordinates.astype(np.intp)
    fractions = (coordinates - lower_indices).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    result = values.take(lower_indices, axis, mode="clip")
    increment = values.take(lower_indices + 1, axis, mode="clip")
    increment -= result
    increment *= fractions
    result += increment
    return result
