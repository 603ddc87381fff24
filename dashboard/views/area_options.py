"""The controls of the Areas page: zones, vegetation classes, exclusions and change."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import streamlit as st

from dashboard.components.map_viewer import pop_selected_points
from dashboard.components.selectors import input_number, select_option, show_add_zones_dialog
from dashboard.session import get_workspace
from gmb.areas.config import AreaConfig, ZoneConfig
from gmb.areas.vegetation import NO_CLASSES, find_known_vegetation, find_unknown_classes
from gmb.areas.zones import FULL_EXTENT_NAME, NO_FIELD, to_polygon_wkt
from gmb.geo.scene import Scene
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.zone_sources import ZoneSource, list_zone_sources

_DEFAULT_CELLS_PER_SIDE = 6


class _BuiltInZones(StrEnum):
    """The zones that need no file. Each value is a stored selection ID."""

    FULL_EXTENT = "whole"
    GRID = "grid"
    SHAPE = "shape"


_BUILT_IN_ZONE_LABELS = {
    _BuiltInZones.FULL_EXTENT.value: FULL_EXTENT_NAME,
    _BuiltInZones.GRID.value: "A grid",
    _BuiltInZones.SHAPE.value: "A shape that I draw",
}


class AreaOptions(NamedTuple):
    """The values of the controls. `config.earlier` is unset, because `earlier_entry` may not be mapped yet."""

    config: AreaConfig
    earlier_entry: CatalogEntry | None
    is_drawing_shape: bool


def select_area_options(entry: CatalogEntry, scene: Scene, class_names: tuple[str, ...]) -> AreaOptions:
    """Show all controls, for a model with `class_names`."""
    is_georeferenced = scene.grid.is_georeferenced
    sources = list_zone_sources(get_workspace()) if is_georeferenced else {}
    source_names = {source_id: source.name for source_id, source in sources.items()}
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
        zones_id = select_option("Zones", _BUILT_IN_ZONE_LABELS | source_names)
        if st.button("Add", icon=":material/add:", key="add_zones", disabled=not is_georeferenced):
            show_add_zones_dialog()
    settings: dict[str, object] = dict(_select_zone_config(zones_id, sources, entry, scene).get_overrides())
    with st.expander("Change, and what is left out", expanded=bool(find_unknown_classes(class_names))):
        earlier_entry = _select_earlier_scene(entry, scene)
        settings["vegetation"] = _select_vegetation(class_names)
        with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
            selection_name = f"Excluded {entry.id}"
            exclusion_id = select_option(selection_name, {"": "Nothing"} | source_names, "Leave out, such as farmland")
            if st.button("Add", icon=":material/add:", key="add_excluded", disabled=not is_georeferenced):
                show_add_zones_dialog(selection_name)
        if exclusion := sources.get(exclusion_id):
            settings |= {"exclude": exclusion.path, "exclude_layer": exclusion.layer}
        settings["least_patch"] = input_number(
            f"Least patch {entry.id}", "Least patch (m²)", 0, 0.0, "Smaller patches are not counted"
        )
    return AreaOptions(AreaConfig.validate_values(settings), earlier_entry, zones_id == _BuiltInZones.SHAPE)


def _select_zone_config(
    zones_id: str, sources: Mapping[str, ZoneSource], entry: CatalogEntry, scene: Scene
) -> ZoneConfig:
    if zones_id == _BuiltInZones.FULL_EXTENT:
        return ZoneConfig()
    if zones_id == _BuiltInZones.GRID:
        scene_size = max(scene.grid.pixel_bounds.shape) * max(scene.pixel_size or (1,))
        default_size = float(f"{scene_size / _DEFAULT_CELLS_PER_SIDE:.1g}")
        return ZoneConfig(grid=input_number(f"Grid {entry.id}", "A square's side (m)", default_size, 1.0))
    if zones_id == _BuiltInZones.SHAPE:
        st.caption("Click its corners on the map, and then the first one again.")
        corners = pop_selected_points(entry.id, scene.grid)
        if len(corners) > 2:
            get_workspace().set_selection(f"Shape {entry.id}", to_polygon_wkt(corners, scene.grid))
        return ZoneConfig(shape=get_workspace().get_selection(f"Shape {entry.id}"))
    source = sources[zones_id]
    field_labels = {NO_FIELD: "None"} | {name: name for name in source.field_names}
    with st.container(horizontal=True, gap="xsmall", wrap=False):
        name_field = select_option(f"Names {zones_id}", field_labels, "Names", source.default_name_field)
        population_field = select_option(
            f"Residents {zones_id}", field_labels, "Residents", source.default_population_field
        )
    return ZoneConfig(zones=source.path, layer=source.layer, name_field=name_field, population_field=population_field)


def _select_earlier_scene(entry: CatalogEntry, scene: Scene) -> CatalogEntry | None:
    entries = get_workspace().scene_catalog.load_entries() if scene.grid.is_georeferenced else {}
    names = {other.id: other.name for other in entries.values() if other.id != entry.id}
    return entries.get(select_option(f"Earlier {entry.id}", {"": "None"} | names, "Change since an earlier scene"))


def _select_vegetation(class_names: tuple[str, ...]) -> str | None:
    """Return `AreaConfig.vegetation`. If a class has an unknown name, the user selects the vegetation classes."""
    if not find_unknown_classes(class_names):
        known_names = [class_names[index] for index in find_known_vegetation(class_names)]
        labels = {"": "All vegetation"} | {name: name for name in known_names if len(known_names) > 1}
        return select_option("Vegetation", labels, "Count as vegetation") or None
    selection_name = f"Vegetation of {','.join(class_names)}"
    widget_key = f"pick {selection_name}"
    stored_names = (get_workspace().get_selection(selection_name) or "").split(",")
    st.session_state[widget_key] = [name for name in stored_names if name in class_names]
    selected_names = st.multiselect(
        "Count as vegetation",
        class_names,
        key=widget_key,
        on_change=lambda: get_workspace().set_selection(selection_name, ",".join(st.session_state[widget_key])),
    )
    return ",".join(selected_names) or NO_CLASSES
