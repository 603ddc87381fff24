"""Plotly figures of a study's results, with one row per variant."""

from collections.abc import Sequence

import plotly.graph_objects as go

from gmb.experiments.results import VariantResult
from gmb.rendering.figures import ACCENT_COLOR, MUTED_COLOR, PRIMARY_COLOR, build_figure, escape_label

type _Points = Sequence[tuple[VariantResult, float | None]]


def build_miou_figure(results: Sequence[VariantResult]) -> go.Figure:
    """Build a dot plot of each variant's validation mIoU, per seed and averaged."""
    seed_points = [(result, miou) for result in results for miou in result.miou_by_seed.values()]
    mean_points = [(result, result.mean_metrics.get("mIoU")) for result in results]
    traces = [
        _build_scatter("one seed", seed_points, color=MUTED_COLOR, size=6),
        _build_scatter("mean", mean_points, color=PRIMARY_COLOR, size=11),
    ]
    return _build_variant_figure("mIoU on val", traces, results, x_axis={})


def build_difference_figure(results: Sequence[VariantResult]) -> go.Figure:
    """Build a dot plot of each variant's mIoU minus that of the first, with 95% intervals and published values."""
    points = [(result, result.mean_difference) for result in results]
    intervals = [result.confidence_interval for result in results]
    measured = _build_scatter("measured, with its 95% interval", points, color=PRIMARY_COLOR, size=11)
    measured.error_x = {"array": [(ends[1] - ends[0]) / 2 if ends else None for ends in intervals], "width": 0}
    traces = [measured]
    if baseline_miou := results[0].variant.paper.get("mIoU"):
        points = [(result, result.variant.paper["mIoU"] - baseline_miou) for result in results if result.variant.paper]
        name = "the paper's (its own data, one run)"
        traces.append(_build_scatter(name, points, color=ACCENT_COLOR, size=9, symbol="diamond-open"))
    x_axis = {"zeroline": True, "zerolinecolor": MUTED_COLOR, "rangemode": "tozero"}
    return _build_variant_figure("Difference from the baseline", traces, results, x_axis)


def _build_scatter(name: str, points: _Points, **marker: object) -> go.Scatter:
    labels = [escape_label(result.variant.name) for result, _ in points]
    return go.Scatter(name=name, x=[value for _, value in points], y=labels, mode="markers", marker=marker)


def _build_variant_figure(
    title: str, traces: Sequence[go.Scatter], results: Sequence[VariantResult], x_axis: dict[str, object]
) -> go.Figure:
    labels = [escape_label(result.variant.name) for result in reversed(results)]
    y_axis = {"type": "category", "categoryarray": labels, "range": [-0.6, len(results) - 0.4]}
    return build_figure(title, traces, 120 + 26 * len(results), xaxis=x_axis, yaxis=y_axis, showlegend=True)
