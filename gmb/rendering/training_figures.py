"""Plotly figures of the metric curves of training runs."""

from collections.abc import Mapping
from itertools import cycle
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from gmb.classes import get_class_colors
from gmb.rendering.figures import ACCENT_COLOR, MUTED_COLOR, PRIMARY_COLOR, build_figure, escape_label

type Curves = Mapping[str, tuple[list[int], list[float]]]
"""Steps and values by metric name, as `read_metric_curves` returns them."""

_LINE_COLORS = (PRIMARY_COLOR, ACCENT_COLOR, "#0072b2", "#cc79a7", "#e69f00", "#56b4e9", "#8866cc", MUTED_COLOR)
_DASH_STYLES = ("solid", "dash", "dot", "dashdot", "longdash")
_CLASS_METRIC_PREFIX = "IoU "


class _Panel(NamedTuple):
    title: str
    metric_names: tuple[str, ...]
    """Overlaid runs show only the first. Empty for the panel with one line per class."""
    starts_at_zero: bool = False


class _Line(NamedTuple):
    metric_name: str
    label: str
    color: str
    dash: str = "solid"


_PANELS = (
    _Panel("Loss", ("loss", "cross_entropy", "dice", "teacher", "features")),
    _Panel("Validation mIoU", ("mIoU",)),
    _Panel("IoU per class", ()),
    _Panel("Learning rate", ("learning_rate",), starts_at_zero=True),
    _Panel("Gate σ(g)", ("gate",)),
    _Panel("Share admitted by the gate", ("admitted",), starts_at_zero=True),
    _Panel("Slots in use", ("slots",), starts_at_zero=True),
)


def build_training_figures(curves_by_run: Mapping[str, Curves]) -> list[go.Figure]:
    """Build one figure per logged kind of metric: every metric of one run, or the main metrics of several runs."""
    figures = []
    for panel in _PANELS:
        if traces := _build_panel_traces(panel, curves_by_run):
            y_axis = {"rangemode": "tozero" if panel.starts_at_zero else "normal", "exponentformat": "e"}
            figures.append(build_figure(panel.title, traces, yaxis=y_axis, showlegend=len(traces) > 1))
    return figures


def build_memory_history_figures(curves: Curves) -> list[go.Figure]:
    """Build the figures of slot usage, attention entropy and slot similarity over a run, if it logged them."""
    if "slots_written" not in curves:
        return []
    panels = (
        ("Effective slots", ("slots_written", "slots_read"), {"rangemode": "tozero"}),
        ("Attention entropy", ("attention_entropy",), {"range": [0, 1.02]}),
        ("Mean cosine between slots", ("slot_similarity",), {"rangemode": "tozero"}),
    )
    figures = []
    for title, metric_names, y_axis in panels:
        traces = [
            go.Scatter(x=curves[name][0], y=curves[name][1], name=name.replace("_", " "), line={"color": color})
            for name, color in zip(metric_names, (PRIMARY_COLOR, MUTED_COLOR), strict=False)
            if name in curves
        ]
        figures.append(build_figure(f"{title}, over the run", traces, yaxis=y_axis, showlegend=len(traces) > 1))
    return figures


def _build_panel_traces(panel: _Panel, curves_by_run: Mapping[str, Curves]) -> list[go.Scatter]:
    traces = []
    is_overlay = len(curves_by_run) > 1
    for (run_name, curves), color, dash in zip(curves_by_run.items(), cycle(_LINE_COLORS), cycle(_DASH_STYLES)):
        if not panel.metric_names:
            lines = _list_class_lines(curves, f"{run_name}: " if is_overlay else "", dash)
        elif is_overlay:
            lines = [_Line(panel.metric_names[0], run_name, color)]
        else:
            lines = [
                _Line(name, name.replace("_", "-"), metric_color)
                for name, metric_color in zip(panel.metric_names, _LINE_COLORS, strict=False)
            ]
        traces += [_build_trace(line, curves) for line in lines if line.metric_name in curves]
    return traces


def _list_class_lines(curves: Curves, label_prefix: str, dash: str) -> list[_Line]:
    class_names = [name.removeprefix(_CLASS_METRIC_PREFIX) for name in curves if name.startswith(_CLASS_METRIC_PREFIX)]
    return [
        _Line(_CLASS_METRIC_PREFIX + name, label_prefix + name, color, dash)
        for name, color in zip(class_names, get_class_colors(class_names), strict=True)
    ]


def _build_trace(line: _Line, curves: Curves) -> go.Scatter:
    steps, values = curves[line.metric_name]
    has_markers = "IoU" in line.metric_name or len(steps) < 2
    return go.Scatter(
        x=np.array(steps),  # Plotly validates a list element by element, which is too slow for live charts
        y=np.array(values),
        name=escape_label(line.label),
        mode="lines+markers" if has_markers else "lines",
        line={"color": line.color, "dash": line.dash, "width": 1.6},
    )
