"""Detect the directory layout of a dataset, and pair its images with their labels."""

import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import TTLCache

from gmb.datasets.split_lists import ImageIndex
from gmb.errors import DatasetError, SceneError, format_list
from gmb.geo.discovery import is_raster_name
from gmb.geo.source_files import list_source_files
from gmb.storage.hashing import compute_short_digest, get_file_signature
from gmb.storage.paths import list_files

DATA_VERSION = 2
"""The version of the rules for reading a dataset. A run resumes with the version that it started with.

Version 1 applies only a mask's non-zero nodata value, accepts ambiguous labels, reads no CSV split list, and splits
with no regard to overlap.
"""

VECTOR_SUFFIXES = (".gpkg", ".geojson", ".shp", ".fgb")
SPLITS = ("train", "val", "test")

_LAYOUT_HINT = (
    "Put images in images/ and masks of the same names in labels/, "
    "or use the PASCAL VOC, ISPRS Potsdam or FLAIR layout."
)
_ROLE_DIRECTORIES = {
    "image": ("images", "image", "img", "imgs", "img_dir", "jpegimages"),
    "labels": ("labels", "label", "masks", "mask", "msk", "annotations", "ann_dir", "gt", "segmentationclass"),
    "ndvi": ("ndvi",),
}
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_POTSDAM_TEST_TILES = "2_13 2_14 3_13 3_14 4_13 4_14 4_15 5_13 5_14 5_15 6_13 6_14 6_15 7_13".split()  # noqa: SIM905
_UNSUPPORTED_LABEL_FORMATS = {
    ".json": "JSON annotations, as labelme writes them",
    ".txt": "text annotations, as YOLO uses them",
    ".xml": "XML annotations, as PASCAL VOC uses for detection",
    **{suffix: f"{suffix} files" for suffix in (".bmp", ".gif", ".webp", ".npy", ".npz", ".mat", ".kml", ".parquet")},
}
_LARGE_DATASET_FILE_COUNT = 2000
_large_dataset_signatures: TTLCache[Path, str] = TTLCache(16, ttl=2)
"""A page requests the signature several times per rerun, and listing a large dataset is slow."""
_signature_lock = threading.Lock()


class _MissingMaskError(DatasetError):
    def __init__(self, message: str, image_paths: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.image_paths = image_paths


@dataclass(frozen=True)
class SamplePaths:
    """The files of one sample."""

    image_path: Path
    label_path: Path
    group: str
    """The samples of one group are geographically close, and stay in the same split."""
    split: str | None = None
    ndvi_path: Path | None = None


@dataclass(frozen=True)
class DatasetLayout:
    """The samples of a dataset directory, and the convention that they follow."""

    name: str
    sample_paths: list[SamplePaths]
    label_preset: str | None = None
    """The preset that this layout's masks always follow."""
    split_list_paths: tuple[Path, ...] = ()
    is_disjoint: bool = False
    """Whether the published dataset has no overlapping images."""


def get_dataset_signature(root: Path) -> str:
    """Return a string that changes when any file of the dataset does, including link targets and VRT sources."""
    with _signature_lock:
        if signature := _large_dataset_signatures.get(root):
            return signature
    paths = list_files(root)
    for path in [path for path in paths if path.suffix.lower() == ".vrt"]:
        with suppress(SceneError):  # opening the dataset reports it
            paths += list_source_files(path)
    signature = compute_short_digest(DATA_VERSION, [get_file_signature(path) for path in paths if path.exists()])
    if len(paths) > _LARGE_DATASET_FILE_COUNT:
        with _signature_lock:
            _large_dataset_signatures[root] = signature
    return signature


def detect_layout(root: Path, version: int = DATA_VERSION) -> DatasetLayout:
    """Detect the layout of the dataset in `root`.

    Raises:
        DatasetError: If the layout is unknown, or an image has no labels.
    """
    if root.is_file():
        action = "Unpack it first." if root.suffix.lower() in (".zip", ".tar", ".gz", ".7z") else _LAYOUT_HINT
        raise DatasetError(f"{root} is a file; expected a directory of images and labels. {action}")
    if not root.is_dir():
        raise DatasetError(f"There is no directory {root}.")
    all_files = list_files(root)
    files = [path for path in all_files if is_raster_name(path) or path.suffix.lower() in VECTOR_SUFFIXES]
    split_lists = [
        path for path in all_files if _is_split_list(path) and (version > 1 or path.suffix.casefold() == ".txt")
    ]
    try:
        layout = (
            _detect_potsdam(files) or _detect_flair(root, files) or _detect_directory_layout(root, files, split_lists)
        )
    except _MissingMaskError as error:
        _check_label_format(error.image_paths, all_files)
        raise
    if layout:
        return layout
    _check_label_format(files, all_files)
    raise DatasetError(f"{root} contains no labeled data in a supported layout. {_LAYOUT_HINT}")


def _check_label_format(images: Sequence[Path], files: list[Path]) -> None:
    """Raise if `images` have labels in a format that is not supported."""
    if not images:
        return
    stems = {image.stem.casefold() for image in images}
    for file in files:
        suffix = file.suffix.lower()
        if suffix in _UNSUPPORTED_LABEL_FORMATS and file.stem.casefold() in stems:
            label_format = _UNSUPPORTED_LABEL_FORMATS[suffix]
        elif suffix == ".json" and re.search("coco|instances|annotations", str(file.parts[-2:]).casefold()):
            label_format = "JSON annotations, as COCO uses them"
        else:
            continue
        raise DatasetError(
            f"The labels, such as {file}, are {label_format}, which gmb does not read. Export them as PNG or TIFF "
            f"masks with the images' names in labels/, or as georeferenced polygons ({', '.join(VECTOR_SUFFIXES)})."
        )


def _detect_potsdam(files: list[Path]) -> DatasetLayout | None:
    def find_tiles(kind: str) -> dict[str, Path]:
        tiles = {}
        for file in reversed(files):
            if match := re.fullmatch(rf"top_potsdam_0?(\d+)_0?(\d+)_{kind}", file.stem, re.IGNORECASE):
                tiles[f"{match[1]}_{match[2]}"] = file
        return tiles

    images = find_tiles("RGBIR") or find_tiles("RGB")
    labels = find_tiles("label") or find_tiles("label_noBoundary")
    _raise_if_unlabeled([image for tile, image in images.items() if tile not in labels])
    sample_paths = [
        SamplePaths(images[tile], labels[tile], tile, "test" if tile in _POTSDAM_TEST_TILES else "train")
        for tile in images
    ]
    return DatasetLayout("ISPRS Potsdam", sample_paths[::-1], "potsdam", is_disjoint=True) if sample_paths else None


def _detect_flair(root: Path, files: list[Path]) -> DatasetLayout | None:
    def find_patches(prefix: str) -> dict[str, Path]:
        named = (file for file in files if re.fullmatch(rf"{prefix}_\d+", file.stem))
        return {file.stem[4:]: file for file in named if file.parent.name == prefix.lower()}

    images = find_patches("IMG")
    labels = find_patches("MSK")
    if not labels:
        return None
    _raise_if_unlabeled([image for number, image in images.items() if number not in labels])
    sample_paths = [
        SamplePaths(
            image, labels[number], "/".join(image.parts[-4:-2]), _get_split_name(image.relative_to(root)) or "train"
        )
        for number, image in images.items()
    ]
    return DatasetLayout("FLAIR", sample_paths, "flair", is_disjoint=True) if sample_paths else None


def _detect_directory_layout(root: Path, files: list[Path], split_lists: list[Path]) -> DatasetLayout | None:
    files_by_role: dict[str, dict[tuple[str, ...], Path]] = defaultdict(dict)
    for file in files:
        if role_and_key := _get_role_and_key(file.relative_to(root)):
            role, key = role_and_key
            if key in files_by_role[role]:
                raise DatasetError(f"{files_by_role[role][key]} and {file} have the same name. Keep one of them.")
            files_by_role[role][key] = file
    images = files_by_role["image"]
    # One file of polygons, or one NDVI raster, can serve all the images.
    vectors = [file for file in files if file.suffix.lower() in VECTOR_SUFFIXES]
    unpaired_ndvi = [file for key, file in files_by_role["ndvi"].items() if key not in images]
    has_per_image_labels = any(key in images or is_raster_name(file) for key, file in files_by_role["labels"].items())
    shared_labels = vectors[0] if len(vectors) == 1 and not has_per_image_labels else None
    shared_ndvi = unpaired_ndvi[0] if len(unpaired_ndvi) == 1 == len(files_by_role["ndvi"]) else None
    sample_paths = []
    unlabeled_images = []
    for key, image in images.items():
        if labels := files_by_role["labels"].get(key, shared_labels):
            split = _get_split_name(image.relative_to(root))
            sample_paths.append(
                SamplePaths(image, labels, "/".join(key), split, files_by_role["ndvi"].get(key, shared_ndvi))
            )
        else:
            unlabeled_images.append(image)
    is_voc = any(image.parent.name.casefold() == "jpegimages" for image in images.values())
    name = "PASCAL VOC" if is_voc else "images and labels"
    split_lists = [file for file in split_lists if file.suffix.casefold() == ".txt"] or split_lists
    voc_lists = [path for path in split_lists if path.parent.name.casefold() == "segmentation"]
    if sample_paths and split_lists and (voc_lists or not any(paths.split for paths in sample_paths)):
        split_lists = voc_lists or split_lists
        return DatasetLayout(
            name, _apply_split_lists(sample_paths, unlabeled_images, split_lists), split_list_paths=tuple(split_lists)
        )
    _raise_if_unlabeled(unlabeled_images)
    return DatasetLayout(name, sample_paths) if sample_paths else None


def _get_role_and_key(relative_path: Path) -> tuple[str, tuple[str, ...]] | None:
    """Return a file's role, and the key that pairs it: its path without the role's directory and suffix."""
    directories = [part.casefold() for part in relative_path.parts[:-1]]
    stem = relative_path.stem.casefold()
    for depth, directory in reversed(list(enumerate(directories))):
        for role, names in _ROLE_DIRECTORIES.items():
            if directory in names and (role == "labels" or is_raster_name(relative_path)):
                stem = re.sub(rf"[_-]({'|'.join(names)})$", "", stem)
                return role, (*directories[:depth], *directories[depth + 1 :], stem)
    return ("ndvi", (*directories, stem)) if stem == "ndvi" else None


def _get_split_name(relative_path: Path) -> str | None:
    tokens = (token for directory in relative_path.parts[-2::-1] for token in re.split(r"[\W_]+", directory.casefold()))
    return next((_SPLIT_ALIASES[token] for token in tokens if token in _SPLIT_ALIASES), None)


def _is_split_list(file: Path) -> bool:
    return file.suffix.casefold() in (".txt", ".csv") and file.stem.casefold() in _SPLIT_ALIASES


def _apply_split_lists(
    sample_paths: list[SamplePaths], unlabeled_images: list[Path], split_lists: list[Path]
) -> list[SamplePaths]:
    """Return the samples that `split_lists` name, each with the split of its list."""
    paths_by_image = {paths.image_path: paths for paths in sample_paths}
    role_directories = {name for names in _ROLE_DIRECTORIES.values() for name in names}
    index = ImageIndex([*paths_by_image, *unlabeled_images], role_directories)
    listed: dict[tuple[Path, str], SamplePaths] = {}
    for file in split_lists:
        split = _SPLIT_ALIASES[file.stem.casefold()]
        images = index.read_split_list(file)
        _raise_if_unlabeled([image for image in images if image not in paths_by_image])
        for image in images:
            listed[image, split] = replace(paths_by_image[image], split=split)
    if not listed:
        raise DatasetError(f"{format_list(split_lists)} lists no image. Add image names, or remove the file.")
    return list(listed.values())


def _raise_if_unlabeled(unlabeled_images: list[Path]) -> None:
    if unlabeled_images:
        images = format_list(unlabeled_images, 3)
        message = f"There is no mask for {images}. Add one of the same name, or remove the image."
        raise _MissingMaskError(message, unlabeled_images)
