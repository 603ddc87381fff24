"""Open the workspace's datasets, and cache the previews and statistics that are slow to compute."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.layouts import get_dataset_signature
from gmb.datasets.leakage import describe_split_leakage
from gmb.datasets.pseudo_labels import write_ndvi_dataset
from gmb.models.registry import MemoryConfig
from gmb.progress import ProgressCallback, ignore_progress
from gmb.rendering.previews import render_class_strip, render_image_strip, select_preview_crops
from gmb.training.config import TrainingConfig
from gmb.training.preflight import get_gate_scores_key, sample_gate_scores
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.workspace import SAMPLE_ENTRY_ID, SAMPLE_SCENE_PATH, Workspace


@dataclass(frozen=True)
class DatasetPreview:
    """Training crops with their labels, and the fraction of the labeled training pixels in each class."""

    image_strip: Image.Image
    label_strip: Image.Image
    class_fractions: dict[str, float]


@dataclass(frozen=True)
class GatePreview:
    """The gate scores of the first crops that a run would draw. A crop without the gate's index scores NaN."""

    memory_config: MemoryConfig
    scores: NDArray[np.float32]

    @property
    def pass_rate(self) -> float:
        """The fraction of the scores that the gate admits."""
        return fmean(self.memory_config.apply_gate(self.scores.tolist()))


def open_dataset(
    workspace: Workspace, entry: CatalogEntry, progress: ProgressCallback = ignore_progress
) -> SegmentationDataset:
    """Return the dataset of `entry`, which is opened again only if its files or settings have changed."""
    root = entry.source_paths[0]
    if entry.id == SAMPLE_ENTRY_ID:
        write_ndvi_dataset(SAMPLE_SCENE_PATH, root)
    return workspace.resources.get_or_create(
        "dataset",
        (root, entry.manifest.labels, entry.reader_config, get_dataset_signature(root)),
        lambda: SegmentationDataset(root, entry.manifest.labels, entry.reader_config, progress=progress),
        max_size=4,
    )


def get_dataset_preview(workspace: Workspace, dataset: SegmentationDataset) -> DatasetPreview:
    """Return the cached preview of `dataset`."""
    return workspace.resources.get_or_create(
        "dataset preview", dataset.signature, lambda: _render_preview(dataset), max_size=8
    )


def get_leakage_warnings(workspace: Workspace, dataset: SegmentationDataset) -> list[str]:
    """Return the cached descriptions of the overlaps between the splits of `dataset`."""
    return workspace.resources.get_or_create(
        "split leakage", dataset.signature, lambda: describe_split_leakage(dataset), max_size=8
    )


def get_gate_preview(workspace: Workspace, dataset: SegmentationDataset, config: TrainingConfig) -> GatePreview | None:
    """Return the cached gate scores of a run with `config`, or None if its architecture has no memory."""
    memory_config = config.resolve_architecture(dataset.spectral_indices).memory
    if memory_config is None:
        return None
    scores = workspace.resources.get_or_create(
        "gate scores", get_gate_scores_key(dataset, config), lambda: sample_gate_scores(dataset, config), max_size=32
    )
    return GatePreview(memory_config, scores)


def _render_preview(dataset: SegmentationDataset) -> DatasetPreview:
    crops = select_preview_crops(dataset, "train")
    labels = [dataset.read_labels(*crop) for crop in crops]
    pixel_counts = dataset.count_class_pixels("train")
    fractions = pixel_counts / max(1, int(pixel_counts.sum()))
    return DatasetPreview(
        render_image_strip(crops),
        render_class_strip(labels, dataset.class_names),
        dict(zip(dataset.class_names, fractions.tolist(), strict=True)),
    )
