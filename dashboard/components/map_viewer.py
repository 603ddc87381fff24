"""The Leaflet map. It is built once per scene, and later runs send only its layers and markers."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import folium
import numpy as np
import streamlit as st
from folium.template import Template
from streamlit_folium import st_folium

from dashboard.server.auth import BASE_MAP_HOST
from dashboard.server.routes import create_tile_url
from dashboard.session import get_session_state
from gmb.geo.grid import WGS84, PixelBounds, RasterGrid, get_lat_lon_corners
from gmb.rendering.tiles import Layer, get_display_grid, get_native_zoom

# folium renders each script a second time as a Jinja template (`{`), streamlit-folium renames variables in it (`_`),
# and it may be embedded in HTML (`<`). A JavaScript escape sequence passes through all three unchanged.
_STRING_LITERAL_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "{_<"}


class _OfflineMap(folium.Map):
    """A map whose `JSCSSMixin` links point to the dashboard's own server."""

    glyphicons_css = ""  # folium's default loads fonts from a CDN

    def __init__(self) -> None:
        super().__init__(
            location=(0, 0), tiles=None, font_size="0.75rem", zoom_snap=0.25, fade_animation=False, box_zoom=False
        )
        self.default_js = [(name, f"/gmb/static/{name}.js") for name in ("vendor/leaflet", "map", "split_view")]
        self.default_css = [("leaflet", "/gmb/static/vendor/leaflet.css"), ("gmb", "/gmb/static/map.css")]


class _ScriptCall(folium.MacroElement):
    """A call of a function in `static/map.js`, with the map and `options` as its arguments."""

    _template = Template(
        "{% macro script(this, kwargs) %}"
        "gmb.{{ this.function_name }}(map_div, JSON.parse({{ this.options_literal }}));"
        "{% endmacro %}"
    )

    def __init__(self, function_name: str, options: Mapping[str, object]) -> None:
        super().__init__()
        self.function_name = function_name
        self.options_literal = json.dumps(json.dumps(options)).translate(_STRING_LITERAL_ESCAPES)


class SplitView(NamedTuple):
    """A second set of overlays, shown beside the first or on the other side of a swipe handle."""

    overlays: Sequence[Layer]
    titles: Sequence[str]
    is_swipe_mode: bool


class Marker(NamedTuple):
    """A dot at a scene pixel, or a ring if `color` is None."""

    row: int
    column: int
    color: str | None


class MapOverlay(NamedTuple):
    """What a side panel draws over the scene."""

    layers: Sequence[Layer] = ()
    highlighted_bounds: PixelBounds | None = None
    markers: Sequence[Marker] = ()


def show_scene_map(
    key: str,
    image: Layer,
    overlays: Sequence[Layer] = (),
    *,
    is_georeferenced: bool,
    opacity: float = 1,
    tool: str | None = None,
    highlighted_bounds: PixelBounds | None = None,
    has_base_map: bool = False,
    split_view: SplitView | None = None,
    focus_bounds: PixelBounds | None = None,
    markers: Sequence[Marker] = (),
) -> None:
    """Show `image` with `overlays`. `tool` is `click`, `box` or `shape`; `pop_selected_points` returns its input."""
    grid = image.grid
    widget_key = f"map {key}"
    scene_options = {
        "key": key,
        "corners": get_lat_lon_corners(grid, grid.pixel_bounds),
        "zoom": get_native_zoom(grid),
        "hasScale": is_georeferenced,
    }
    view_options = {
        "layers": [_serialize_layer(image, "image"), *(_serialize_layer(layer, "results") for layer in overlays)],
        "opacity": opacity,
        "tool": tool,
        "highlightCorners": get_lat_lon_corners(grid, highlighted_bounds) if highlighted_bounds else None,
        "baseMapUrl": f"{BASE_MAP_HOST}/{{z}}/{{x}}/{{y}}.png" if has_base_map and is_georeferenced else None,
        "focusCorners": get_lat_lon_corners(grid, focus_bounds) if focus_bounds else None,
        "markers": [_serialize_marker(marker, grid) for marker in markers],
        "splitView": _serialize_split_view(split_view) if split_view else None,
        # Differs after each input, so that the browser updates the map even if nothing else changed.
        "inputTime": st.session_state.get(widget_key, {}).get("time"),
    }

    def store_selected_points() -> None:
        get_session_state().selected_points[key] = st.session_state[widget_key].get("points", [])

    leaflet_map = _OfflineMap()
    leaflet_map.add_child(_ScriptCall("initializeMap", scene_options))
    st_folium(
        leaflet_map,
        widget_key,
        height=700,
        width=None,
        returned_objects=[],
        feature_group_to_add=folium.FeatureGroup().add_child(_ScriptCall("updateMap", view_options)),
        on_change=store_selected_points,
    )


def pop_selected_points(key: str, grid: RasterGrid) -> list[tuple[float, float]]:
    """Return and clear the map's input: the (row, column) of a click, or of each corner of a box or a polygon."""
    points = get_session_state().selected_points.pop(key, None)
    if not points:
        return []
    latitudes, longitudes = zip(*points, strict=True)
    rows, columns = get_display_grid(grid).to_pixel_coordinates(longitudes, latitudes, WGS84)
    return list(zip(rows.tolist(), columns.tolist(), strict=True))


def _serialize_marker(marker: Marker, grid: RasterGrid) -> dict[str, object]:
    pixel = PixelBounds(marker.row, marker.column, marker.row + 1, marker.column + 1)
    return {"position": np.mean(get_lat_lon_corners(grid, pixel), axis=0).tolist(), "color": marker.color}


def _serialize_layer(layer: Layer, pane: str) -> dict[str, object]:
    corners = get_lat_lon_corners(layer.grid, layer.grid.pixel_bounds)
    return {"url": create_tile_url(layer), "corners": corners, "pane": pane, "zoom": get_native_zoom(layer.grid)}


def _serialize_split_view(split_view: SplitView) -> dict[str, object]:
    return {
        "layers": [_serialize_layer(layer, "other") for layer in split_view.overlays],
        "titles": split_view.titles,
        "isSwipeMode": split_view.is_swipe_mode,
    }
