"""Small JSON files that store their format version."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ValidationError
from pydantic_core import from_json

from gmb.config import BaseConfig
from gmb.errors import WorkspaceError, format_validation_error
from gmb.storage.atomic import write_atomically, write_text_atomically
from gmb.storage.hashing import compute_short_digest

_BACKUP_INFIX = ".damaged-"


class CorruptRecordError(WorkspaceError):
    """A record is truncated or invalid. One of a later format raises a plain `WorkspaceError`."""


class VersionedRecord(BaseConfig):
    """A model that is stored as a JSON object with a `format` key."""

    VERSION: ClassVar[int] = 1
    DEFAULT_VERSION: ClassVar[int | None] = None
    """The version of a file without a `format` key. With None, such a file is corrupt."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load and validate a record.

        Raises:
            CorruptRecordError: If the file is truncated or invalid.
            WorkspaceError: If the file has a later format.
        """
        try:
            values = dict(json.loads(path.read_bytes()))
            cls._check_format(values, path)
            if values.pop("format", cls.DEFAULT_VERSION) != cls.VERSION:
                raise ValueError(f'it lacks "format": {cls.VERSION}')
            return cls.model_validate(values)
        except ValidationError as error:
            raise CorruptRecordError(f"{path} is corrupt: {format_validation_error(error)}.") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise CorruptRecordError(f"{path} is corrupt: {error}.") from error

    @classmethod
    def load_or_recover(cls, path: Path) -> Self:
        """Load a record, or what remains of a corrupt one. Writes nothing. Every field must have a default."""
        try:
            return cls.from_file(path)
        except FileNotFoundError:
            return cls()
        except CorruptRecordError:
            with suppress(ValueError, TypeError):
                return cls._recover(cls.read_partial_values(path))
            return cls()

    @classmethod
    def read_partial_values(cls, path: Path) -> dict[str, Any]:
        """Return the fields that a truncated record still holds."""
        complete_lines = path.read_bytes().rpartition(b"\n")[0]  # `to_file` writes one value per line
        try:
            values = dict(from_json(complete_lines, allow_partial=True))
        except ValueError, TypeError:
            return {}
        cls._check_format(values, path)
        return {key: value for key, value in values.items() if key in cls.model_fields}

    def to_file(self, path: Path) -> None:
        write_text_atomically(path, json.dumps({"format": self.VERSION} | self.model_dump(mode="json"), indent=2))

    def save_with_backup(self, path: Path) -> None:
        """Save, but keep a copy of a corrupt record at `path`, and never replace one of a later format."""
        try:
            self.from_file(path)
        except FileNotFoundError:
            pass
        except CorruptRecordError:
            self.read_partial_values(path)  # raises for a truncated record of a later format
            content = path.read_bytes()
            with write_atomically(Path(f"{path}{_BACKUP_INFIX}{compute_short_digest(content)[:8]}")) as temporary_path:
                temporary_path.write_bytes(content)
        self.to_file(path)

    @classmethod
    def describe_recovery(cls, path: Path) -> str | None:
        """Return a notice if the record at `path` is corrupt, or has replaced a corrupt one."""
        try:
            cls.from_file(path)
        except FileNotFoundError:
            pass
        except CorruptRecordError:
            return f"{path} is corrupt. What could be read of it is used, and a copy is kept when it next changes."
        if backup := next(path.parent.glob(f"{path.name}{_BACKUP_INFIX}*"), None):
            return f"{path.name} was corrupt, and may have lost entries. Delete its copy {backup} to hide this notice."
        return None

    @classmethod
    def _recover(cls, values: dict[str, Any]) -> Self:
        """Build a record from `read_partial_values`. Override this to drop an incomplete last item."""
        return cls.model_validate(values)

    @classmethod
    def _check_format(cls, values: dict[str, Any], path: Path) -> None:
        version = values.get("format")
        if isinstance(version, int) and version > cls.VERSION:
            raise WorkspaceError(f"{path} has format {version}, and this gmb reads {cls.VERSION}. Upgrade gmbformer.")
