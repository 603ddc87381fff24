"""Evaluate two models on the same labeled images."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmb.class_mapping import ClassMapping, ClassMerges
from gmb.classes import NO_DATA
from gmb.config import WindowConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.leakage import describe_split_leakage
from gmb.datasets.samples import Sample
from gmb.errors import DatasetError
from gmb.evaluation.bootstrap import run_paired_bootstrap
from gmb.evaluation.boundary_iou import BOUNDARY_RADIUS, count_boundary_pixels, extract_boundaries
from gmb.evaluation.comparability import describe_data_leakage, describe_training_differences
from gmb.evaluation.comparison_result import BootstrapUnits, ComparedImage, ComparedModel, ComparisonResult, PatchWin
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix, compute_defined_mean, replace_nan
from gmb.geo.grid import PixelBounds
from gmb.geo.integrity import is_complete_raster
from gmb.geo.raster_io import DatasetPool, read_bands
from gmb.geo.source_files import list_source_files
from gmb.inference.backends.base import InferenceBackend
from gmb.inference.predict import write_prediction
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import compute_short_digest, get_file_signature

PATCH_SIZE = 256
_BLOCK_SIZE = 2 * PATCH_SIZE
_MIN_SCENE_COUNT = 8
_MAX_WIN_COUNT = 4


class _Patch(NamedTuple):
    bounds: PixelBounds
    confusion_matrices: NDArray
    """Of shape (2 models, true class, predicted class)."""


class _BlockCounts(NamedTuple):
    """The pixel counts of one block that has labeled pixels."""

    sample_index: int
    patches: list[_Patch]
    boundary_counts: NDArray
    """Of shape (2 models, intersection and union, classes)."""
    disagreement_count: int

    @property
    def confusion_matrices(self) -> NDArray:
        return np.asarray(sum(patch.confusion_matrices for patch in self.patches))


def compare_models(
    dataset: SegmentationDataset,
    split: str,
    backends: dict[str, InferenceBackend],
    maps_directory: Path,
    window_config: WindowConfig | None = None,
    merges: ClassMerges | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ComparisonResult:
    """Compare the two models in `backends`, by name. Predictions are cached in `maps_directory`."""
    samples = dataset.get_split(split)
    cards = {name: backend.card for name, backend in backends.items()}
    mapping = ClassMapping.from_merges([card.classes for card in cards.values()], dataset.class_names, merges)
    window_config = window_config or WindowConfig()
    blocks: list[_BlockCounts] = []
    images = []
    for index, sample in enumerate(samples):
        progress("Mapping and scoring", index, len(samples))
        map_paths = [_predict_cached(sample, backend, window_config, maps_directory) for backend in backends.values()]
        blocks += _count_blocks(dataset, sample, index, map_paths, mapping)
        images.append(ComparedImage(name=sample.paths.image_path.name, map_filenames=[path.name for path in map_paths]))
    if not blocks:
        raise DatasetError(f"The {split} split of {dataset.root} has no labeled pixel with data.")

    first, second = (
        _summarize_model(blocks, index, mapping.classes, name, card.display_name)
        for index, (name, card) in enumerate(cards.items())
    )
    bootstrap = run_paired_bootstrap(*_sum_by_bootstrap_unit(blocks, samples))
    caveats = describe_training_differences(list(cards.values())) + describe_split_leakage(dataset, split)
    for name, card in cards.items():
        caveats += describe_data_leakage(name, card, samples)
    return ComparisonResult(
        split=split,
        classes=mapping.classes,
        models=(first, second),
        miou_difference=bootstrap.miou_difference,
        interval=bootstrap.interval,
        bootstrap_units=BootstrapUnits(unit=bootstrap.unit_name, count=bootstrap.unit_count),
        summary=bootstrap.format_summary(first.name, second.name),
        disagreement_percent=100 * sum(block.disagreement_count for block in blocks) / first.pixel_count,
        caveats=caveats,
        images=images,
    )


def _predict_cached(sample: Sample, backend: InferenceBackend, window_config: WindowConfig, directory: Path) -> Path:
    """Return the path of the sample's class map, and predict it unless a complete one exists."""
    scene = sample.scene
    ndvi_files = list_source_files(sample.paths.ndvi_path) if sample.paths.ndvi_path else []
    file_signatures = [get_file_signature(file) for file in (*scene.source_files, *ndvi_files)]
    scales = [(dtype.name, astuple(scale)) for dtype, scale in scene.radiometric_scales.items()]
    inputs = (file_signatures, scene.fingerprint, scales, tuple(sample.bounds))
    digest = compute_short_digest(inputs, backend.model_digest, backend.description, window_config.model_dump_json())
    path = directory / f"{digest}.tif"
    if not is_complete_raster(path):
        path.unlink(missing_ok=True)
        write_prediction(SlidingWindowPredictor(scene, backend, window_config), {"classes": path}, sample.bounds)
    return path


def _count_blocks(
    dataset: SegmentationDataset, sample: Sample, sample_index: int, map_paths: Sequence[Path], mapping: ClassMapping
) -> Iterator[_BlockCounts]:
    class_count = len(mapping.classes)
    with DatasetPool() as dataset_pool:
        for block in sample.bounds.split_into_blocks(_BLOCK_SIZE, _BLOCK_SIZE):
            padded = block.expand(BOUNDARY_RADIUS).intersect(sample.bounds) or block
            arrays = []
            for path in map_paths:
                with dataset_pool.acquire_dataset(path) as raster:
                    arrays.append(read_bands(raster, [0], padded.translate(-sample.bounds.top, -sample.bounds.left))[0])
            arrays.append(dataset.read_labels(sample, padded))
            arrays = [table.take(array) for table, array in zip(mapping.lookup_tables, arrays, strict=True)]
            valid_mask = np.all([array != NO_DATA for array in arrays], axis=0)
            arrays[-1][~valid_mask] = NO_DATA

            inner = block.to_slices(padded)
            first, second, labels = (array[inner] for array in arrays)
            *predicted_boundaries, true_boundary = (extract_boundaries(array, valid_mask)[inner] for array in arrays)
            boundary_counts = [
                count_boundary_pixels(true_boundary, boundary, class_count) for boundary in predicted_boundaries
            ]
            disagreement_count = int(np.count_nonzero((first != second) & valid_mask[inner]))
            if patches := _count_patches(block, labels, (first, second), class_count):
                yield _BlockCounts(sample_index, patches, np.array(boundary_counts), disagreement_count)


def _count_patches(
    block: PixelBounds, labels: NDArray, predictions: Sequence[NDArray], class_count: int
) -> list[_Patch]:
    patches = []
    for bounds in block.split_into_blocks(PATCH_SIZE, PATCH_SIZE):
        slices = bounds.to_slices(block)
        counts = np.array(
            [compute_confusion_matrix(labels[slices], prediction[slices], class_count) for prediction in predictions]
        )
        if counts.any():
            patches.append(_Patch(bounds, counts))
    return patches


def _sum_by_bootstrap_unit(blocks: Sequence[_BlockCounts], samples: Sequence[Sample]) -> tuple[NDArray, str]:
    """Return each unit's confusion matrices, and the units' name. Scenes are preferred: their blocks are correlated."""
    sums: dict[str, NDArray] = {}
    for block in blocks:
        group = samples[block.sample_index].paths.group
        sums[group] = sums.get(group, 0) + block.confusion_matrices
    if len(sums) >= _MIN_SCENE_COUNT:
        return np.array(list(sums.values())), "scenes"
    return np.array([block.confusion_matrices for block in blocks]), f"blocks of {_BLOCK_SIZE} pixels"


def _summarize_model(
    blocks: Sequence[_BlockCounts], model_index: int, class_names: Sequence[str], name: str, model_name: str
) -> ComparedModel:
    counts = np.sum([block.confusion_matrices[model_index] for block in blocks], axis=0)
    intersection, union = np.sum([block.boundary_counts[model_index] for block in blocks], axis=0)
    with np.errstate(invalid="ignore"):
        boundary_ious = 100 * intersection / union
    metrics = SegmentationMetrics.from_confusion_matrix(counts, class_names).model_dump(by_alias=False)
    for class_name, boundary_iou in zip(class_names, boundary_ious, strict=True):
        metrics["classes"][class_name]["boundary_iou"] = replace_nan(boundary_iou)
    return ComparedModel(
        name=name,
        model_name=model_name,
        mean_boundary_iou=compute_defined_mean(boundary_ious),
        confusion_matrix=counts.tolist(),
        wins=_find_wins(blocks, model_index),
        **metrics,
    )


def _find_wins(blocks: Sequence[_BlockCounts], model_index: int) -> list[PatchWin]:
    """Return the patches in which the model's count of correct pixels most exceeds the other model's."""
    candidates = []
    for block in blocks:
        for patch in block.patches:
            correct_counts = np.trace(patch.confusion_matrices, axis1=1, axis2=2)
            margin = int(correct_counts[model_index] - correct_counts[1 - model_index])
            if margin > 0:
                candidates.append((margin, block.sample_index, patch))
    return [
        PatchWin(
            sample_index=sample_index,
            bounds=patch.bounds,
            accuracy_difference=100 * margin / patch.confusion_matrices[0].sum(),
        )
        for margin, sample_index, patch in sorted(candidates, key=lambda candidate: -candidate[0])[:_MAX_WIN_COUNT]
    ]
