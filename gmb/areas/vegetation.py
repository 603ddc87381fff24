"""Select the vegetation classes. By default, only exact matches of known names are selected."""

import re
from collections.abc import Sequence

from gmb.classes import BACKGROUND_NAMES, GREEN_SPACE_NAMES, normalize_class_name
from gmb.errors import AreaError, Parameter, format_list

NO_CLASSES = "none"
"""The value of `--vegetation` that disables the vegetation total."""
_VEGETATION_NAMES = {
    *GREEN_SPACE_NAMES,
    *("vegetated", "low vegetation", "medium vegetation", "high vegetation", "herbaceous", "herbaceous vegetation"),
    *("tree", "trees", "tree canopy", "tree cover", "canopy", "forest", "wood", "woods", "woodland"),
    *("coniferous", "deciduous", "grass", "grassland", "lawn", "meadow"),
    *("shrub", "shrubs", "shrubland", "scrub", "bush", "bushes", "hedge", "brushwood"),
    *("crop", "crops", "cropland", "farmland", "vineyard", "orchard"),
}
_OTHER_NAMES = {
    *BACKGROUND_NAMES,
    *("other", "non-green", "non-vegetation", "no vegetation", "not vegetation"),
    *("built", "built-up", "building", "buildings", "roof", "greenhouse", "car", "cars", "clutter"),
    *("impervious", "impervious surface", "impervious surfaces", "road", "roads", "pavement"),
    *("bare", "bare soil", "bare ground", "barren", "soil", "sand", "rock", "snow", "water", "swimming pool"),
}


def find_unknown_classes(class_names: Sequence[str]) -> list[str]:
    """Return the classes whose names are known neither as vegetation nor as something else."""
    return [name for name in class_names if normalize_class_name(name) not in _VEGETATION_NAMES | _OTHER_NAMES]


def find_known_vegetation(class_names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(class_names) if normalize_class_name(name) in _VEGETATION_NAMES]


def get_vegetation_indices(class_names: Sequence[str], selection: str | None) -> list[int]:
    """Return the indices of the classes that `selection` names, or by default of those with a known vegetation name.

    Raises:
        AreaError: If `selection` names another class, or if the default might omit a class with an unknown name.
    """
    if selection is None:
        indices = find_known_vegetation(class_names)
        if indices and (unknown_names := find_unknown_classes(class_names)):
            known_names = ",".join(class_names[index] for index in indices)
            raise AreaError(
                t"It is not known whether these classes are vegetation: {format_list(unknown_names, 12)}. "
                t'List all vegetation classes with {Parameter("vegetation")}, such as "{known_names}".'
            )
        return indices
    names = [normalize_class_name(name) for name in class_names]
    selected_names: list[str] = []
    for entry in map(normalize_class_name, selection.split(",")):
        selected_names += (
            [entry] if entry in names else filter(None, map(normalize_class_name, re.split("[;+]", entry)))
        )
    if selected_names == [NO_CLASSES] and NO_CLASSES not in names:
        return []
    if not selected_names or not set(selected_names) <= set(names):
        raise AreaError(
            t"{Parameter('vegetation')} is {selection!r}, and the map's classes are: {format_list(class_names, 12)}."
        )
    return sorted(set(map(names.index, selected_names)))
