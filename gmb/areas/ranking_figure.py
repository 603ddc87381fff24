"""A bar chart that ranks zones by one indicator."""

import numpy as np
import plotly.graph_objects as go

from gmb.areas.results import AreaReport, format_column_name
from gmb.areas.zone_result import MARGIN_UNITS, Unit
from gmb.rendering.figures import ACCENT_COLOR, MUTED_COLOR, PRIMARY_COLOR, build_figure, escape_label

_MAX_BARS = 2000
_MAX_LABELED_BARS = 20
_MAX_LABEL_LENGTH = 28


def build_ranking_figure(
    area_report: AreaReport, indicator: str, unit: Unit, selected_zone_index: int | None = None
) -> go.Figure:
    """Rank the mapped zones, largest first. A bar's `customdata` is its zone index.

    With more than `_MAX_BARS` zones, evenly spaced ranks are drawn.
    """
    values = area_report.get_zone_values(indicator, unit)
    values_by_index = {index: value for index, value in enumerate(values) if value is not None}
    order = sorted(values_by_index, key=values_by_index.__getitem__, reverse=True)
    ranks = np.unique(np.linspace(1, len(order), min(len(order), _MAX_BARS)).round()).astype(int).tolist()
    zone_indices = [order[rank - 1] for rank in ranks]
    zones = [area_report.zone_results[index] for index in zone_indices]
    labels = [escape_label(zone.display_name[:_MAX_LABEL_LENGTH]) for zone in zones]
    color = PRIMARY_COLOR if area_report.is_corrected else MUTED_COLOR
    bars = go.Bar(
        orientation="h",
        x=[values[index] for index in zone_indices],
        y=ranks,
        customdata=zone_indices,
        hovertext=[f"{label}, {zone.describe_estimation()}" for label, zone in zip(labels, zones, strict=True)],
        hovertemplate="%{hovertext}: %{x:,.2f}<extra></extra>",
        marker={"color": [ACCENT_COLOR if index == selected_zone_index else color for index in zone_indices]},
    )
    if area_report.is_corrected and unit in MARGIN_UNITS:
        margins = area_report.get_zone_values(indicator, MARGIN_UNITS[unit])
        bars.error_x = {"array": [margins[index] for index in zone_indices], "width": 0, "thickness": 1.5}
    y_axis: dict[str, object] = {"range": [len(order) + 0.6, 0.4], "showgrid": False}
    if len(ranks) <= _MAX_LABELED_BARS:
        y_axis |= {"tickvals": ranks, "ticktext": labels}
    else:
        y_axis["title"] = {"text": "rank"}
    column_name = format_column_name(indicator, unit)
    title = column_name[0].upper() + column_name[1:]
    return build_figure(title, [bars], 380, yaxis=y_axis, hovermode="y", bargap=0.15)
