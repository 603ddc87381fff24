"""Sliding-window prediction, the single inference path of the dashboard, the CLI and evaluation."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmb.classes import NO_DATA
from gmb.config import WindowConfig
from gmb.errors import ModelError, Parameter, SceneError
from gmb.geo.gdal_environment import limit_block_cache
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene, list_data_blocks
from gmb.inference.backends.base import InferenceBackend, InferenceSession
from gmb.inference.blending import LogitAccumulator
from gmb.inference.windows import MAX_UPSAMPLING_FACTOR, WindowLayout, compute_resampling_scale
from gmb.progress import ProgressCallback, ignore_progress

WindowIndex = tuple[int, int]
"""The row index and the column index of a window."""

BLOCK_SHAPE = (1024, 2048)
"""In model input pixels. Each block is predicted, saved and resumed independently of the others."""
_MAX_BLOCK_SHAPE = (4096, 8192)
_MIN_CACHE_BYTES = 32 * 2**20
_MAX_CACHE_BYTES = 768 * 2**20
_GROUP_COLUMN_COUNT = 8
"""The width of a `BlockGroup` in blocks. It keeps memory use independent of the scene's width."""


class PredictedBlock(NamedTuple):
    bounds: PixelBounds
    layers: dict[str, NDArray[np.uint8]]
    """Empty if the block has no valid pixel."""
    ood_pixel_count: int
    """The number of pixels that are out of distribution for the model."""


class _WindowBatch(NamedTuple):
    block: PixelBounds
    windows: list[WindowIndex]
    completed_fraction: float
    """The fraction of the block that is complete after this batch: exactly 1 for its last batch."""


class SlidingWindowPredictor:
    """Run a backend on the overlapping windows of a scene, and blend the logits block by block."""

    def __init__(self, scene: Scene, backend: InferenceBackend, window_config: WindowConfig | None = None) -> None:
        self.scene = scene
        self.backend = backend
        self.card = backend.card
        window_config = window_config or WindowConfig()
        self.window_config = window_config
        self.input_description = scene.describe_reader()  # raises band and data errors before pixel size errors
        if self.card.architecture.ndvi_input and not scene.has_ndvi:
            raise SceneError(
                t"The model takes NDVI as a fourth channel, and {scene.name} has no near-infrared band. "
                t"If it has NIR or stored NDVI, name the band with {Parameter('bands')}, such as red,green,blue,ndvi."
            )
        scale, self.input_description["Resampling"] = compute_resampling_scale(
            scene, self.card, resample=window_config.resample
        )
        if window_config.resample and self.card.pixel_sizes:
            scene.check_source_pixel_sizes(MAX_UPSAMPLING_FACTOR * self.card.pixel_sizes[1])
        family_spec = self.card.architecture.family_spec
        self.row_layout = WindowLayout.from_config(scene.grid.height, scale[0], window_config, family_spec)
        self.column_layout = WindowLayout.from_config(scene.grid.width, scale[1], window_config, family_spec)
        self.window_shape = self.row_layout.window_size, self.column_layout.window_size
        self.block_shape = tuple(
            min(max_size, 512 * max(1, round(size / factor / 512)))
            for size, factor, max_size in zip(BLOCK_SHAPE, scale, _MAX_BLOCK_SHAPE, strict=True)
        )

    def list_blocks(self, area: PixelBounds | None = None) -> list[PixelBounds]:
        """List the blocks of `area` that may contain data, ordered by block group."""
        blocks = list_data_blocks(self.scene, area or self.scene.grid.pixel_bounds, self.block_shape)
        return sorted(blocks, key=self._get_group_index)

    def reserve_block_cache(self) -> AbstractContextManager[None]:
        """Size GDAL's block cache to hold the decoded pixels that the next row of blocks reads."""
        row_count = min(2 * self.block_shape[0], self.scene.grid.height)
        return limit_block_cache(min(_MIN_CACHE_BYTES + self.scene.estimate_cache_bytes(row_count), _MAX_CACHE_BYTES))

    def create_session(self) -> InferenceSession:
        """Prepare the backend for this scene's window shape."""
        window_count = len(self.row_layout.window_offsets) * len(self.column_layout.window_offsets)
        return self.backend.create_session(self.window_shape, window_count)

    def predict_blocks(
        self,
        blocks: Sequence[PixelBounds],
        layer_names: Sequence[str] = ("classes",),
        progress: ProgressCallback = ignore_progress,
    ) -> Iterator[PredictedBlock]:
        """Predict `blocks` in the given order. A window that overlaps several blocks of a group is inferred once."""
        total = sum(math.prod(block.shape) for block in blocks)
        done = 0
        for _, group_blocks in groupby(blocks, self._get_group_index):
            block_group = BlockGroup(self, list(group_blocks))
            for batch, window_logits in self._infer_batches(block_group):
                block_group.add_logits(batch.block, window_logits)
                pixel_count = math.prod(batch.block.shape)
                if batch.completed_fraction == 1:
                    accumulator = block_group.finish_block(batch.block)
                    valid_mask = self.scene.read_valid_mask(batch.block)
                    yield PredictedBlock(
                        batch.block,
                        accumulator.compute_layers(layer_names, valid_mask) if valid_mask.any() else {},
                        accumulator.count_ood_pixels(valid_mask),
                    )
                progress("Mapping", done + int(batch.completed_fraction * pixel_count), total)
                if batch.completed_fraction == 1:
                    done += pixel_count

    def predict_classes(self, area: PixelBounds | None = None) -> NDArray[np.uint8]:
        """Return the class indices (rows, columns) of an `area` that fits in memory. The default is the full scene."""
        return self.predict_layers(area or self.scene.grid.pixel_bounds, ("classes",))["classes"]

    def predict_layers(
        self, area: PixelBounds, names: Sequence[str], progress: ProgressCallback = ignore_progress
    ) -> dict[str, NDArray[np.uint8]]:
        """Return single-band layers (rows, columns) by name, for an `area` that fits in memory."""
        area_layers = {name: np.full(area.shape, NO_DATA, np.uint8) for name in names}
        for block, block_layers, _ in self.predict_blocks(self.list_blocks(area), names, progress):
            for name, layer in block_layers.items():
                area_layers[name][block.to_slices(area)] = layer[0]
        return area_layers

    def _get_group_index(self, block: PixelBounds) -> int:
        return block.left // (self.block_shape[1] * _GROUP_COLUMN_COUNT)

    def _infer_batches(self, block_group: BlockGroup) -> Iterator[tuple[_WindowBatch, dict[WindowIndex, NDArray]]]:
        """Yield each batch and its logits. Worker threads read and infer ahead while the caller blends and writes."""
        session = self.create_session()
        executor = ThreadPoolExecutor(session.worker_count, "window")
        try:
            yield from executor.map(
                lambda batch: (batch, self._infer_windows(session, batch.windows)),
                block_group.iterate_batches(session.batch_size),
                buffersize=3 * session.worker_count,
            )
        finally:
            executor.shutdown(cancel_futures=True)

    def _infer_windows(self, session: InferenceSession, windows: list[WindowIndex]) -> dict[WindowIndex, NDArray]:
        inputs = {window: pixels for window in windows if (pixels := self.read_window(window)) is not None}
        if not inputs:
            return {}
        logits = session(np.stack(list(inputs.values())))
        if not np.isfinite(logits).all():
            raise ModelError(
                t"The model returned NaN or infinity. Try {Parameter('precision', 'float32')}; "
                t"if that fails, its weights are corrupt."
            )
        return dict(zip(inputs, logits, strict=True))

    def read_window(self, window: WindowIndex) -> NDArray[np.uint8] | None:
        """Return the model input (height, width, channels) of `window`, or None if it has no valid pixel."""
        top, bottom, height = self.row_layout.get_scene_span(window[0])
        left, right, width = self.column_layout.get_scene_span(window[1])
        spectral_index = "ndvi" if self.card.architecture.ndvi_input else None
        image = self.scene.read_resampled((top, left, bottom, right), (height, width), spectral_index=spectral_index)
        if not image.valid_mask.any():
            return None
        return image.fill_nodata_by_reflection().pad_to_shape(self.window_shape).to_model_input()


class BlockGroup:
    """Blocks that are predicted together.

    Each window is inferred for the first block that it overlaps, and is blended into every block that it overlaps.
    """

    def __init__(self, predictor: SlidingWindowPredictor, blocks: list[PixelBounds]) -> None:
        self._predictor = predictor
        self._accumulators: dict[PixelBounds, LogitAccumulator] = {}
        self._window_ranges = {
            block: (
                predictor.row_layout.find_overlapping_windows(*block.axis_ranges[0]),
                predictor.column_layout.find_overlapping_windows(*block.axis_ranges[1]),
            )
            for block in blocks
        }
        self._neighbors: dict[PixelBounds, list[PixelBounds]] = {}

    def iterate_batches(self, batch_size: int) -> Iterator[_WindowBatch]:
        """Yield each block's windows that no earlier block has, in at least one batch per block."""
        blocks = list(self._window_ranges)
        starts = np.array([(rows.start, columns.start) for rows, columns in self._window_ranges.values()])
        stops = np.array([(rows.stop, columns.stop) for rows, columns in self._window_ranges.values()])
        for index, block in enumerate(blocks):
            overlapping_indices = np.flatnonzero(((starts < stops[index]) & (stops > starts[index])).all(axis=1))
            earlier_blocks = [blocks[other] for other in overlapping_indices if other < index]
            self._neighbors[block] = [blocks[other] for other in overlapping_indices if other >= index]
            new_windows = [
                window
                for window in product(*self._window_ranges[block])
                if not any(self._has_overlap(window, other) for other in earlier_blocks)
            ]
            batch_count = max(1, math.ceil(len(new_windows) / batch_size))
            for batch_index in range(batch_count):
                windows = new_windows[batch_index * batch_size : (batch_index + 1) * batch_size]
                yield _WindowBatch(block, windows, (batch_index + 1) / batch_count)

    def add_logits(self, block: PixelBounds, window_logits: dict[WindowIndex, NDArray]) -> None:
        """Add the logits of windows inferred for `block` to all unfinished blocks that they overlap."""
        for (window, logits), neighbor in product(window_logits.items(), self._neighbors[block]):
            if self._has_overlap(window, neighbor):
                self._get_accumulator(neighbor).add_window(window, logits)

    def finish_block(self, block: PixelBounds) -> LogitAccumulator:
        """Remove and return the accumulator of `block`."""
        self._get_accumulator(block)
        del self._neighbors[block]
        return self._accumulators.pop(block)

    def _get_accumulator(self, block: PixelBounds) -> LogitAccumulator:
        if block not in self._accumulators:
            predictor = self._predictor
            self._accumulators[block] = LogitAccumulator(
                block, predictor.row_layout, predictor.column_layout, predictor.card
            )
        return self._accumulators[block]

    def _has_overlap(self, window: WindowIndex, block: PixelBounds) -> bool:
        rows, columns = self._window_ranges[block]
        return window[0] in rows and window[1] in columns
