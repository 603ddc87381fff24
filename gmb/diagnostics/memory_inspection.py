"""Summarize a bank's slots and their usage, from patches sampled over a scene or a dataset split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gmb.classes import NO_DATA
from gmb.datasets.dataset import SegmentationDataset
from gmb.diagnostics.memory_probe import DISABLED_MEMORY, RANDOM_BANK, MemoryAblation, MemoryProbe, get_memory
from gmb.diagnostics.results import MemoryDiagnostics, SlotStatistics
from gmb.errors import SceneError
from gmb.evaluation.evaluate import compute_mapped_confusion_matrix, map_dataset_classes
from gmb.evaluation.metrics import SegmentationMetrics
from gmb.geo.scene import Scene
from gmb.inference.windows import DEFAULT_WINDOW_SIZE, compute_resampling_scale, get_low_discrepancy_order
from gmb.models.memory.statistics import compute_effective_slot_count, compute_normalized_entropy, count_slot_reads
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback

_NEAREST_CELL_COUNT = 32


def sample_probes(
    model: SegmentationModel,
    source: Scene | tuple[SegmentationDataset, str],
    probe_count: int,
    progress: ProgressCallback,
    *,
    resample: bool,
) -> Iterator[MemoryProbe]:
    """Yield up to `probe_count` patches with valid pixels, evenly spaced over a scene or a (dataset, split)."""
    get_memory(model)
    if isinstance(source, Scene):
        samples = []
        regions = [(source, source.grid.pixel_bounds)]
    else:
        samples = source[0].get_split(source[1])
        regions = [(sample.scene, sample.bounds) for sample in samples]
    patches = []
    for region_index, (scene, region) in enumerate(regions):
        scale = compute_resampling_scale(scene, model.card, resample=resample)[0]
        rows, columns = (
            -(-length // max(1, round(length * factor / DEFAULT_WINDOW_SIZE)))
            for length, factor in zip(region.shape, scale, strict=True)
        )
        blocks = region.split_into_blocks(rows, columns)
        patches += [(region_index, bounds, scale) for bounds in blocks if scene.intersects_any_source(bounds)]
    yielded_count = 0
    for patch_index in get_low_discrepancy_order(len(patches))[: 40 * probe_count]:
        region_index, bounds, scale = patches[patch_index]
        scene = regions[region_index][0]
        if yielded_count < probe_count and scene.read_valid_mask(bounds).any():
            progress("Reading the memory", yielded_count, min(probe_count, len(patches)))
            shape = max(1, round(bounds.shape[0] * scale[0])), max(1, round(bounds.shape[1] * scale[1]))
            labels = None if isinstance(source, Scene) else source[0].read_labels(samples[region_index], bounds)
            probe = MemoryProbe(model, scene, bounds, shape, labels)
            if probe.valid_mask.any():
                yielded_count += 1
                yield probe
    if not yielded_count:
        raise SceneError("Cannot probe the memory: no sampled patch has valid pixels.")


class SlotUsage:
    """Write counts per slot, and read statistics accumulated over probes."""

    def __init__(self, model: SegmentationModel) -> None:
        memory = get_memory(model)
        self.write_counts = None if model.card.writes is None else memory.writes.numpy()
        self.active_mask = memory.active_slot_mask.numpy()
        self.read_counts = np.zeros(len(memory.bank), np.int64)
        self._entropy_sum = 0.0

    def add_probe(self, probe: MemoryProbe) -> None:
        attention = probe.attention[probe.valid_mask]  # cells, heads, S
        self.read_counts += count_slot_reads(attention)
        self._entropy_sum += float(compute_normalized_entropy(attention[..., self.active_mask]).sum(dtype=np.float64))

    def compute_statistics(self) -> SlotStatistics:
        write_counts = self.write_counts
        return SlotStatistics(
            slots=int(self.active_mask.sum()),
            writes=None if write_counts is None else int(write_counts.sum()),
            effective_slots_written=None if write_counts is None else compute_effective_slot_count(write_counts),
            effective_slots_read=compute_effective_slot_count(self.read_counts),
            attention_entropy=min(1, self._entropy_sum / int(self.read_counts.sum())),
        )


@dataclass(frozen=True)
class SlotSummary:
    slot_index: int
    write_count: int | None
    read_fraction: float
    crops: list[NDArray[np.uint8]]
    mean_ndvi: float | None
    class_fractions: NDArray
    """Predicted classes of the cells most similar to the slot. `crops` and `mean_ndvi` describe the same cells."""
    class_votes: NDArray | None
    """The slot's stored class distribution, if the memory has one."""


@dataclass(frozen=True)
class AnnotationSummary:
    label: int
    crops: list[NDArray[np.uint8]]
    """Images of the most similar cells. A checkpoint does not store images of its annotations."""


class MemoryInspection:
    """Diagnostics, slot summaries and a 2-D projection of one model's memory, computed from `probes`."""

    def __init__(
        self, model: SegmentationModel, probes: Sequence[MemoryProbe], dataset: SegmentationDataset | None = None
    ) -> None:
        self.model = model
        self.probes = probes
        self._dataset = dataset
        self.bank = get_memory(model).bank.numpy()
        self.slot_usage = SlotUsage(model)
        for probe in probes:
            self.slot_usage.add_probe(probe)
        self._features = np.concatenate([probe.features[probe.valid_mask] for probe in probes])
        self._classes = np.concatenate(
            [probe.downsample_to_cells(probe.predict_classes())[probe.valid_mask] for probe in probes]
        )
        self._cells = [(probe, int(cell)) for probe in probes for cell in np.flatnonzero(probe.valid_mask)]
        self.diagnostics = MemoryDiagnostics(
            model_name=model.card.display_name,
            **self.slot_usage.compute_statistics()._asdict(),
            pixels_changed_memory_off=compute_changed_percent(probes, DISABLED_MEMORY),
            pixels_changed_random_bank=compute_changed_percent(probes, RANDOM_BANK),
        )

    def compute_miou(self, probe: MemoryProbe, ablation: MemoryAblation | None = None) -> float | None:
        """Return the mIoU of one patch, or None if it has no labels."""
        if self._dataset is None or probe.labels is None:
            return None
        mapping = map_dataset_classes(self._dataset, self.model.card.classes)
        matrix = compute_mapped_confusion_matrix(probe.labels, probe.predict_classes(ablation), mapping)
        return SegmentationMetrics.from_confusion_matrix(matrix, mapping.classes).miou

    @cached_property
    def slot_summaries(self) -> list[SlotSummary]:
        ndvi_by_probe = [
            probe.downsample_to_cells(probe.image_data.spectral_index)[probe.valid_mask]
            for probe in self.probes
            if probe.image_data.spectral_index is not None
        ]
        ndvi = np.concatenate(ndvi_by_probe or [[]])
        usage = self.slot_usage
        summaries = []
        votes = get_memory(self.model).get_class_distributions()
        for slot_index in np.flatnonzero(usage.active_mask).tolist():
            nearest = np.argsort(-self._features @ self.bank[slot_index])[:_NEAREST_CELL_COUNT]
            class_counts = np.bincount(self._classes[nearest], minlength=NO_DATA + 1)[: len(self.model.card.classes)]
            summaries.append(
                SlotSummary(
                    slot_index,
                    None if usage.write_counts is None else int(usage.write_counts[slot_index]),
                    float(usage.read_counts[slot_index] / usage.read_counts.sum()),
                    self._crop_cells(nearest),
                    float(ndvi[nearest].mean()) if len(ndvi) == len(self._cells) else None,
                    class_counts / max(1, int(class_counts.sum())),
                    None if votes is None else votes[slot_index].numpy(),
                )
            )
        return summaries

    @cached_property
    def annotation_summaries(self) -> list[AnnotationSummary]:
        similarities = np.concatenate(
            [probe.compute_annotation_similarity()[probe.valid_mask] for probe in self.probes]
        ).T
        labels = [int(label) for head in self.model.lessons for label in head.get_buffer("classes")]
        return [
            AnnotationSummary(label, self._crop_cells(np.argsort(-similarity)[:_NEAREST_CELL_COUNT]))
            for label, similarity in zip(labels, similarities, strict=True)
        ]

    def _crop_cells(self, nearest: NDArray) -> list[NDArray[np.uint8]]:
        return [
            probe.crop_cell(cell) for probe, cell in _select_non_overlapping([self._cells[index] for index in nearest])
        ]

    @cached_property
    def pca_projection(self) -> tuple[NDArray, NDArray, NDArray]:
        """Sampled cells, their classes, and the active slots, on the cells' first two principal components."""
        step = -(-len(self._features) // 1200)
        cells = self._features[::step]
        center = self._features.mean(axis=0)
        components = np.linalg.eigh((cells - center).T @ (cells - center))[1][:, :-3:-1]
        return (
            (cells - center) @ components,
            self._classes[::step],
            (self.bank[self.slot_usage.active_mask] - center) @ components,
        )


def compute_changed_percent(probes: Sequence[MemoryProbe], ablation: MemoryAblation) -> float:
    """Return the percentage of valid pixels whose class `ablation` changes."""
    changed = sum(np.count_nonzero(probe.predict_classes(ablation) != probe.predict_classes()) for probe in probes)
    return float(100 * changed / sum(probe.image_data.valid_mask.sum() for probe in probes))


def _select_non_overlapping(cells: Sequence[tuple[MemoryProbe, int]], count: int = 3) -> list[tuple[MemoryProbe, int]]:
    """Return the first `count` cells whose crops do not overlap."""
    selected: list[tuple[MemoryProbe, int]] = []
    for probe, cell in cells:
        position = np.array(divmod(cell, probe.cell_grid_shape[1]))
        if all(
            other_probe is not probe or np.abs(position - divmod(other_cell, probe.cell_grid_shape[1])).max() > 2
            for other_probe, other_cell in selected
        ):
            selected.append((probe, cell))
    return selected[:count]
