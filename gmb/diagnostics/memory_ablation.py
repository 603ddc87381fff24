"""Measure how much a model's predictions on a dataset split depend on its memory."""

import numpy as np

from gmb.classes import NO_DATA
from gmb.config import DeviceConfig, WindowConfig
from gmb.datasets.dataset import SegmentationDataset
from gmb.diagnostics.memory_inspection import SlotUsage, sample_probes
from gmb.diagnostics.memory_probe import DISABLED_MEMORY, RANDOM_BANK, MemoryAblation
from gmb.diagnostics.results import MemoryDiagnostics
from gmb.evaluation.evaluate import compute_mapped_confusion_matrix, iter_predictions, map_dataset_classes
from gmb.evaluation.metrics import SegmentationMetrics
from gmb.inference.backends.base import open_backend
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback, ignore_progress

PROBE_COUNT = 48
_ABLATIONS = (MemoryAblation(), DISABLED_MEMORY, RANDOM_BANK)


def diagnose_memory(
    model: SegmentationModel,
    dataset: SegmentationDataset,
    split: str,
    window_config: WindowConfig,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> MemoryDiagnostics:
    """Predict `split` with the intact memory, with the memory disabled and with a random bank, and compare them."""
    mapping = map_dataset_classes(dataset, model.card.classes)
    usage = SlotUsage(model)
    for probe in sample_probes(model, (dataset, split), PROBE_COUNT, progress, resample=window_config.resample):
        usage.add_probe(probe)

    # In bfloat16, rounding can change more pixels than the memory does.
    device_config = DeviceConfig.validate_values({"precision": "float32", "device": device})
    streams = [
        iter_predictions(
            dataset.get_split(split),
            open_backend(ablation.apply_to_model(model), device_config),
            window_config,
            progress if index == 0 else ignore_progress,
        )
        for index, ablation in enumerate(_ABLATIONS)
    ]
    confusion_matrices = np.zeros((len(streams), len(mapping.classes), len(mapping.classes)), np.int64)
    changed_counts = np.zeros(len(streams))
    pixel_count = 0
    for results in zip(*streams, strict=True):
        sample, bounds, baseline = results[0]
        labels = dataset.read_labels(sample, bounds)
        confusion_matrices += [compute_mapped_confusion_matrix(labels, classes, mapping) for *_, classes in results]
        changed_counts += [np.count_nonzero(classes != baseline) for *_, classes in results]
        pixel_count += int(np.count_nonzero(baseline != NO_DATA))

    intact, disabled, random = (
        SegmentationMetrics.from_confusion_matrix(matrix, mapping.classes) for matrix in confusion_matrices
    )
    _, changed_when_disabled, changed_when_random = (100 * changed_counts / pixel_count).tolist()
    return MemoryDiagnostics(
        model_name=model.card.display_name,
        split=split,
        **usage.compute_statistics()._asdict(),
        miou=intact.miou,
        miou_memory_off=disabled.miou,
        miou_random_bank=random.miou,
        pixels_changed_memory_off=changed_when_disabled,
        pixels_changed_random_bank=changed_when_random,
    )
