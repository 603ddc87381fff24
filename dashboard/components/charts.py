"""Show Plotly figures that keep the user's zoom when their data changes."""

import html
from collections.abc import Callable, Sequence
from itertools import batched

import plotly.graph_objects as go
import streamlit as st
from plotly.io.json import to_json_plotly

from dashboard.server.routes import STATIC_DIRECTORY
from gmb.storage.hashing import compute_short_digest

_chart_component = st.components.v2.component(
    "chart",
    html="<div class='gmb-chart'></div>",
    js=(STATIC_DIRECTORY / "chart.js").read_text("utf-8"),
    isolate_styles=False,
)


def show_figure(figure: go.Figure, key: str = "", on_pick: Callable[[int], None] | None = None) -> None:
    """Show a figure made by `build_figure`.

    Args:
        figure: The figure.
        key: The zoom is kept while this and the figure's title stay the same.
        on_pick: Called with the `customdata` of a clicked point.
    """
    title = html.unescape(figure.layout.title.text)
    widget_key = f"chart-{compute_short_digest(title, key)}"

    def handle_pick() -> None:
        if on_pick:
            on_pick(st.session_state[widget_key]["picked"])

    figure_json = to_json_plotly({"traces": figure.data, "layout": figure.layout})
    data = {"figure": figure_json, "height": figure.layout.height, "filename": title}
    _chart_component(key=widget_key, data=data, on_picked_change=handle_pick)


def show_figure_grid(figures: Sequence[go.Figure], key: str, column_count: int) -> None:
    """Show `figures` in rows of `column_count`."""
    for row in batched(figures, column_count, strict=False):
        for column, figure in zip(st.columns(column_count), row, strict=False):
            with column:
                show_figure(figure, key)
