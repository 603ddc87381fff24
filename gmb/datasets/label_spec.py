"""Parse a label spec, which is the value of `--labels`."""

import re
from dataclasses import replace

from gmb.classes import (
    BACKGROUND_NAMES,
    NO_DATA,
    normalize_class_name,
)
from gmb.datasets.label_schema import (
    LABEL_PRESETS,
    OUTSIDE_POLYGONS,
    UNCLASSIFIED_POLYGON,
    LabelSchema,
    LabelValue,
    build_label_schema,
    is_color,
)
from gmb.errors import ConfigError, Parameter, format_list

LABELS_PARAMETER = Parameter("labels")
_IGNORE_NAMES = ("ignore", "ignored", "nodata", "no data")


def parse_label_schema(text: str) -> LabelSchema:
    """Parse a preset name, class names in index order, or entries such as `tree=6+7` and `ignore=#000000`."""
    if text.strip().casefold() in LABEL_PRESETS:
        return LABEL_PRESETS[text.strip().casefold()]
    entries = _parse_entries(text)
    explicit_values = frozenset(value for _, values in entries for value in values)
    names: list[str] = []
    class_values: list[list[LabelValue]] = []
    ignored_values: list[LabelValue] = []
    positional_count = 0
    for name, values in entries:
        if not values:
            values = [positional_count, normalize_class_name(name)]
            positional_count += 1
        if normalize_class_name(name) in _IGNORE_NAMES:
            ignored_values += values
        else:
            names.append(name)
            class_values.append(values)
    if not 2 <= len(names) < NO_DATA or len(set(map(normalize_class_name, names))) < len(names):
        raise make_syntax_error(text, "expected two or more classes with unique names")
    all_values = [*ignored_values, *(value for values in class_values for value in values)]
    if duplicates := {value for value in all_values if all_values.count(value) > 1}:
        raise ConfigError(t"{LABELS_PARAMETER} assigns {format_list(duplicates)} to more than one class.")
    if len(names) == 2 == positional_count and UNCLASSIFIED_POLYGON not in explicit_values:
        class_values[1].append(UNCLASSIFIED_POLYGON)
    if OUTSIDE_POLYGONS not in explicit_values:
        class_values[0].append(OUTSIDE_POLYGONS)
    return replace(
        build_label_schema(text, names, class_values, [NO_DATA, *ignored_values]), explicit_values=explicit_values
    )


def _parse_entries(text: str) -> list[tuple[str, list[LabelValue]]]:
    """Return each entry's name and values. A positional name has no values."""
    entries: list[tuple[str, list[LabelValue]]] = []
    positional_names: list[str] = []
    for entry in re.split("[,;\n]", text.rstrip(",; \r\n")):
        name, separator, values_text = (part.strip() for part in entry.partition("="))
        if not normalize_class_name(name):
            raise make_syntax_error(text, "an entry has no class name")
        if not re.search(r"[^\W\d_]", name) or is_color(name.casefold()):
            raise make_syntax_error(text, f"{name!r} is a value, where a class name is expected. Join values with +")
        if separator:
            parts = [normalize_class_name(part) for part in values_text.split("+")]
            if not all(parts) or "=" in values_text:
                raise make_syntax_error(text, f"{entry.strip()!r} is not NAME=VALUE or NAME=VALUE+VALUE")
            entries.append((name, [int(part) if re.fullmatch(r"-?\d+", part) else part for part in parts]))
            continue
        if name.casefold() in LABEL_PRESETS:
            raise make_syntax_error(text, f"the preset {name} takes no other entries")
        numbers = {int(digits) for digits in re.findall(r"\d+", name)}
        if re.search("[:#+]", name) or numbers - {len(positional_names)}:
            raise make_syntax_error(text, f"{name!r} seems to contain a value, which must follow an equals sign")
        positional_names.append(name)
        entries.append((name, []))
    has_class_values = any(values and normalize_class_name(name) not in _IGNORE_NAMES for name, values in entries)
    if not has_class_values:
        return entries
    for name in positional_names:
        if (name, []) != entries[0] or normalize_class_name(name) not in BACKGROUND_NAMES:
            raise make_syntax_error(text, f"{name!r} has no value, although other classes have one")
    return entries


def make_syntax_error(text: str, cause: str) -> ConfigError:
    """Return the error for the invalid label spec `text`."""
    return ConfigError(
        t"{LABELS_PARAMETER} {text!r} is invalid: {cause}. Expected a preset ({', '.join(LABEL_PRESETS)}), "
        t"names for the values 0, 1, 2 such as background,lawn,tree, or entries such as "
        t"background=1+2,tree=#00ff00,ignore=0."
    )


def parse_overrides(text: str | None) -> dict[LabelValue, int] | None:
    """Return the overrides in a label spec that leaves the classes to be detected, or None if it lists them."""
    overrides: dict[LabelValue, int] = {}
    if text and text.strip().casefold() in LABEL_PRESETS:
        return None
    for name, values in _parse_entries(text) if text else ():
        if values and normalize_class_name(name) in _IGNORE_NAMES:
            overrides |= dict.fromkeys(values, NO_DATA)
        elif normalize_class_name(name) == "background" and values == [OUTSIDE_POLYGONS]:
            overrides[OUTSIDE_POLYGONS] = 0
        else:
            return None
    return overrides


def has_explicit_classes(label_spec: str | None) -> bool:
    """Return whether `label_spec` lists the classes, so that they are not inferred."""
    return parse_overrides(label_spec) is None


def ignores_outside_area(label_spec: str | None) -> bool:
    """Return whether `label_spec` declares the area outside all polygons as unlabeled."""
    entries = _parse_entries(label_spec) if label_spec and label_spec.strip().casefold() not in LABEL_PRESETS else []
    return any(normalize_class_name(name) in _IGNORE_NAMES and OUTSIDE_POLYGONS in values for name, values in entries)


def extract_class_field(text: str | None) -> tuple[str | None, str | None]:
    """Split a label spec into the polygon attribute that `field=NAME` names, and the remaining entries."""
    matches = list(re.finditer(r"(?i)(?:^|[,;])\s*field\s*=([^,;]*)", text or ""))
    if not text or not matches:
        return None, text
    if len(matches) > 1:
        raise ConfigError(t"{LABELS_PARAMETER} {text!r} has more than one entry field=NAME.")
    return matches[0][1].strip(), text.replace(matches[0][0], "").strip(" ,;") or None
