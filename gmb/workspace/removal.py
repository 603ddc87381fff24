"""Describe what a removal affects, and restore or delete items in the trash."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.errors import GmbError, format_list
from gmb.models.checkpoint.header import read_model_card
from gmb.models.hub import BEST_CHECKPOINT_FILENAME
from gmb.workspace.annotation_store import AnnotationRecord, get_annotations_path
from gmb.workspace.catalog import recover_manifest
from gmb.workspace.trash import TrashItem
from gmb.workspace.workspace import Workspace

_ITEM_TYPES = {
    "scenes": "Scene",
    "models": "Model",
    "datasets": "Data set",
    "zones": "Zones",
    "runs": "Run",
    "studies": "Study",
}
_GENERATED_DIRECTORIES = ("files", "maps", "examples", "checks", "counts", "overviews", "previews")
_GENERATED_FILE_PATTERNS = (
    "entry.json*",
    "run.json",
    "status.json",
    "study.json",
    "imported.json",
    "results.csv",
    "metrics.jsonl",
    "log.txt",
    "*.safetensors",
)


def describe_removal(workspace: Workspace, directory: Path) -> str:
    """Return the question that confirms `Workspace.move_to_trash(directory)`."""
    contents = list_contents(workspace, directory, directory)
    question = f"Move {get_display_name(directory)} to the trash{_format_contents(contents)}?"
    return f"{question} You can restore it under Library, Trash.{_describe_external_files(directory)}"


def describe_deletion(workspace: Workspace, item: TrashItem) -> str:
    """Return the question that confirms `delete_item(workspace, item)`."""
    contents = list_contents(workspace, item.path, item.original_path)
    question = f"Delete {get_display_name(item.path)} permanently{_format_contents(contents)}?"
    return f"{question} This cannot be undone.{_describe_external_files(item.path)}"


def get_item_type(item: TrashItem) -> str:
    return _ITEM_TYPES.get(item.original_path.parent.name, "Directory")


def get_display_name(directory: Path) -> str:
    with suppress(GmbError, OSError):
        return recover_manifest(directory).name
    return directory.name


def list_contents(workspace: Workspace, directory: Path, original_path: Path) -> list[str]:
    """Describe the contents of `directory`, as in "2 maps". `original_path` is its path outside the trash."""
    if directory.is_symlink():
        return []
    annotation_paths = [
        *directory.glob("examples/*.json"),
        *_list_model_annotation_paths(workspace, directory, original_path),
    ]
    checkpoints = [*directory.glob("*.safetensors"), *directory.glob("*/seed-*/*.safetensors")]
    counts = {
        "uploaded file": len(list(directory.glob("files/*"))),
        "map": len(list(directory.glob("maps/*/[0-9]*.tif"))),
        "run": len(list(directory.glob("*/seed-*/run.json"))),
        "checkpoint": sum(not path.name.startswith(("optimiser-", ".")) for path in checkpoints),
        "metrics log": len([*directory.glob("metrics.jsonl"), *directory.glob("*/seed-*/metrics.jsonl")]),
        "Teach example": _count_annotations(annotation_paths),
        "labelled point": _count_labeled_points(directory),
        "other file": _count_other_files(directory),
    }
    contents = [f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items() if count]
    if original_path.parent == workspace.model_catalog.directory and counts["checkpoint"]:
        contents[0] = "its checkpoint (the only copy, if it was taught here)"
    return contents


def restore_item(workspace: Workspace, item: TrashItem) -> None:
    catalog = workspace.catalogs_by_name.get(item.original_path.parent.name)
    name = catalog.get_unused_name(get_display_name(item.path)) if catalog else None
    workspace.trash.restore_item(item)
    entry = catalog.load_entries().get(item.original_path.name) if catalog else None
    if entry and entry.name != name:
        entry.update_manifest(name=name)


def delete_item(workspace: Workspace, item: TrashItem) -> None:
    annotation_paths = _list_model_annotation_paths(workspace, item.path, item.original_path)
    workspace.trash.delete_item(item)
    for path in annotation_paths:
        path.unlink(missing_ok=True)


def _list_model_annotation_paths(workspace: Workspace, directory: Path, original_path: Path) -> list[Path]:
    """Return the annotation files of the models in `directory`. They are stored in the scene directories."""
    is_replaced = directory != original_path and original_path.exists()  # a new run owns the annotations now
    if directory.is_symlink() or is_replaced:
        return []
    checkpoints = {original_path.name: directory / "model.safetensors"}
    for path in (*directory.glob(BEST_CHECKPOINT_FILENAME), *directory.glob(f"*/seed-*/{BEST_CHECKPOINT_FILENAME}")):
        checkpoints[workspace.get_run_id(original_path / path.parent.relative_to(directory))] = path
    scene_directories = [path.parent for path in workspace.scene_catalog.directory.glob("[!.]*/examples")]
    paths = []
    for model_id, checkpoint in checkpoints.items():
        if scene_directories and checkpoint.exists():
            with suppress(GmbError):
                classes = read_model_card(checkpoint).classes
                paths += [get_annotations_path(scene, model_id, classes) for scene in scene_directories]
    return [path for path in paths if path.exists()]


def _count_annotations(paths: Iterable[Path]) -> int:
    count = 0
    for path in paths:
        with suppress(GmbError):
            count += len(AnnotationRecord.load_or_recover(path).examples)
    return count


def _count_labeled_points(scene_directory: Path) -> int:
    count = 0
    for path in set(scene_directory.glob("checks/*.json")) - set(scene_directory.glob("checks/*.reference.json")):
        with suppress(GmbError):
            count += len(ReferenceSample.from_file(path).labels)
    return count


def _count_other_files(directory: Path) -> int:
    """Count what the user has put in `directory`, or in a study's runs, beside the files that gmb writes."""
    count = 0
    for path in directory.glob("[!.]*"):
        if path.is_dir(follow_symlinks=False):
            if path.name not in _GENERATED_DIRECTORIES:
                count += _count_other_files(path)
        elif not any(path.match(pattern) for pattern in _GENERATED_FILE_PATTERNS):
            count += 1
    return count


def _format_contents(contents: list[str]) -> str:
    if not contents:
        return ""
    *first, last = contents
    return f", with {', '.join(first)} and {last}" if first else f", with {last}"


def _describe_external_files(directory: Path) -> str:
    if directory.is_symlink():
        return f" It is a symbolic link, and {directory.readlink()} is not touched."
    with suppress(GmbError, OSError):
        if sources := [source for source in recover_manifest(directory).sources if Path(source).is_absolute()]:
            return f" What it reads from outside the workspace is not touched: {format_list(sources, 2)}."
    return ""
