"""Summary, ablation metrics, charts and slot cards of the Memory page."""

from collections.abc import Sequence
from html import escape

import numpy as np
import streamlit as st

from dashboard.components.charts import show_figure_grid
from dashboard.components.job_status import show_command, show_job_status
from dashboard.components.legends import render_fraction_bar
from dashboard.components.messages import display_errors, escape_markdown
from dashboard.components.tables import show_table_downloads
from dashboard.session import get_workspace
from gmb.classes import get_class_colors
from gmb.diagnostics.memory_inspection import MemoryInspection, SlotSummary, compute_changed_percent
from gmb.diagnostics.memory_probe import MemoryAblation, MemoryProbe
from gmb.diagnostics.results import MemoryDiagnostics
from gmb.rendering import memory_figures
from gmb.rendering.encoding import to_image_tag
from gmb.rendering.training_figures import build_memory_history_figures
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.memory_service import build_slot_table, read_training_curves
from gmb.workspace.result_cache import CachedResult

_MAX_CARDS = 128


def show_memory_summary(diagnostics: MemoryDiagnostics) -> None:
    """Show each finding with its evidence."""
    findings = diagnostics.get_findings()
    for column, finding in zip(st.columns(len(findings)), findings, strict=True):
        with column.container(border=True, gap=None, height="stretch"):
            st.markdown(f"{finding.question} **{finding.verdict}.**")
            st.caption(escape_markdown(finding.evidence))


def show_summary_scope(inspection: MemoryInspection, *, is_entire_split: bool) -> None:
    """Name the architecture, and the data that the summary was measured on."""
    if is_entire_split:
        scope = "all of val"
    elif len(inspection.probes) == 1:
        scope = "1 patch"
    else:
        scope = f"{len(inspection.probes)} patches"
    st.caption(escape_markdown(f"A {inspection.model.card.display_name}. The verdict is measured on {scope}."))


def show_ablation_effect(
    inspection: MemoryInspection,
    probe: MemoryProbe,
    ablation: MemoryAblation,
    cached_diagnostics: CachedResult[MemoryDiagnostics] | None,
) -> None:
    """Show how `ablation` changes the patch's pixels and, with labels, the mIoU of the patch and of the split."""
    st.markdown(f"**{compute_changed_percent([probe], ablation):.3f}%** of this patch's pixels change.")
    with st.container(), display_errors():
        if (baseline_miou := inspection.compute_miou(probe)) is not None:
            ablated_miou = inspection.compute_miou(probe, ablation)
            st.markdown(f"Its mIoU goes from **{baseline_miou:.2f}** to **{ablated_miou:.2f}**.")
        if cached_diagnostics:
            _show_split_metrics(cached_diagnostics)


def show_memory_charts(inspection: MemoryInspection, model_entry: CatalogEntry) -> None:
    """Show slot usage, similarity and PCA, and their history if the model was trained in this workspace."""
    usage = inspection.slot_usage
    slot_indices = np.flatnonzero(usage.active_mask)
    figures = [
        memory_figures.build_slot_usage_figure(usage.write_counts, usage.read_counts),
        memory_figures.build_slot_similarity_figure(inspection.bank),
        memory_figures.build_projection_figure(*inspection.pca_projection, slot_indices, inspection.model.card.classes),
    ]
    history_figures = build_memory_history_figures(read_training_curves(model_entry))
    show_figure_grid([*figures, *history_figures], model_entry.id, column_count=3)
    if not history_figures:
        st.caption("A model that was trained in this workspace also shows how these changed over its run.")


def show_annotations(inspection: MemoryInspection) -> None:
    """Show a card for each annotation of the model's correction heads."""
    if not inspection.annotation_summaries:
        return
    class_names = inspection.model.card.classes
    colors = get_class_colors(class_names)
    st.subheader("Taught examples", anchor=False)
    st.caption("They lie beside the bank, and switching it off leaves them on. Each shows the crops most like it.")
    cards = (
        f"<div class='gmb-taught'>{to_image_tag(np.hstack(annotation.crops))}"
        f"{render_fraction_bar([1], [colors[annotation.label]])}"
        f"<b>Taught {number}</b> · {escape(class_names[annotation.label])}</div>"
        for number, annotation in enumerate(inspection.annotation_summaries[:_MAX_CARDS], 1)
    )
    st.html(f"<div class='gmb-slots'>{''.join(cards)}</div>")


def show_slots(inspection: MemoryInspection) -> None:
    """Show a card for each of the most used slots, and offer the table of all slots for download."""
    st.subheader("Slots", anchor=False)
    caption = (
        "Each shows the crops most like it, with the mean NDVI and the mapped classes of its 32 nearest cells. "
        "Its reads are how often a head draws on it most."
    )
    if len(inspection.slot_summaries) > _MAX_CARDS:
        caption += f" These are the {_MAX_CARDS} most used."
    st.caption(caption)
    resources = get_workspace().resources
    st.html(resources.get_or_create("slot cards", inspection, lambda: _render_slot_grid(inspection), max_size=2))
    with st.container(horizontal=True, gap="xsmall"):
        show_table_downloads(build_slot_table(inspection), "slots")


def _show_split_metrics(cached_diagnostics: CachedResult[MemoryDiagnostics]) -> None:
    if diagnostics := cached_diagnostics.read_result():
        st.markdown(
            f"mIoU on all of val: as it is **{diagnostics.miou:.2f}**, "
            f"memory off **{diagnostics.miou_memory_off:.2f}**, random bank **{diagnostics.miou_random_bank:.2f}**"
        )
        with st.popover("Command"):
            show_command(cached_diagnostics.cli_args)
    elif job := cached_diagnostics.find_job():
        show_job_status(job)
    else:
        st.button("Score the memory on all of val", on_click=cached_diagnostics.submit_job, width="stretch")


def _render_slot_grid(inspection: MemoryInspection) -> str:
    slots = sorted(inspection.slot_summaries, key=lambda slot: (-(slot.write_count or 0), -slot.read_fraction))
    cards = (_render_slot_card(slot, inspection.model.card.classes) for slot in slots[:_MAX_CARDS])
    return f"<div class='gmb-slots'>{''.join(cards)}</div>"


def _render_slot_card(slot: SlotSummary, class_names: Sequence[str]) -> str:
    writes = "writes unknown" if slot.write_count is None else f"{slot.write_count:,} writes"
    ndvi = "" if slot.mean_ndvi is None else f" · NDVI {slot.mean_ndvi:.2f}"
    vote = ""
    if slot.class_votes is not None:
        vote = f"<br>Votes {slot.class_votes.max():.0%} {escape(class_names[int(slot.class_votes.argmax())])}"
    return (
        f"<div>{to_image_tag(np.hstack(slot.crops))}"
        f"{render_fraction_bar(slot.class_fractions, get_class_colors(class_names))}"
        f"<b>Slot {slot.slot_index}</b>{ndvi}<br>{writes} · {slot.read_fraction:.1%} of reads{vote}</div>"
    )
