"""Record the memory's attention on one patch, and predict that patch with an ablated memory."""

import math
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import normalize

from gmb.classes import NO_DATA
from gmb.errors import ModelError
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.models.correction_head import CorrectionHead
from gmb.models.layers import upsample_like
from gmb.models.memory.base import MemoryModule
from gmb.models.network import SegmentationModel
from gmb.models.registry import MEMORY_STAGE

MAX_INSPECTED_SLOTS = 4096


class MemoryAblation(NamedTuple):
    """A modification of the memory. `removed_slots` indexes the bank at `MEMORY_STAGE`."""

    is_disabled: bool = False
    is_random: bool = False
    removed_slots: tuple[int, ...] = ()

    def apply_to_model(self, model: SegmentationModel) -> SegmentationModel:
        """Return an ablated copy of `model` that shares its encoder and decoder."""
        shared = {id(module): module for module in (model.encoder, model.decoder)}
        ablated = deepcopy(model, shared)
        config = get_memory(model).config
        retained_slots = [slot for slot in range(config.slots) if slot not in self.removed_slots]
        config = config.model_copy(update={"reads": config.reads and bool(retained_slots) and not self.is_disabled})
        generator = torch.Generator().manual_seed(20240)
        for memory in ablated.memories_by_stage.values():
            memory.config = config
            if self.is_random:
                memory.bank = normalize(torch.randn(memory.bank.shape, generator=generator), dim=1)
        get_memory(ablated).retain_slots(retained_slots or [0])
        architecture = model.card.architecture.model_copy(update={"memory": config})
        ablated.card = model.card.model_copy(update={"architecture": architecture})
        return ablated


DISABLED_MEMORY = MemoryAblation(is_disabled=True)
RANDOM_BANK = MemoryAblation(is_random=True)


def get_memory(model: SegmentationModel) -> MemoryModule:
    """Return the memory at `MEMORY_STAGE`. Raise `ModelError` if there is none, or if it is too large to inspect."""
    if model.memory is None:
        raise ModelError(f"This model, a {model.card.display_name}, has no memory. Choose a GMBFormer.")
    if len(model.memory.bank) > MAX_INSPECTED_SLOTS:
        raise ModelError(
            f"This bank has {len(model.memory.bank):,} slots, and at most {MAX_INSPECTED_SLOTS:,} can be inspected."
        )
    return model.memory


class MemoryProbe:
    """One patch, encoded once in float32. A cell is one position of the stage that reads the memory."""

    @torch.no_grad()
    def __init__(
        self,
        model: SegmentationModel,
        scene: Scene,
        area: PixelBounds,
        shape: tuple[int, int],
        labels: NDArray | None = None,
    ) -> None:
        """Encode the pixels in `area`, resampled to `shape`."""
        self.model = model
        self.scene = scene
        self.area = area
        self.image_data = scene.read_resampled(area, shape, spectral_index="ndvi" if scene.has_ndvi else None)
        self.labels = None if labels is None else _resize_nearest(labels, shape)
        padded = self.image_data.fill_nodata_by_reflection().pad_to_shape((max(32, shape[0]), max(32, shape[1])))
        self._images = model.normalize_pixels(torch.from_numpy(np.array(padded.rgb[None])))
        self._stages = model.encoder(self._images)
        memory = get_memory(model)
        stage = self._stages[MEMORY_STAGE - 1]
        self.cell_grid_shape = (stage.shape[2], stage.shape[3])
        self.valid_mask = _resize_nearest(self.image_data.valid_mask, self.cell_grid_shape).ravel()
        self.features = memory.compute_descriptors(stage)[0].numpy()  # cells, C
        self.attention = memory.compute_attention(stage)[0].transpose(0, 1).numpy()  # cells, heads, S
        self.active_mask = memory.active_slot_mask.numpy()
        self._predictions: dict[MemoryAblation, NDArray[np.uint8]] = {}

    @torch.no_grad()
    def predict_classes(self, ablation: MemoryAblation | None = None) -> NDArray[np.uint8]:
        ablation = ablation or MemoryAblation()
        if ablation not in self._predictions:
            logits = ablation.apply_to_model(self.model).decode_features(self._stages)
            classes = upsample_like(logits, self._images)[0].max(dim=0).indices.numpy()
            valid_mask = self.image_data.valid_mask
            rows, columns = valid_mask.shape
            if len(self._predictions) > 16:
                self._predictions.clear()
            self._predictions[ablation] = np.where(valid_mask, classes[:rows, :columns], NO_DATA).astype(np.uint8)
        return self._predictions[ablation]

    @torch.no_grad()
    def compute_annotation_similarity(self) -> NDArray:
        """Return the cosine similarity of each cell to each of the model's annotations: (cells, annotations)."""
        similarities = [
            head.compute_cosine_similarity(self._stages)[0].flatten(1)
            for head in self.model.lessons
            if isinstance(head, CorrectionHead)
        ]
        return torch.cat([torch.empty(0, len(self.valid_mask)), *similarities]).T.numpy()

    def downsample_to_cells(self, values: NDArray) -> NDArray:
        """Return one value per cell: the center pixel of uint8 classes, or the mean of other values."""
        if values.dtype == np.uint8:
            return _resize_nearest(values, self.cell_grid_shape).ravel()
        return np.asarray(Image.fromarray(values).resize(self.cell_grid_shape[::-1], Image.Resampling.BOX)).ravel()

    def find_cell_index(self, row: float, column: float) -> int | None:
        """Return the index of the cell at a scene position, or None outside the patch."""
        y = (row - self.area.top) / self.area.shape[0]
        x = (column - self.area.left) / self.area.shape[1]
        if not (0 <= y < 1 and 0 <= x < 1):
            return None
        row_count, column_count = self.cell_grid_shape
        return math.floor(y * row_count) * column_count + math.floor(x * column_count)

    def crop_cell(self, cell: int, size: int = 48) -> NDArray[np.uint8]:
        """Return an RGB image of `size` × `size` pixels around `cell`."""
        rgb = self.image_data.pad_to_shape(
            (max(size, self.image_data.rgb.shape[0]), max(size, self.image_data.rgb.shape[1]))
        ).rgb
        center = (
            (np.array(divmod(cell, self.cell_grid_shape[1])) + 0.5)
            * self.image_data.valid_mask.shape
            / self.cell_grid_shape
        )
        top, left = (center - size / 2).clip(0, np.array(rgb.shape[:2]) - size).astype(int)
        return rgb[top : top + size, left : left + size]


def _resize_nearest(values: NDArray, shape: tuple[int, ...]) -> NDArray:
    return np.asarray(Image.fromarray(values).resize((shape[1], shape[0]), Image.Resampling.NEAREST))
