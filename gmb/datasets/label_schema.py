"""Label schemas, which map mask values to classes, and the built-in ones."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gmb.classes import (
    BINARY_CLASSES,
    NO_DATA,
    VEGETATION_CLASSES,
    get_class_colors,
)

LabelValue = int | str
"""A number, a color as `#rrggbb`, or the class name of a polygon."""

OUTSIDE_POLYGONS = "(outside all polygons)"
UNCLASSIFIED_POLYGON = "(a polygon with no class)"
_COLOR_PATTERN = re.compile("#[0-9a-f]{6}")


@dataclass(frozen=True)
class LabelSchema:
    """Class names, and the class index of each mask value. `name` is stored in checkpoints."""

    name: str
    class_names: tuple[str, ...]
    value_to_class: Mapping[LabelValue, int]
    explicit_values: frozenset[LabelValue] = frozenset()
    """The values that `--labels` assigns with an equals sign."""

    def to_binary(self, name: str) -> LabelSchema:
        """Return a schema that merges low vegetation and trees into one class."""
        value_to_class = {
            value: index if index == NO_DATA else min(index, 1) for value, index in self.value_to_class.items()
        }
        return LabelSchema(name, BINARY_CLASSES, value_to_class)


def build_label_schema(
    name: str,
    class_names: Sequence[str],
    class_values: Sequence[Iterable[LabelValue]],
    ignored_values: Iterable[LabelValue],
) -> LabelSchema:
    """Build a schema from the values of each class, in the order of `class_names`."""
    value_to_class = dict.fromkeys(ignored_values, NO_DATA)
    for index, values in enumerate(class_values):
        value_to_class |= dict.fromkeys(values, index)
    return LabelSchema(name, tuple(class_names), value_to_class)


_FLAIR = build_label_schema(
    "flair", VEGETATION_CLASSES, [(1, 2, 3, 4, 5, 12, 13, 14, 18), (8, 9, 10, 11), (6, 7, 16, 17)], (0, 15, 19, 255)
)
# One ISPRS file has cars in #fcff00. Black marks the eroded boundaries of the `noBoundary` labels.
_POTSDAM_BACKGROUND = ("#ffffff", "#0000ff", "#ffff00", "#fcff00", "#ff0000")
_POTSDAM = build_label_schema(
    "potsdam", VEGETATION_CLASSES, [_POTSDAM_BACKGROUND, ["#00ffff"], ["#00ff00"]], ["#000000"]
)
LABEL_PRESETS = {
    schema.name: schema
    for schema in (_FLAIR, _FLAIR.to_binary("flair-binary"), _POTSDAM, _POTSDAM.to_binary("potsdam-binary"))
}
COLOR_SCHEMAS = (
    build_label_schema("ISPRS's colours on black", VEGETATION_CLASSES, [["#000000"], ["#00ffff"], ["#00ff00"]], []),
    _POTSDAM,
    build_label_schema("VOC's colours", VEGETATION_CLASSES, [["#000000"], ["#800000"], ["#008000"]], ["#e0e0c0"]),
    *(
        build_label_schema("gmb's colours", names, [[color] for color in get_class_colors(names)], ["#000000"])
        for names in (BINARY_CLASSES, VEGETATION_CLASSES)
    ),
)


def is_color(value: LabelValue) -> bool:
    """Return whether `value` has the form `#rrggbb`."""
    return isinstance(value, str) and bool(_COLOR_PATTERN.fullmatch(value))
