"""Class names and colors, which are the same on every page and in every file."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

NO_DATA = 255
"""The value of a pixel with no class: no data in a map, ignored in labels."""

BINARY_CLASSES = ("background", "green space")
VEGETATION_CLASSES = ("background", "low vegetation", "tree")
CHANGE_CLASSES = ("stayed other", "stayed vegetation", "gain", "loss")

BACKGROUND_NAMES = frozenset(
    {"background", "other", "non vegetation", "non-vegetation", "no vegetation", "not vegetation", "non-green"}
)
GREEN_SPACE_NAMES = frozenset({"green space", "greenspace", "urban green space", "green", "vegetation"})
"""The normalized synonyms of each class in `BINARY_CLASSES`."""

# Okabe and Ito's palette, which stays distinct under the common types of color blindness.
_CLASS_COLORS = {
    "background": "#bbbbbb",
    "low vegetation": "#f0e442",
    "tree": "#009e73",
    "green space": "#009e73",
    **dict(zip(CHANGE_CLASSES, ("#bbbbbb", "#009e73", "#56b4e9", "#d55e00"), strict=True)),
}
_FALLBACK_COLORS = ("#e69f00", "#56b4e9", "#cc79a7", "#0072b2", "#d55e00", "#332288", "#882255", "#000000")


def get_default_class_names(class_count: int) -> tuple[str, ...]:
    return {2: BINARY_CLASSES, 3: VEGETATION_CLASSES}.get(
        class_count, tuple(f"class {index}" for index in range(class_count))
    )


def normalize_class_name(name: str) -> str:
    """Return one spelling for variants such as `Low_Vegetation` and `low vegetation`."""
    return " ".join(name.replace("_", " ").casefold().split())


def get_canonical_name(name: str) -> str:
    """Return the normalized name, or the class in `BINARY_CLASSES` that it is a synonym of."""
    name = normalize_class_name(name)
    if name in BACKGROUND_NAMES:
        return BINARY_CLASSES[0]
    return BINARY_CLASSES[1] if name in GREEN_SPACE_NAMES else name


def get_class_colors(names: Sequence[str]) -> list[str]:
    """Return a `#rrggbb` color for each class name."""
    fallback_colors = cycle(_FALLBACK_COLORS)
    return [_CLASS_COLORS.get(normalize_class_name(name)) or next(fallback_colors) for name in names]


def build_class_palette(names: Sequence[str]) -> NDArray[np.uint8]:
    return build_palette(get_class_colors(names))


def build_palette(colors: Sequence[str]) -> NDArray[np.uint8]:
    """Return a (256, 4) RGBA lookup table. Indices without a color are transparent."""
    table = np.zeros((256, 4), np.uint8)
    table[: len(colors)] = [list(bytes.fromhex(f"{color[1:]}ff")) for color in colors]
    return table


def build_class_lookup(targets: Sequence[int]) -> NDArray[np.uint8]:
    """Return a 256-entry lookup table that maps index `i` to `targets[i]`, and all others to `NO_DATA`."""
    return np.array([*targets, *[NO_DATA] * (256 - len(targets))], np.uint8)
