"""The directory that stores everything a user adds or creates in the dashboard."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

import platformdirs

from gmb.errors import WorkspaceError
from gmb.jobs.queue import JobQueue
from gmb.models.hub import BEST_CHECKPOINT_FILENAME, get_bundled_models
from gmb.storage.cache import ResourceCache
from gmb.storage.hashing import compute_short_digest
from gmb.storage.locks import acquire_blocking_lock
from gmb.storage.paths import RESOURCE_DIRECTORY, StrPath, parse_path, sanitize_filename
from gmb.storage.records import VersionedRecord
from gmb.workspace.catalog import Catalog, CatalogEntry, EntryManifest
from gmb.workspace.cleanup import remove_stale_temporary_files
from gmb.workspace.trash import Trash

if TYPE_CHECKING:
    from gmb.models.network import SegmentationModel

SAMPLE_SCENE_PATH = RESOURCE_DIRECTORY / "assets" / "sample" / "rotterdam.tif"
SAMPLE_ENTRY_ID = "sample"


class Selections(VersionedRecord):
    """The contents of `workspace.json`: the selected values that all pages share, by selection name."""

    chosen: dict[str, str] = {}  # noqa: RUF012


class Workspace:
    """The catalogs, job queue, trash and selections under the directory `root`, and the resources opened from them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.queue = JobQueue(root / "jobs")
        self.runs_directory = root / "runs"
        self.studies_directory = root / "studies"
        self.comparisons_directory = root / "comparisons"
        self.scene_catalog = Catalog(
            root / "scenes",
            {SAMPLE_ENTRY_ID: EntryManifest(name="Rotterdam (sample)", sources=(str(SAMPLE_SCENE_PATH),))},
        )
        bundled_manifests = {
            name: EntryManifest(name=name, sources=(str(path),)) for name, path in get_bundled_models().items()
        }
        self.model_catalog = Catalog(root / "models", bundled_manifests)
        sample_manifest = EntryManifest(
            name="Rotterdam, labels derived from NDVI (sample)", sources=("rotterdam-ndvi-labels",)
        )
        self.dataset_catalog = Catalog(root / "datasets", {SAMPLE_ENTRY_ID: sample_manifest})
        self.zone_catalog = Catalog(root / "zones", {})
        self.trash = Trash(root)
        self.resources = ResourceCache()
        self._selections_path = root / "workspace.json"

    @classmethod
    def from_directory(cls, directory: StrPath | None = None) -> Self:
        """Open or create a workspace. The default is `GMB_WORKSPACE`, or the user's data directory."""
        default_directory = os.environ.get("GMB_WORKSPACE") or platformdirs.user_data_path("gmbformer", appauthor=False)
        workspace = cls(parse_path(directory or default_directory))
        if workspace.root.is_file():
            raise WorkspaceError(f"{workspace.root} is a file. The workspace must be a directory.")
        workspace.root.mkdir(parents=True, exist_ok=True)
        if not workspace._selections_path.exists():
            Selections().to_file(workspace._selections_path)
        Selections.load_or_recover(workspace._selections_path)  # raises for a newer format version
        remove_stale_temporary_files(workspace.root, workspace.queue)
        return workspace

    @property
    def catalogs_by_name(self) -> dict[str, Catalog]:
        """The catalogs, by directory name."""
        return {
            catalog.directory.name: catalog
            for catalog in (self.scene_catalog, self.model_catalog, self.dataset_catalog, self.zone_catalog)
        }

    def get_selection(self, selection_name: str) -> str | None:
        return Selections.load_or_recover(self._selections_path).chosen.get(selection_name)

    def set_selection(self, selection_name: str, value: str) -> None:
        with acquire_blocking_lock(self._selections_path):
            stored_values = Selections.load_or_recover(self._selections_path).chosen
            Selections(chosen=stored_values | {selection_name: value}).save_with_backup(self._selections_path)

    def describe_recovery(self) -> str | None:
        return Selections.describe_recovery(self._selections_path)

    def add_model(self, model: SegmentationModel, name: str) -> CatalogEntry:
        from gmb.models.checkpoint.serialization import write_checkpoint

        with self.model_catalog.create_staging_directory() as staging_directory:
            write_checkpoint(model, staging_directory / "model.safetensors")
            return self.model_catalog.add_entry(staging_directory, name, [staging_directory / "model.safetensors"])

    def load_model_entries(self) -> dict[str, CatalogEntry]:
        """Return the entries of the model catalog, and one for the best checkpoint of each run."""
        models = self.model_catalog.load_entries()
        checkpoint_paths = [
            *self.runs_directory.glob(f"[!.]*/{BEST_CHECKPOINT_FILENAME}"),
            *self.studies_directory.glob(f"[!.]*/*/*/{BEST_CHECKPOINT_FILENAME}"),
        ]
        for path in sorted(checkpoint_paths):
            category, *names = path.parent.relative_to(self.root).parts
            run_id = self.get_run_id(path.parent)
            manifest = EntryManifest(
                name=f"{'Run' if category == 'runs' else 'Study'} {' / '.join(names)}",
                sources=(BEST_CHECKPOINT_FILENAME,),
            )
            models[run_id] = CatalogEntry(run_id, path.parent, manifest, is_built_in=True)
        return models

    def get_run_id(self, directory: Path) -> str:
        return f"run-{compute_short_digest(directory.relative_to(self.root).parts)}"

    def move_to_trash(self, directory: Path) -> None:
        """Move an entry's, a run's or a study's directory to the trash, unless something still needs it."""
        from gmb.workspace.dependents import check_no_dependents  # imports the training modules

        with acquire_blocking_lock(self.queue.directory):  # so that no job is submitted between the check and the move
            check_no_dependents(self, directory)
            self.trash.add_item(directory)
            self.queue.prune_jobs(directory)

    def get_unused_directory(self, parent: Path, name: str) -> Path:
        """Return an unused path in `parent`, based on the sanitized `name`. Hold the lock of `parent` to create it."""
        stem = sanitize_filename(name)
        reserved = [item.original_path for item in self.trash.list_items() if item.original_path.parent == parent]
        used_names = {path.name.casefold() for path in (*parent.glob("*"), *reserved)}
        candidates = (stem, *(f"{stem}-{number}" for number in range(2, len(used_names) + 3)))
        return parent / next(candidate for candidate in candidates if candidate.casefold() not in used_names)
