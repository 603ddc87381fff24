"""List the polygon layers of a workspace, which serve as zones or as exclusions."""

from dataclasses import dataclass
from pathlib import Path

from gmb.areas.zones import NAME_FIELDS, POPULATION_FIELDS, find_field
from gmb.errors import GmbError
from gmb.geo.vector_io import list_vector_files, read_layer_fields
from gmb.storage.hashing import get_file_signature
from gmb.workspace.workspace import Workspace

_MAX_CACHED_FILES = 256


@dataclass(frozen=True)
class ZoneSource:
    """One layer of a file in the zone catalog. `layer` is None if the file needs no layer name."""

    name: str
    path: Path
    layer: str | None
    field_names: list[str]

    @property
    def default_name_field(self) -> str | None:
        return find_field(self.field_names, NAME_FIELDS)

    @property
    def default_population_field(self) -> str | None:
        return find_field(self.field_names, POPULATION_FIELDS)


def list_zone_sources(workspace: Workspace) -> dict[str, ZoneSource]:
    """Return every layer by its selection ID. The first layer of a file has the ID of the catalog entry."""
    sources = {}
    for entry_id, entry in workspace.zone_catalog.load_entries().items():
        path = entry.source_paths[0]
        for index, (layer, field_names) in enumerate(_load_layer_fields(workspace, path).items()):
            source_id = f"{entry_id} {layer}" if index else entry_id
            name = f"{entry.name}: {layer}" if layer else entry.name
            sources[source_id] = ZoneSource(name, path, layer, field_names)
    return sources


def _load_layer_fields(workspace: Workspace, path: Path) -> dict[str | None, list[str]]:
    try:
        key = path, *map(get_file_signature, list_vector_files(path))
        return workspace.resources.get_or_create(
            "layer fields", key, lambda: read_layer_fields(path), max_size=_MAX_CACHED_FILES
        )
    except GmbError, OSError:  # the error is raised again, and shown, when the file is selected
        return {None: []}
