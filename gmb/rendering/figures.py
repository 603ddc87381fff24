"""The common layout and colors of all Plotly figures, and the figures of datasets and metrics."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.basedatatypes import BaseTraceType

# These colors are legible on both light and dark backgrounds.
PRIMARY_COLOR = "#12865f"
ACCENT_COLOR = "#d55e00"
MUTED_COLOR = "#98a39b"

_AXIS_STYLE = {"gridcolor": "rgba(152, 163, 155, 0.25)", "zeroline": False, "automargin": True}


def escape_label(text: str) -> str:
    """Escape user text for a Plotly label, which is parsed as HTML but does not decode `&quot;`."""
    return html.escape(text, quote=False)


def build_figure(title: str, traces: Sequence[BaseTraceType], height: int = 240, **layout: Any) -> go.Figure:
    """Build a figure with the common layout.

    Args:
        title: Plain text, which is escaped here. User text in `traces` and `layout` needs `escape_label`.
        traces: The traces to draw.
        height: The height in pixels.
        **layout: Properties of `go.Layout`. `xaxis` and `yaxis` are merged with the common axis style.
    """
    defaults = {
        "template": {},  # copying a template would take longer than building the figure
        "title": {"text": escape_label(title), "x": 0, "xref": "paper", "font": {"size": 14, "weight": "bold"}},
        "height": height,
        "margin": {"l": 40, "r": 10, "t": 34, "b": 24},
        "legend": {"orientation": "h", "y": 0, "yref": "container", "yanchor": "bottom"},
        "uirevision": True,
    }
    axes = {name: _AXIS_STYLE | layout.get(name, {}) for name in ("xaxis", "yaxis")}
    return go.Figure(list(traces), defaults | layout | axes)


def build_confusion_figure(model_name: str, confusion_matrix: ArrayLike, class_names: Sequence[str]) -> go.Figure:
    """Build a heatmap of a confusion matrix (rows are labels), with each row normalized to 100%."""
    counts = np.asarray(confusion_matrix)
    percentages = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1)
    labels = [escape_label(name) for name in class_names]
    heatmap = go.Heatmap(
        z=percentages.round(1),
        x=labels,
        y=labels,
        zmin=0,
        zmax=100,
        colorscale=[[0, "#dfe8e1"], [1, PRIMARY_COLOR]],
        showscale=False,
        texttemplate="%{z}",
    )
    return build_figure(
        f"{model_name}: % of each labelled class (rows) mapped as each",
        [heatmap],
        250,
        xaxis={"type": "category"},
        yaxis={"type": "category", "autorange": "reversed"},
    )


def build_threshold_histogram(title: str, values: ArrayLike, threshold: float) -> go.Figure:
    """Build a histogram of spectral index values, highlighting those at or above `threshold`."""
    values = np.asarray(values)
    values_by_color = {MUTED_COLOR: values[values < threshold], PRIMARY_COLOR: values[values >= threshold]}
    bins = {"start": threshold - 2, "size": 0.025}  # the threshold is a bin edge
    traces = [go.Histogram(x=subset, xbins=bins, marker={"color": color}) for color, subset in values_by_color.items()]
    line = go.layout.Shape(type="line", x0=threshold, x1=threshold, yref="paper", y0=0, y1=1, line={"dash": "dot"})
    return build_figure(title, traces, 220, barmode="stack", shapes=[line], showlegend=False)
