"""Widgets for configuration fields, derived from their pydantic definitions."""

from collections.abc import Callable, Iterable, Mapping
from itertools import batched
from typing import Literal, TypedDict, get_args, get_origin

import streamlit as st

from dashboard.components.messages import escape_markdown
from gmb.config import BaseConfig
from gmb.errors import format_field_label


class _WidgetOptions(TypedDict):
    label: str
    help: str
    key: str


def show_config_controls(
    current: BaseConfig, field_names: Iterable[str], key: str, column_count: int = 2
) -> dict[str, object]:
    """Show a widget per field and return the raw values, which the caller validates with the config class."""
    return _draw_grid(field_names, column_count, lambda name: _draw_control(current, name, f"{key} {name}"))


def ask_for_overrides(
    defaults: BaseConfig, overrides: Mapping[str, object], field_names: Iterable[str], key: str, column_count: int = 2
) -> dict[str, str]:
    """Show a widget per field, with its override as value and its default as placeholder. Returns those filled in."""
    values = _draw_grid(
        field_names, column_count, lambda name: _draw_override(defaults, overrides, name, f"{key} {name}")
    )
    return {name: value for name, value in values.items() if value}


def _draw_grid[ValueT](
    field_names: Iterable[str], column_count: int, draw_field: Callable[[str], ValueT]
) -> dict[str, ValueT]:
    values = {}
    for row in batched(field_names, column_count, strict=False):
        for column, name in zip(st.columns(column_count, vertical_alignment="bottom"), row, strict=False):
            with column:
                values[name] = draw_field(name)
    return values


def _get_widget_options(config: BaseConfig, field_name: str, key: str) -> _WidgetOptions:
    description = type(config).model_fields[field_name].description
    return {"label": format_field_label(field_name), "help": escape_markdown(description), "key": key}


def _draw_override(defaults: BaseConfig, overrides: Mapping[str, object], name: str, key: str) -> str | None:
    field = type(defaults).model_fields[name]
    default = getattr(defaults, name)
    placeholder = "automatic" if default is None else _format_value(default, digits=6)
    value = _format_value(overrides[name]) if name in overrides else ""
    widget_options = _get_widget_options(defaults, name, key)
    if field.annotation is bool or get_origin(field.annotation) is Literal:
        options = get_args(field.annotation) or ("true", "false")
        if not value:
            return st.selectbox(options=options, index=None, placeholder=placeholder, **widget_options)
        # A selectbox with an initial value has no clear button, so the empty value must be an option.
        options = ("", *options)
        return st.selectbox(
            options=options,
            index=options.index(value),
            format_func=lambda option: option or f"default ({placeholder})",
            **widget_options,
        )
    return st.text_input(value=value, placeholder=placeholder, **widget_options).strip()


def _format_value(value: object, digits: int | None = None) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if digits and isinstance(value, float):
        return f"{value:.{digits}g}"
    return str(value)


def _draw_control(current: BaseConfig, name: str, key: str) -> object:
    field = type(current).model_fields[name]
    value = getattr(current, name)
    field_types = {field.annotation, *get_args(field.annotation)}
    widget_options = _get_widget_options(current, name, key)
    if get_origin(field.annotation) is Literal:
        options = get_args(field.annotation)
        return st.selectbox(options=options, index=options.index(value), **widget_options)
    if bool in field_types:
        return st.toggle(value=value, **widget_options)
    if str in field_types or field.default is None:  # a number input cannot be emptied once it has had a value
        text = "" if value is None else str(value)
        if float in field_types:
            text = text.removesuffix(".0")
        return st.text_input(value=text, placeholder="automatic", **widget_options).strip() or field.default
    if int in field_types:
        return st.number_input(value=value, step=1, **widget_options)
    return st.number_input(value=float(value), step=abs(value or 0.1) / 10, format="%.6g", **widget_options)
