"""Inspect the memory of a workspace model. Only `inspect_memory` loads torch."""

from typing import TYPE_CHECKING

from gmb.datasets.dataset import SegmentationDataset
from gmb.geo.scene import Scene
from gmb.models.hub import compute_model_digest
from gmb.progress import ProgressCallback
from gmb.tables import Cell, Table
from gmb.training.metrics_log import MetricCurves, read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.workspace import Workspace

if TYPE_CHECKING:
    from gmb.diagnostics.memory_inspection import MemoryInspection

PROBE_COUNT = 6


def read_training_curves(model_entry: CatalogEntry) -> MetricCurves:
    """Read the metrics of the run that trained a model. They are empty for a model from elsewhere."""
    return read_metric_curves(RunDirectory(model_entry.directory).metrics_path)


def inspect_memory(
    workspace: Workspace,
    model_entry: CatalogEntry,
    source: Scene | SegmentationDataset,
    progress: ProgressCallback,
    *,
    resample: bool,
) -> MemoryInspection:
    """Return the cached inspection of a model on `PROBE_COUNT` patches of a scene or of a dataset's `val` split."""
    from gmb.diagnostics.memory_inspection import MemoryInspection, sample_probes
    from gmb.models.loading import load_model

    model_path = model_entry.source_paths[0]

    def create_inspection() -> MemoryInspection:
        model = load_model(model_path, progress)
        probe_source = source if isinstance(source, Scene) else (source, "val")
        probes = sample_probes(model, probe_source, PROBE_COUNT, progress, resample=resample)
        return MemoryInspection(model, list(probes), None if isinstance(source, Scene) else source)

    key = (compute_model_digest(model_path), source, resample)
    return workspace.resources.get_or_create("memory inspection", key, create_inspection, max_size=2)


def build_slot_table(inspection: MemoryInspection) -> Table:
    """Build a table of each active slot's usage, and the NDVI and classes of its nearest cells."""
    rows = []
    for slot in inspection.slot_summaries:
        row: dict[str, Cell] = {
            "slot": slot.slot_index,
            "writes": slot.write_count,
            "% of reads": 100 * slot.read_fraction,
            "NDVI": slot.mean_ndvi,
        }
        for class_name, fraction in zip(inspection.model.card.classes, slot.class_fractions, strict=True):
            row[f"% {class_name}"] = 100 * float(fraction)
        rows.append(row)
    return Table(rows)
