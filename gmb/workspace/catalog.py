"""Catalogs of the scenes, models, datasets and zones that a user has added, with one directory per entry."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pydantic import ValidationError

from gmb.config import PredictionConfig, ReaderConfig
from gmb.errors import WorkspaceError
from gmb.storage.atomic import TEMPORARY_PREFIX
from gmb.storage.paths import parse_path
from gmb.storage.records import CorruptRecordError, VersionedRecord


class UploadedFile(Protocol):
    name: str

    def getbuffer(self) -> memoryview: ...


class EntryManifest(VersionedRecord):
    """The contents of `entry.json`."""

    name: str
    sources: tuple[str, ...]
    """Absolute paths of external files, or paths relative to the entry's directory."""
    settings: PredictionConfig = PredictionConfig()
    labels: str | None = None


@dataclass(frozen=True)
class CatalogEntry:
    id: str
    directory: Path
    manifest: EntryManifest
    is_built_in: bool = False

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def source_paths(self) -> list[Path]:
        return [self.directory / source for source in self.manifest.sources]

    @property
    def reader_config(self) -> ReaderConfig:
        return ReaderConfig.from_matching_fields(self.manifest.settings.get_overrides())

    def update_manifest(self, **changes: object) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self.manifest.model_copy(update=changes).save_with_backup(self.directory / "entry.json")


class Catalog:
    def __init__(self, directory: Path, built_in_manifests: Mapping[str, EntryManifest]) -> None:
        self.directory = directory
        self._built_in_manifests = built_in_manifests
        self.load_errors: list[str] = []

    def load_entries(self) -> dict[str, CatalogEntry]:
        """Return the built-in entries, then the others from oldest to newest. Set `load_errors` for unreadable ones."""
        manifests = dict(self._built_in_manifests)
        errors = []
        for path in sorted(self.directory.glob("[!.]*/entry.json")):
            try:
                manifest = EntryManifest.from_file(path)
            except WorkspaceError as error:
                errors.append(str(error))
                continue
            if built_in_manifest := self._built_in_manifests.get(path.parent.name):
                # The package may have moved since a built-in entry's settings were saved.
                manifest = built_in_manifest.model_copy(update={"settings": manifest.settings})
            manifests[path.parent.name] = manifest
        self.load_errors = errors  # a single assignment, because other tabs load the entries concurrently
        return {
            entry_id: CatalogEntry(entry_id, self.directory / entry_id, manifest, entry_id in self._built_in_manifests)
            for entry_id, manifest in manifests.items()
        }

    def list_corrupt_entries(self) -> list[CatalogEntry]:
        """Return the entries whose `entry.json` is corrupt, each with its partially recovered manifest."""
        entries = []
        for path in sorted(self.directory.glob("[!.]*/entry.json")):
            with suppress(WorkspaceError):  # a newer format version
                try:
                    EntryManifest.from_file(path)
                except CorruptRecordError:
                    entry_id = path.parent.name
                    manifest = self._built_in_manifests.get(entry_id, recover_manifest(path.parent))
                    entries.append(CatalogEntry(entry_id, path.parent, manifest, entry_id in self._built_in_manifests))
        return entries

    def get_unused_name(self, name: str) -> str:
        used_names = {entry.name for entry in self.load_entries().values()}
        candidates = (name, *(f"{name} ({number})" for number in range(2, len(used_names) + 3)))
        return next(candidate for candidate in candidates if candidate not in used_names)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary directory, which is deleted on exit unless it is passed to `add_entry`."""
        directory = self.directory / f"{TEMPORARY_PREFIX}{os.urandom(6).hex()}"
        directory.mkdir(parents=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def add_entry(
        self, staging_directory: Path, name: str, source_paths: Iterable[Path], **details: object
    ) -> CatalogEntry:
        manifest = EntryManifest.validate_values(
            {"name": self.get_unused_name(name), "sources": encode_sources(source_paths, staging_directory), **details}
        )
        manifest.to_file(staging_directory / "entry.json")
        entry_id = f"{time.time_ns():x}"
        return CatalogEntry(entry_id, staging_directory.rename(self.directory / entry_id), manifest)


def encode_sources(paths: Iterable[Path], entry_directory: Path) -> tuple[str, ...]:
    """Return `paths` in the form that `EntryManifest.sources` stores."""
    return tuple(
        path.relative_to(entry_directory).as_posix() if path.is_relative_to(entry_directory) else str(path)
        for path in paths
    )


def recover_manifest(entry_directory: Path) -> EntryManifest:
    """Return what `entry.json` still holds. `sources` is empty unless the whole list remains."""
    values = EntryManifest.read_partial_values(entry_directory / "entry.json")
    if "settings" not in values:  # `settings` is stored after `sources`, so `sources` may be truncated
        values["sources"] = ()
    try:
        return EntryManifest.model_validate({"name": entry_directory.name} | values)
    except ValidationError:
        return EntryManifest(name=entry_directory.name, sources=())


def save_uploads(uploads: Iterable[UploadedFile], directory: Path) -> list[Path]:
    directory.mkdir()
    paths: list[Path] = []
    for upload in uploads:
        path = directory / (PureWindowsPath(upload.name).name.lstrip(".") or "file")  # the name is untrusted
        if path.exists():
            raise WorkspaceError(f"Two uploaded files have the name {path.name}. Rename one.")
        path.write_bytes(upload.getbuffer())
        paths.append(path)
    return paths


def strip_quotes(text: str) -> str:
    return text.strip().strip("\"'“”")


def parse_user_path(text: str) -> Path:
    """Parse a path pasted from a file manager, which may be quoted or a file:// URL."""
    text = strip_quotes(text)
    if text.startswith("file://"):
        text = url2pathname(urlsplit(text).path)
    if not text:
        raise WorkspaceError("The path is empty. Enter a path, or choose a file.")
    return parse_path(text)
