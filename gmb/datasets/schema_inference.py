"""Infer and validate the label schema from the mask values: once per dataset, never per file."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from gmb.classes import (
    BACKGROUND_NAMES,
    BINARY_CLASSES,
    NO_DATA,
    VEGETATION_CLASSES,
    get_default_class_names,
    normalize_class_name,
)
from gmb.datasets.label_schema import (
    COLOR_SCHEMAS,
    LABEL_PRESETS,
    OUTSIDE_POLYGONS,
    UNCLASSIFIED_POLYGON,
    LabelSchema,
    LabelValue,
    build_label_schema,
    is_color,
)
from gmb.datasets.label_spec import LABELS_PARAMETER, make_syntax_error, parse_label_schema, parse_overrides
from gmb.errors import DatasetError, format_list

_CYAN = "#00ffff"


def resolve_label_schema(
    value_paths: Mapping[LabelValue, Path], label_spec: str | None, expected_classes: Sequence[str] | None = None
) -> LabelSchema:
    """Return the schema that `label_spec` defines, or infer one from the mask values.

    Args:
        value_paths: Every value in the masks, with a file that contains it.
        label_spec: The value of `--labels`, without `field=`.
        expected_classes: A model's class names.

    Raises:
        DatasetError: If a value belongs to no class.
    """
    if set(value_paths) == {OUTSIDE_POLYGONS}:
        raise DatasetError(f"No polygon of {value_paths[OUTSIDE_POLYGONS]} intersects any image. Check its CRS.")
    overrides = parse_overrides(label_spec)
    if overrides is None:
        schema = parse_label_schema(label_spec or "")
        is_positional = schema.name not in LABEL_PRESETS and not schema.explicit_values
        if is_positional and len(schema.class_names) == 2 and _is_black_and_white(set(value_paths)):
            schema = build_label_schema(schema.name, schema.class_names, [[0], [NO_DATA]], [])
    else:
        schema = _infer_schema(set(value_paths) - set(overrides), expected_classes)
        schema = replace(
            schema, value_to_class={**schema.value_to_class, **overrides}, explicit_values=frozenset(overrides)
        )
    if unknown_values := [value for value in value_paths if value not in schema.value_to_class]:
        _check_value_syntax(schema, value_paths)
        value = unknown_values[0]
        raise DatasetError(
            t"{value_paths[value]} contains the value {_format_value(value)}, which belongs to no class "
            t"({', '.join(schema.class_names)}). The masks contain {_format_values(value_paths)}. "
            t"Fix the file, or map the values to classes with {LABELS_PARAMETER}: a preset "
            t"({', '.join(LABEL_PRESETS)}), or a list such as background=0,tree=6+7,ignore=255."
        )
    return schema


def _check_value_syntax(schema: LabelSchema, mask_values: Iterable[LabelValue]) -> None:
    """Raise if the schema has a name as a value, although no polygon has a class name."""
    if any(map(_is_name, mask_values)):
        return
    for value in schema.explicit_values - {OUTSIDE_POLYGONS, UNCLASSIFIED_POLYGON}:
        if _is_name(value):
            raise make_syntax_error(schema.name, f"{value!r} is neither an integer nor a color #rrggbb")


def _is_name(value: LabelValue) -> bool:
    return isinstance(value, str) and not is_color(value)


def _is_black_and_white(values: Set[LabelValue]) -> bool:
    return NO_DATA in values and values <= {0, NO_DATA}


def validate_label_schema(
    label_schema: LabelSchema,
    value_paths: Mapping[LabelValue, Path],
    nodata_paths: Mapping[LabelValue, Path],
    *,
    is_explicit: bool,
) -> None:
    """Raise if `label_schema` would misread the mask values, or the values that files declare as nodata."""
    for value, path in nodata_paths.items():
        is_background_value = not is_explicit and value in (0, "#000000")
        if label_schema.value_to_class.get(value, 0 if is_background_value else NO_DATA) != NO_DATA:
            raise DatasetError(
                t"{path} declares {_format_value(value)} as nodata, so that value cannot be a class. The other "
                t"values are {_format_values(value_paths) or 'none'}. Set their classes with {LABELS_PARAMETER}, "
                t"such as background=1,tree=2. If the declaration is wrong, remove it: gdal_edit -unsetnodata FILE."
            )
    if label_schema.name in LABEL_PRESETS:
        return
    _check_value_syntax(label_schema, value_paths)
    is_ignored_by_default = (
        label_schema.value_to_class.get(NO_DATA) == NO_DATA and NO_DATA not in label_schema.explicit_values
    )
    if is_ignored_by_default and _is_black_and_white(set(value_paths)):
        raise DatasetError(
            t"{value_paths[NO_DATA]} contains only 0 and 255, and {LABELS_PARAMETER} does not assign 255. "
            t"Assign it to a class, such as background=0,tree=255, or add ignore=255."
        )


def assign_polygon_defaults(label_schema: LabelSchema, value_paths: Mapping[LabelValue, Path]) -> LabelSchema:
    """Assign the area outside all polygons to the background class, whatever its index."""
    if OUTSIDE_POLYGONS not in value_paths or OUTSIDE_POLYGONS in label_schema.explicit_values:
        return label_schema
    indices = [
        index for index, name in enumerate(label_schema.class_names) if normalize_class_name(name) in BACKGROUND_NAMES
    ]
    if not indices:
        raise DatasetError(
            t"None of the classes {', '.join(label_schema.class_names)} is called background, so the area outside "
            t"the polygons of {value_paths[OUTSIDE_POLYGONS]} has no class. Add {OUTSIDE_POLYGONS} to the values "
            t"of a class in {LABELS_PARAMETER}, or add ignore={OUTSIDE_POLYGONS}."
        )
    value_to_class = {**label_schema.value_to_class, OUTSIDE_POLYGONS: indices[0]}
    if (
        value_to_class.get(UNCLASSIFIED_POLYGON) == indices[0]
        and UNCLASSIFIED_POLYGON not in label_schema.explicit_values
    ):
        value_to_class[UNCLASSIFIED_POLYGON] = 1 - indices[0]
    return replace(label_schema, value_to_class=value_to_class)


def is_known_palette(palette_colors: Iterable[LabelValue], label_spec: str | None) -> bool:
    """Return whether `label_spec` or a built-in color schema covers all of `palette_colors`."""
    colors = set(palette_colors)
    overrides = parse_overrides(label_spec)
    if overrides is None:
        return colors <= set(parse_label_schema(label_spec or "").value_to_class)
    return any(colors - set(overrides) <= set(schema.value_to_class) for schema in _get_candidate_schemas(colors))


def _get_candidate_schemas(colors: Set[LabelValue]) -> list[LabelSchema]:
    """Return the built-in color schemas. ISPRS's primary colors are common, so its schemas require its cyan."""
    return [schema for schema in COLOR_SCHEMAS if _CYAN in colors or _CYAN not in schema.value_to_class]


def _infer_schema(values: set[LabelValue], expected_classes: Sequence[str] | None) -> LabelSchema:
    numbers = {value for value in values if isinstance(value, int)}
    colors = {value for value in values if isinstance(value, str) and value.startswith("#")}
    if polygon_names := sorted(map(str, values - numbers - colors - {OUTSIDE_POLYGONS, UNCLASSIFIED_POLYGON})):
        matching_names = (names for names in (BINARY_CLASSES, VEGETATION_CLASSES) if set(polygon_names) <= set(names))
        names = next(matching_names, ("background", *(name for name in polygon_names if name != "background")))
        return build_label_schema(
            "class names", names, [[names[0], OUTSIDE_POLYGONS], *([name] for name in names[1:])], []
        )
    binary_names = BINARY_CLASSES
    if (
        expected_classes
        and len(expected_classes) == 2
        and normalize_class_name(expected_classes[0]) in BACKGROUND_NAMES
    ):
        binary_names = (expected_classes[0], expected_classes[1])
    if colors:
        background_color = "#000000" if "#000000" in colors else "#ffffff"
        if len(colors - {background_color}) == 1:
            return build_label_schema(
                "one colour on a plain ground", binary_names, [[background_color], colors - {background_color}], []
            )
        return min(_get_candidate_schemas(colors), key=lambda schema: len(colors - set(schema.value_to_class)))
    if _is_black_and_white(values):
        return build_label_schema("0 and 255", binary_names, [[0], [NO_DATA]], [])
    names = get_default_class_names(3 if numbers - {0, 1, NO_DATA} else 2)
    if (
        expected_classes
        and (len(expected_classes) > 3 or len(expected_classes) == len(names))
        and UNCLASSIFIED_POLYGON not in values
    ):
        names = tuple(expected_classes)
    elif len(names) == 2:
        names = binary_names
    class_values: list[list[LabelValue]] = [[index] for index in range(len(names))]
    class_values[0].append(OUTSIDE_POLYGONS)
    if len(names) == 2:
        class_values[1].append(UNCLASSIFIED_POLYGON)
    return build_label_schema("indices", names, class_values, [NO_DATA])


def _format_value(value: LabelValue) -> str:
    return f"{value} {tuple(bytes.fromhex(str(value)[1:]))}" if is_color(value) else repr(value)


def _format_values(values: Iterable[LabelValue]) -> str:
    return format_list(sorted(values, key=lambda value: (isinstance(value, str), value)), 12)
