"""Resolve the lines of a split list, such as `train.txt`, to images."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import product
from pathlib import Path, PureWindowsPath

from gmb.errors import DatasetError, format_list
from gmb.geo.discovery import RASTER_SUFFIXES
from gmb.storage.text_encoding import decode_text

_DELIMITERS = ("\t", ";", ",", " ")
_HEADER_PATTERNS = (
    re.compile(r"(?i)(image|img|file|tile)s?([ _-]?(name|path|id|file)s?)?"),
    re.compile(r"(?i)(name|path|id)s?"),
)
"""The names of the image column, from the most specific."""


class ImageIndex:
    """Finds an image by its name, with or without its suffix and its directories."""

    def __init__(self, images: Sequence[Path], role_directories: Set[str]) -> None:
        """Index `images`. `role_directories`, such as `images`, do not distinguish one image from another."""
        self._role_directories = role_directories
        self._common_directory = Path(os.path.commonpath([image.parent for image in images]))
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._images_by_stem[_normalize_name(image.stem)].append(image)

    def read_split_list(self, path: Path) -> list[Path]:
        """Return the images that `path` lists. Headers, comments and further columns, such as masks, are skipped."""
        images: list[Path] = []
        unmatched_lines: list[str] = []
        image_column = None
        for line in decode_text(path.read_bytes(), path).splitlines():
            rows = _parse_line(line, image_column)
            if not all(rows):
                continue
            row = next((row for row in rows if self._find_images(row[0], path)), None)
            if row:
                images += self._resolve_row(row, path)
            elif line.strip().startswith(("#", "sep=")):
                continue
            elif not images and (column := _find_image_column(line)):
                image_column = column
                unmatched_lines = []  # a spreadsheet's title rows
            else:
                unmatched_lines.append(line.strip())
        if unmatched_lines:
            raise DatasetError(f"{path} lists {unmatched_lines[0]!r}, and there is no such image.")
        return images

    def _resolve_row(self, row: list[str], list_path: Path) -> list[Path]:
        matches = self._find_images(row[0], list_path)
        if len(matches) > 1:
            raise DatasetError(
                f"{list_path} lists {row[0]!r}, which matches {format_list(matches, 3)}. Add the directory to its name."
            )
        for cell in row[1:]:
            if self._find_images(cell, list_path) and matches[0] not in self._find_images(cell, list_path):
                raise DatasetError(
                    f"{list_path} has {row[0]!r} and {cell!r} on one line, and both name images. "
                    "List one image per line."
                )
        return matches

    def _find_images(self, name: str, list_path: Path) -> list[Path]:
        """Return the best matches: by the directories in `name`, and then by proximity to the list."""
        listed = PureWindowsPath(_normalize_name(name))
        candidates = self._images_by_stem.get(listed.name, [])
        if not candidates and listed.suffix in RASTER_SUFFIXES:
            candidates = self._images_by_stem.get(listed.stem, [])
        listed_directories = self._get_distinguishing_parts(listed.parts[:-1])
        matches: dict[tuple[int, int, bool], list[Path]] = defaultdict(list)
        for image in candidates:
            directories = self._get_distinguishing_parts(image.parent.relative_to(self._common_directory).parts)
            aligned = list(zip(listed_directories[::-1], directories[::-1], strict=False))
            if all(listed_part == part for listed_part, part in aligned):
                shared_depth = len(Path(os.path.commonpath([image, list_path])).parts)
                is_exact = bool(aligned) and listed_directories == directories
                matches[len(aligned), shared_depth, is_exact].append(image)
        return matches[max(matches)] if matches else []

    def _get_distinguishing_parts(self, parts: Sequence[str]) -> list[str]:
        return [name for name in map(_normalize_name, parts) if name not in self._role_directories and name != ".."]


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]


def _parse_line(line: str, image_column: tuple[str, int] | None) -> list[list[str]]:
    """Return each possible parse of `line` as its non-empty cells, with the image first."""
    if image_column and image_column[0] != " ":  # names can contain spaces
        delimiter, index = image_column
        if len(cells := _split_cells(line, delimiter)) > max(1, index) and cells[index]:
            return [[cells[index]]]
    rows = [[line.strip()], *(_split_cells(line, delimiter) for delimiter in _DELIMITERS)]
    return [[cell for cell in row if cell] for row in rows]


def _find_image_column(line: str) -> tuple[str, int] | None:
    """Return the delimiter and the index of the image column, if `line` is a header."""
    for pattern, delimiter in product(_HEADER_PATTERNS, _DELIMITERS):
        if delimiter == " " and re.search(r"\d", line):
            continue  # an image's name, such as "tile 7"
        for index, cell in enumerate(_split_cells(line, delimiter)):
            if pattern.fullmatch(cell):
                return delimiter, index
    return None


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
