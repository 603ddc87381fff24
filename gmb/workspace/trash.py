"""Removed entries, runs and studies. Each stays in `trash/ID/CATEGORY/NAME` until the user deletes it."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from gmb.errors import WorkspaceError


@dataclass(frozen=True)
class TrashItem:
    id: str
    path: Path
    original_path: Path
    """The directory that it was removed from, and is restored to."""


class Trash:
    def __init__(self, workspace_root: Path) -> None:
        self._root = workspace_root
        self.directory = workspace_root / "trash"

    def list_items(self) -> list[TrashItem]:
        """Return the items, most recently removed first."""
        items = []
        for path in sorted(self.directory.glob("[!.]*/[!.]*/[!.]*"), reverse=True):
            item_id, category, name = path.relative_to(self.directory).parts
            items.append(TrashItem(item_id, path, self._root / category / name))
        return items

    def add_item(self, directory: Path) -> None:
        directory.lstat()  # raises if another tab has removed it
        destination = self.directory / f"{time.time_ns():x}" / directory.relative_to(self._root)
        destination.parent.mkdir(parents=True)
        shutil.move(directory, destination)

    def restore_item(self, item: TrashItem) -> None:
        if item.original_path.exists(follow_symlinks=False):
            raise WorkspaceError(f"{item.original_path} exists. Remove or rename it, and restore the item again.")
        item.original_path.parent.mkdir(exist_ok=True)
        shutil.move(item.path, item.original_path)
        self.delete_item(item)

    def delete_item(self, item: TrashItem) -> None:
        """Delete an item permanently. A symbolic link's target stays."""
        # Renamed first, so that a kill leaves no partial item to restore.
        shutil.rmtree((self.directory / item.id).rename(self.directory / f".removed-{item.id}"))
