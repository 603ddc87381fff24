"""Plotly figures of a memory bank: attention, slot usage, slot similarity and a PCA projection."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from gmb.classes import get_class_colors
from gmb.rendering.figures import ACCENT_COLOR, PRIMARY_COLOR, build_figure, escape_label

_HEIGHT = 320
_MAX_HEATMAP_SLOTS = 128


def build_attention_figure(attention: NDArray) -> go.Figure:
    """Build a heatmap of one cell's attention weights, of shape (heads, slots)."""
    heatmap = go.Heatmap(
        z=attention.astype(float).round(4),
        zmin=0,
        zmax=1,
        colorscale="Viridis",
        showscale=False,
        hovertemplate="slot %{x}, head %{y}: %{z}<extra></extra>",
    )
    return build_figure("Read at the click, by head and slot", [heatmap], 190)


def build_slot_usage_figure(write_counts: NDArray | None, read_counts: NDArray) -> go.Figure:
    """Build a bar chart of each slot's percentage of all writes (if they were recorded) and of all reads."""
    series = (("writes", write_counts, ACCENT_COLOR), ("reads", read_counts, PRIMARY_COLOR))
    bars = [
        go.Bar(name=name, y=100 * counts / max(1, counts.sum()), marker={"color": color})
        for name, counts, color in series
        if counts is not None
    ]
    return build_figure("% of writes and reads, by slot", bars, _HEIGHT, showlegend=True)


def build_slot_similarity_figure(bank: NDArray) -> go.Figure:
    """Build a heatmap of the cosine similarity of the first 128 slots. `bank` has one unit vector per row."""
    slots = bank[:_MAX_HEATMAP_SLOTS]
    heatmap = go.Heatmap(z=(slots @ slots.T).astype(float).round(2), zmin=-1, zmax=1, colorscale="RdBu_r")
    return build_figure("Cosine between slots", [heatmap], _HEIGHT, yaxis={"autorange": "reversed"})


def build_projection_figure(
    cell_points: NDArray, cell_classes: NDArray, slot_points: NDArray, slot_indices: NDArray, class_names: Sequence[str]
) -> go.Figure:
    """Build a scatter plot of slots among feature cells.

    Args:
        cell_points: The PCA coordinates of the cells, of shape (cells, 2).
        cell_classes: The index in `class_names` of each cell.
        slot_points: The PCA coordinates of the slots, of shape (slots, 2).
        slot_indices: The index in the bank of each slot.
        class_names: The model's classes.
    """
    traces = [
        _build_scatter(name, cell_points[cell_classes == index], {"color": color, "size": 4})
        for index, (name, color) in enumerate(zip(class_names, get_class_colors(class_names), strict=True))
    ]
    slot_trace = _build_scatter("slots", slot_points, {"color": ACCENT_COLOR, "size": 7, "symbol": "x-thin-open"})
    slot_trace.text = [str(index) for index in slot_indices]
    return build_figure("Slots among the scene's features (PCA)", [*traces, slot_trace], _HEIGHT, showlegend=True)


def _build_scatter(name: str, points: NDArray, marker: dict[str, object]) -> go.Scatter:
    x, y = np.round(points.astype(float), 3).T
    return go.Scatter(name=escape_label(name), x=x, y=y, mode="markers", marker=marker)
