"""Errors that the user can fix. Each message names the cause and the remedy."""

import errno
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from string.templatelib import Template, convert
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_OS_ERROR_DESCRIPTIONS = {
    errno.ENOENT: "is not there. It may have been moved.",
    errno.EACCES: "cannot be written, as it is read-only, or cannot be read. Check its permissions.",
    errno.EROFS: "cannot be written, as it is read-only. Choose another path.",
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), "cannot be written, as the disk is full. Free some space, and try again."
    ),
}
_FIELD_LABELS = {"crs": "CRS", "nodata": "No data", "arch": "Architecture"}


def format_field_label(field_name: str) -> str:
    """Return the label of a configuration field's widget in the dashboard."""
    return _FIELD_LABELS.get(field_name, field_name.replace("_", " ").capitalize())


class Parameter:
    """A setting that an error message refers to, optionally with a suggested value."""

    def __init__(self, name: str, value: object = None) -> None:
        self.name = name
        self.value = value

    def to_cli_option(self) -> str:
        """Format as `--pixel-size`, `--pixel-size 0.2` or, for the value False, `--no-resample`."""
        option = self.name.replace("_", "-")
        if self.value is False:
            return f"--no-{option}"
        if self.value is None or self.value is True:
            return f"--{option}"
        return f"--{option} {self.value}"

    def to_form_label(self) -> str:
        """Format as the dashboard labels the setting."""
        label = f"“{format_field_label(self.name)}”"
        if self.value is None:
            return label
        if isinstance(self.value, bool):
            return f"{label} {'on' if self.value else 'off'}"
        return f"{label} = {self.value}"


class TrainingParameter(Parameter):
    """A training setting, which the command line takes through `--set`."""

    def to_cli_option(self) -> str:
        """Format as `--set start=random`."""
        return f"--set {self.name}={'' if self.value is None else self.value}"


type ParameterFormatter = Callable[[Parameter], str]


class GmbError(Exception):
    """Base class of the errors that are shown without a traceback.

    Pass a t-string to refer to a setting or to wrap another error, so that each front end can name the setting in its
    own way: `SceneError(t"Give the band order with {Parameter('bands')}.")`. `str()` gives the command line's form.
    """

    base_directory: Path | None = None
    """If set, the message shows paths relative to this directory, including those that GDAL reported."""

    def __init__(self, message: str | Template) -> None:
        self._parts = _flatten_message(message)
        super().__init__(self.format_message())

    def __str__(self) -> str:
        return self.format_message()

    @property
    def code(self) -> str:
        """The error's type, which a job's status stores."""
        return type(self).__name__

    @property
    def parameter_names(self) -> list[str]:
        """The settings that the message refers to."""
        return [part.name for part in self._parts if isinstance(part, Parameter)]

    def rename_parameter(self, old_name: str, new_name: str) -> None:
        """Refer to `new_name` instead of `old_name`, where a caller passed one setting's value as another."""
        self._parts = [
            type(part)(new_name, part.value) if isinstance(part, Parameter) and part.name == old_name else part
            for part in self._parts
        ]
        self.args = (self.format_message(),)

    def format_message(self, format_parameter: ParameterFormatter | None = None) -> str:
        """Return the message, with settings formatted by `format_parameter` or else as command-line options."""
        format_parameter = format_parameter or (lambda parameter: parameter.to_cli_option())
        message = "".join(part if isinstance(part, str) else format_parameter(part) for part in self._parts)
        if self.base_directory is None:
            return message
        directory = self.base_directory
        return message.replace(f"{directory}{os.sep}", "").replace(str(directory), directory.name)


class SceneError(GmbError):
    """A raster cannot be read or predicted."""


class BandOrderError(SceneError):
    """The raster's band order is unknown or implausible."""


class PixelSizeError(SceneError):
    """The raster is too coarse for the model."""


class VectorError(GmbError):
    """A file of points or polygons cannot be read."""


class ModelError(GmbError):
    """A model cannot be found, built or loaded."""


class DatasetError(GmbError):
    """A labeled dataset is invalid."""


class RunError(GmbError):
    """A training run cannot start or resume."""


class CorrectionError(GmbError):
    """An annotation cannot be used to correct a model."""


class AreaError(GmbError):
    """Areas cannot be measured, or their accuracy assessed."""


class WorkspaceError(GmbError):
    """An item cannot be stored in the workspace, or read from it."""


class ClusterError(GmbError):
    """A cluster is unreachable, or one of its tasks failed."""


class ConfigError(GmbError):
    """A setting has an invalid value."""


class OutputError(GmbError):
    """A result cannot be written to the requested path."""


def format_list(items: Iterable[object], max_count: int = 6) -> str:
    """Join the first `max_count` items, and count the others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_error(error: BaseException, format_parameter: ParameterFormatter | None = None) -> str:
    """Format any exception for the user. Unexpected exceptions keep their type name."""
    if isinstance(error, GmbError):
        return error.format_message(format_parameter)
    if isinstance(error, OSError) and error.errno in _OS_ERROR_DESCRIPTIONS:
        return f"{error.filename or 'A file'} {_OS_ERROR_DESCRIPTIONS[error.errno]}"
    return str(error) if isinstance(error, OSError) else repr(error)


def format_validation_error(error: ValidationError) -> str:
    """Format the first four of pydantic's errors on one line."""
    descriptions = []
    for details in error.errors()[:4]:
        field_path = ".".join(map(str, details["loc"]))
        message = details["msg"].removeprefix("Value error, ")
        descriptions.append(f"{field_path}: {message}" if field_path else message)
    return "; ".join(descriptions)


def _flatten_message(message: str | Template) -> list[str | Parameter]:
    """Format everything except parameters now, so that an error holds no other objects and can be pickled."""
    parts: list[str | Parameter] = []
    for item in [message] if isinstance(message, str) else message:
        if isinstance(item, str):
            parts.append(item)
        elif isinstance(item.value, Parameter):
            parts.append(item.value)
        elif isinstance(item.value, GmbError):
            parts += item.value._parts
        elif isinstance(item.value, Template):
            parts += _flatten_message(item.value)
        else:
            parts.append(format(convert(item.value, item.conversion), item.format_spec))
    return parts
