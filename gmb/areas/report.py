"""Render a self-contained HTML report with the map, the statistics and the method."""

import math
from pathlib import Path

import numpy as np
import shapely
from jinja2 import Environment, FileSystemLoader
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from gmb.areas.class_raster import open_class_raster
from gmb.areas.method_description import describe_method
from gmb.areas.results import AreaReport, format_column_name
from gmb.areas.zone_result import Unit
from gmb.classes import build_class_palette, get_class_colors
from gmb.rendering.choropleth import ZoneLayer, choose_colormap
from gmb.rendering.encoding import to_data_uri

_IMAGE_SIZE = 900
_MAX_NUMBERED_ZONES = 80


def render_html_report(area_report: AreaReport) -> str:
    statistics = area_report.zonal_statistics
    raster_info = statistics.raster_info
    shapes = statistics.zones.shapes
    primary_indicator = statistics.primary_indicator
    decimation_factor = math.ceil(max(raster_info.grid.pixel_bounds.shape) / _IMAGE_SIZE)
    choropleth_column = format_column_name(primary_indicator, Unit.PERCENT)
    zone_values = area_report.get_zone_values(primary_indicator, Unit.PERCENT)
    palette = build_class_palette(raster_info.classes)
    with open_class_raster(raster_info) as class_raster:
        class_image = Image.fromarray(palette[class_raster.read_decimated(decimation_factor)])
    outline_image, choropleth_image = (
        Image.fromarray(ZoneLayer(raster_info.grid, "", shapes, values).render_full_extent(decimation_factor))
        for values in ([], zone_values)
    )
    if len(shapes) <= _MAX_NUMBERED_ZONES:
        _draw_zone_numbers(choropleth_image, shapes, decimation_factor)
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return templates.get_template("report.html").render(
        title=primary_indicator.capitalize(),
        report=area_report,
        method=describe_method(area_report),
        class_image_uri=to_data_uri(np.asarray(Image.alpha_composite(class_image, outline_image))),
        legend=zip(raster_info.classes, get_class_colors(raster_info.classes), strict=True),
        choropleth_uri=to_data_uri(np.asarray(choropleth_image)) if len(shapes) > 1 else None,
        colormap=choose_colormap(zone_values),
        choropleth_column=choropleth_column,
        tables={
            name: area_report.build_indicator_table(name) for name in statistics.indicators if area_report.has_zones
        },
    )


def _draw_zone_numbers(image: Image.Image, shapes: NDArray, decimation_factor: int) -> None:
    positions, zone_indices = shapely.get_coordinates(shapely.point_on_surface(shapes), return_index=True)
    font_size = max(10, max(image.size) / 45)
    for (x, y), zone_index in zip(positions / decimation_factor, zone_indices, strict=True):
        ImageDraw.Draw(image).text(
            (x, y), str(zone_index + 1), "black", anchor="mm", font_size=font_size, stroke_width=2, stroke_fill="white"
        )
