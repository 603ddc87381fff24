"""The results of the Areas page: a summary, a map, a ranked chart and a table, which share one selected zone."""

from enum import StrEnum
from functools import partial
from html import escape
from pathlib import Path
from typing import NamedTuple

import streamlit as st

from dashboard.components.charts import show_figure
from dashboard.components.job_status import show_command
from dashboard.components.legends import show_colormap_legend
from dashboard.components.map_viewer import show_scene_map
from dashboard.components.messages import escape_markdown, show_properties
from dashboard.components.tables import show_table
from gmb.areas.method_description import describe_method
from gmb.areas.ranking_figure import build_ranking_figure
from gmb.areas.results import AreaReport
from gmb.areas.zone_result import Unit, ZoneResult, to_percent
from gmb.classes import get_class_colors
from gmb.rendering.choropleth import choose_colormap
from gmb.rendering.tiles import Layer
from gmb.storage.paths import sanitize_filename
from gmb.workspace.area_service import AreaService, export_report_bytes

_FILE_FORMATS = {"Report (HTML)": ".html", "Excel": ".xlsx", "CSV": ".csv", "GeoPackage": ".gpkg", "LaTeX": ".tex"}
_OVERLAY_OPACITY = 0.7


class Overlay(StrEnum):
    """What the map shows on top of the scene. Each value is the label of its button."""

    ZONES = "Zones"
    CLASSES = "Classes"


class ZoneDisplay(NamedTuple):
    """The values of the toolbar."""

    overlay: Overlay
    indicator: str
    unit: Unit


def get_selected_zone_index(service: AreaService, clicks: list[tuple[float, float]]) -> int | None:
    """Return the zone selected on the map, the chart or the table. `clicks` are (row, column) on the map."""
    if clicks:
        _select_zone(service, service.find_zone_at(*clicks[0]))
    rows = st.session_state.get(_get_table_key(service), {}).get("selection", {}).get("rows")
    return int(rows[0]) if rows else None


def select_zone_display(area_report: AreaReport) -> ZoneDisplay:
    """Show the toolbar, unless the report has no zones."""
    statistics = area_report.zonal_statistics
    if not area_report.has_zones:
        return ZoneDisplay(Overlay.CLASSES, statistics.primary_indicator, Unit.PERCENT)
    overlay = st.segmented_control(
        "Layer", list(Overlay), default=Overlay.ZONES, required=True, label_visibility="collapsed"
    )
    indicator = st.selectbox("Class", list(statistics.indicators), label_visibility="collapsed", width=180)
    unit = st.segmented_control(
        "Unit", area_report.ranking_units, default=Unit.PERCENT, required=True, label_visibility="collapsed"
    )
    return ZoneDisplay(overlay, indicator, unit)


def show_area_results(
    service: AreaService,
    area_report: AreaReport,
    display: ZoneDisplay,
    selected_zone_index: int | None,
    *,
    map_key: str,
    scene_layer: Layer,
    is_drawing_shape: bool,
) -> None:
    """Show the map and, if the report has zones, their ranking and their table."""
    grid = service.zonal_statistics.raster_info.grid
    has_choropleth = display.overlay is Overlay.ZONES
    zone_values = area_report.get_zone_values(display.indicator, display.unit) if has_choropleth else []
    show_map = partial(
        show_scene_map,
        map_key,
        scene_layer,
        service.build_layers(zone_values, selected_zone_index),
        is_georeferenced=grid.is_georeferenced,
        opacity=_OVERLAY_OPACITY,
    )
    if not area_report.has_zones:
        with st.container():
            show_map(tool="shape" if is_drawing_shape else None)
        return
    map_column, chart_column = st.columns([3, 2])
    with map_column, st.container(key="measured"):
        show_map(tool="click", focus_bounds=grid.pixel_bounds)
    with chart_column:
        figure = build_ranking_figure(area_report, display.indicator, display.unit, selected_zone_index)
        show_figure(figure, service.cache_key, partial(_select_zone, service))
        if has_choropleth:
            show_colormap_legend(choose_colormap(zone_values), f"On the map, in {display.unit}")
    table = area_report.build_indicator_table(display.indicator)
    show_table(table, 8, key=_get_table_key(service), on_select="rerun", selection_mode="single-row")


def show_zone_summary(area_report: AreaReport, zone: ZoneResult) -> None:
    """Show the area and the percentage of each indicator in `zone`."""
    st.markdown(f"**{escape_markdown(zone.display_name)}** · {zone.describe_estimation()}")
    class_names = area_report.zonal_statistics.raster_info.classes
    colors = dict(zip(class_names, get_class_colors(class_names), strict=True))
    indicators = area_report.zonal_statistics.indicators if zone.mapped_area else {}
    rows = []
    for name, class_weights in indicators.items():
        statistics = zone.compute_statistics(class_weights)
        hectares = _format_estimate(statistics.hectares, statistics.hectares_margin, ",.2f", " ha")
        percent = _format_estimate(to_percent(statistics.fraction), to_percent(statistics.fraction_margin), ".1f", "%")
        rows.append(
            f"<i style='background:{colors.get(name, 'none')}'></i><span>{escape(name)}</span>{hectares}{percent}"
        )
    st.html(f"<div class='gmb-legend gmb-areas'>{''.join(rows)}</div>")


def show_area_downloads(service: AreaService, area_report: AreaReport, scene_name: str) -> None:
    """Show the menu of exports, and the description of the method."""
    stem = f"{sanitize_filename(Path(scene_name).stem)}-areas"
    file_formats = dict(_FILE_FORMATS)
    if area_report.zonal_statistics.is_derived_raster:
        file_formats["Counted map (GeoTIFF)"] = ".tif"
    with st.popover("Download", icon=":material/download:", type="primary"):
        for label, suffix in file_formats.items():
            export = partial(export_report_bytes, area_report, suffix)
            st.download_button(label, export, f"{stem}{suffix}", on_click="ignore", width="stretch")
    with st.popover("Method", icon=":material/info:"):
        show_properties(describe_method(area_report))
        show_command(service.to_cli_args())


def _get_table_key(service: AreaService) -> str:
    return f"zones {service.cache_key}"


def _select_zone(service: AreaService, zone_index: int | None) -> None:
    st.session_state[_get_table_key(service)] = {"selection": {"rows": [] if zone_index is None else [zone_index]}}


def _format_estimate(value: float | None, margin: float | None, format_spec: str, unit: str) -> str:
    if value is None:
        return "<b></b>"
    margin_html = f"<small>± {margin:{format_spec}}</small>" if margin else ""
    return f"<b>{value:{format_spec}}{unit}{margin_html}</b>"
