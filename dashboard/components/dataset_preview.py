"""Sample crops, properties and gate statistics of a dataset."""

import numpy as np
import streamlit as st

from dashboard.components.charts import show_figure
from dashboard.components.legends import show_class_legend
from dashboard.components.messages import display_progress, escape_markdown, show_properties
from dashboard.session import get_workspace
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.layouts import SPLITS
from gmb.datasets.pseudo_labels import MAX_BACKGROUND_NDVI, MIN_VEGETATION_NDVI
from gmb.rendering.figures import build_threshold_histogram
from gmb.training.config import TrainingConfig
from gmb.training.memory_gate import GATE_DISPLAY_NAMES, describe_gate_pass_rate
from gmb.workspace import dataset_service
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.workspace import SAMPLE_ENTRY_ID

_MAX_HISTOGRAM_VALUES = 2000


def open_dataset(entry: CatalogEntry) -> SegmentationDataset:
    """Open the dataset of `entry`, with a progress bar if that is slow."""
    # The placeholder is drawn for a cached dataset too, or the form below would move and lose its focus.
    with display_progress() as progress:
        return dataset_service.open_dataset(get_workspace(), entry, progress)


def show_sample_crops(entry: CatalogEntry, dataset: SegmentationDataset) -> None:
    """Show training crops with their labels, the class fractions, and any leakage between the splits."""
    with st.spinner("Drawing crops"):
        preview = dataset_service.get_dataset_preview(get_workspace(), dataset)
    st.image(preview.image_strip, width="stretch")
    st.image(preview.label_strip, width="stretch")
    show_class_legend(preview.class_fractions)
    if entry.id == SAMPLE_ENTRY_ID:
        st.caption(
            f"These labels are derived from NDVI: green above {MIN_VEGETATION_NDVI}, "
            f"background below {MAX_BACKGROUND_NDVI}, else ignored."
        )
    for warning in _get_leakage_warnings(dataset):
        st.warning(escape_markdown(warning))


def show_dataset_properties(dataset: SegmentationDataset) -> None:
    """Show the layout, splits, label schema and reader settings of `dataset`."""
    sample_counts = {split: sum(sample.split == split for sample in dataset.samples) for split in SPLITS}
    split_sizes = ", ".join(f"{count} {split}" for split, count in sample_counts.items() if count)
    has_leakage = bool(_get_leakage_warnings(dataset))
    show_properties(
        {
            "Layout": dataset.layout.name,
            "Images": f"{split_sizes} ({dataset.split_description})",
            "Overlap": "between splits, as warned" if has_leakage else "none found between the splits",
            "Labels": dataset.label_schema.name,
            **dataset.samples[0].scene.describe_reader(),
        }
    )


def show_gate_histogram(dataset: SegmentationDataset, training_config: TrainingConfig, key: str = "") -> None:
    """Show the distribution of gate scores, and the fraction of crops or cells that pass the gate."""
    with st.spinner("Measuring how green the crops are"):
        preview = dataset_service.get_gate_preview(get_workspace(), dataset, training_config)
    if preview is None or preview.memory_config.gate not in GATE_DISPLAY_NAMES:
        return
    memory_config = preview.memory_config
    scores = preview.scores[~np.isnan(preview.scores)]
    unit = memory_config.rule_spec.write_unit
    title = f"Mean {GATE_DISPLAY_NAMES[memory_config.gate].removeprefix('the ')} in training {unit}"
    stride = len(scores) // _MAX_HISTOGRAM_VALUES + 1
    show_figure(build_threshold_histogram(title, scores[::stride], memory_config.threshold), key)
    show_message = st.caption if preview.pass_rate else st.warning
    show_message(describe_gate_pass_rate(memory_config, preview.pass_rate))


def _get_leakage_warnings(dataset: SegmentationDataset) -> list[str]:
    with st.spinner("Comparing the splits"):
        return dataset_service.get_leakage_warnings(get_workspace(), dataset)
