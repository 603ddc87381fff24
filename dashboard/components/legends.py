"""Legends for map layers."""

from collections.abc import Iterable, Mapping
from html import escape

import streamlit as st

from gmb.classes import get_class_colors
from gmb.rendering.colormaps import CONFIDENCE_COLORMAP, NDVI_COLORMAP, Colormap


def render_fraction_bar(fractions: Iterable[float], colors: Iterable[str]) -> str:
    """Return the HTML of a stacked bar with one segment per fraction."""
    parts = (
        f"<span style='flex:{fraction};background:{color}'></span>"
        for fraction, color in zip(fractions, colors, strict=True)
    )
    return f"<div class='gmb-bar'>{''.join(parts)}</div>"


def show_class_legend(fractions: Mapping[str, float]) -> None:
    colors = get_class_colors(list(fractions))
    lines = "".join(
        f"<i style='background:{color}'></i><span>{escape(name)}</span><b>{fraction:.1%}</b>"
        for (name, fraction), color in zip(fractions.items(), colors, strict=True)
    )
    st.html(f"{render_fraction_bar(fractions.values(), colors)}<div class='gmb-legend'>{lines}</div>")


def show_color_swatches(colors: Mapping[str, str]) -> None:
    items = "".join(f"<span><i style='background:{color}'></i>{escape(name)}</span>" for name, color in colors.items())
    st.html(f"<div class='gmb-swatches'>{items}</div>")


def show_colormap_legend(colormap: Colormap, title: str, unit: str = "") -> None:
    st.html(
        f"<div class='gmb-bar' style='background:linear-gradient(to right,{','.join(colormap.colors)})'></div>"
        f"<div class='gmb-ends'><span>{colormap.vmin:g}{unit}</span>{escape(title)}"
        f"<span>{colormap.vmax:g}{unit}</span></div>"
    )


def show_layer_legend(layer_name: str) -> None:
    """Show the colormap of the layer `confidence` or `ndvi`. Other layers have none."""
    if layer_name == "confidence":
        show_colormap_legend(CONFIDENCE_COLORMAP, "Confidence", "%")
    elif layer_name == "ndvi":
        show_colormap_legend(NDVI_COLORMAP, "NDVI, higher for plants")
