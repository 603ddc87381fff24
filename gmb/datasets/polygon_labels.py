"""Rasterize polygon labels onto an image's grid."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from rasterio.features import rasterize

from gmb.classes import NO_DATA, normalize_class_name
from gmb.datasets.label_reader import LabelReader, MaskValue
from gmb.datasets.label_schema import OUTSIDE_POLYGONS, UNCLASSIFIED_POLYGON
from gmb.datasets.label_spec import LABELS_PARAMETER
from gmb.errors import DatasetError, Parameter, format_list
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.vector_io import list_vector_files, read_features
from gmb.storage.hashing import get_file_signature

if TYPE_CHECKING:
    from shapely import STRtree

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "class_id", "classvalue", "category")
_NON_CLASS_FIELD_PATTERN = re.compile(r"(.*_|object|f|g)?id|name|nom|(shape_)?(area|leng.*)")
_OUTSIDE_VALUE = MaskValue(None, OUTSIDE_POLYGONS)
_BLOCK_SIZE = 1024
_MIN_COVERAGE = 0.1
_MAX_GAP_FRACTION = 0.05
"""The largest uncovered fraction of the images at which polygon labels count as complete."""
_MAX_EMPTY_BLOCK_FRACTION = 1 / 3


class _Polygons(NamedTuple):
    tree: STRtree
    """The polygons from largest to smallest, so that a tree inside a lawn is drawn last."""
    codes: NDArray
    """Each polygon's index in `values`."""
    values: list[MaskValue]


class PolygonLabelReader(LabelReader):
    """A vector file of polygons. The code of the area outside all polygons is 0."""

    def __init__(self, path: Path, grid: RasterGrid, class_field: str | None) -> None:
        """Open `path`. `class_field` names the attribute with the class, which is detected by default."""
        super().__init__(path, grid)
        self._class_field = class_field
        self._file_signatures = tuple(map(get_file_signature, list_vector_files(path)))

    @override
    def read_codes(self, bounds: PixelBounds) -> NDArray:
        import shapely

        polygons = self._polygons
        grid = self.grid.get_subgrid(bounds)
        xs, ys = grid.transform @ (np.array([0, grid.width] * 2), np.repeat([0, grid.height], 2))
        indices = np.sort(polygons.tree.query(shapely.box(xs.min(), ys.min(), xs.max(), ys.max())))
        if not len(indices):
            return np.zeros(bounds.shape, np.int32)
        shapes = zip(polygons.tree.geometries[indices], polygons.codes[indices].tolist(), strict=True)
        return rasterize(shapes, bounds.shape, transform=grid.transform, dtype=np.int32)

    @override
    def get_values(self, codes: list[int]) -> list[MaskValue]:
        values = self._polygons.values
        return [values[code] for code in codes]

    def find_polygon_bounds(self) -> PixelBounds | None:
        """Return the bounding box of the pixels inside polygons, or None if the image has no such pixel."""
        has_row = np.zeros(self.grid.height, bool)
        has_column = np.zeros(self.grid.width, bool)
        for block in self.grid.pixel_bounds.split_into_blocks(_BLOCK_SIZE, _BLOCK_SIZE):
            codes = self.read_codes(block)
            has_row[block.top : block.bottom] |= codes.any(axis=1)
            has_column[block.left : block.right] |= codes.any(axis=0)
        if not has_row.any():
            return None
        top, last_row = np.flatnonzero(has_row)[[0, -1]].tolist()
        left, last_column = np.flatnonzero(has_column)[[0, -1]].tolist()
        return PixelBounds(top, left, last_row + 1, last_column + 1)

    def count_empty_block_pixels(self) -> int:
        """Return the number of pixels in the blocks of the image that no polygon intersects."""
        blocks = self.grid.pixel_bounds.split_into_blocks(_BLOCK_SIZE, _BLOCK_SIZE)
        return sum(math.prod(block.shape) for block in blocks if not self.read_codes(block).any())

    @property
    def _polygons(self) -> _Polygons:
        return _load_polygons(self.path, self._file_signatures, self.grid.crs, self._class_field)


def check_polygon_coverage(regions: Sequence[tuple[LabelReader, Counter[MaskValue]]]) -> None:
    """Raise if the area outside all polygons may be unlabeled. Each region has its reader and its value counts."""
    readers = []
    value_counts: Counter[MaskValue] = Counter()
    for reader, region_counts in regions:
        if isinstance(reader, PolygonLabelReader):
            readers.append(reader)
            value_counts.update(region_counts)
    if _OUTSIDE_VALUE not in value_counts:
        return
    coverage = 1 - value_counts[_OUTSIDE_VALUE] / value_counts.total()
    has_background_polygons = any(value.number == 0 or value.text == "background" for value in value_counts)
    if coverage < _MIN_COVERAGE:
        evidence = ""
    elif has_background_polygons and 1 - coverage > _MAX_GAP_FRACTION:
        evidence = ", and some of them are background"
    elif (empty_fraction := _compute_empty_block_fraction(set(readers))) > _MAX_EMPTY_BLOCK_FRACTION:
        evidence = f", and {empty_fraction:.0%} of the imagery has none"
    else:
        return
    raise DatasetError(
        t"The polygons of {readers[-1].path} cover {coverage:.1%} of the images{evidence}. If the rest is unlabeled, "
        t'add "ignore={OUTSIDE_POLYGONS}" to {LABELS_PARAMETER}. If it is all background, add '
        t'"background={OUTSIDE_POLYGONS}".'
    )


def _compute_empty_block_fraction(readers: set[PolygonLabelReader]) -> float:
    pixel_count = sum(math.prod(reader.grid.pixel_bounds.shape) for reader in readers)
    return sum(reader.count_empty_block_pixels() for reader in readers) / pixel_count


@lru_cache(maxsize=64)
def _load_polygons(path: Path, file_signatures: object, crs: object, class_field: str | None) -> _Polygons:
    """Read the polygons in `crs`. `file_signatures` invalidates the cache when the files change."""
    import shapely

    geometries, fields, _ = read_features(path, crs)
    areas = shapely.area(geometries)
    if len(areas) and not areas.any():
        raise DatasetError(f"{path} contains points or lines. Labels must be polygons.")
    order = np.argsort(-areas, kind="stable")
    column = _find_class_column({name.casefold(): column for name, column in fields.items()}, class_field, path)
    if column is None:
        polygon_values = [MaskValue(None, UNCLASSIFIED_POLYGON)] * len(order)
    else:
        polygon_values = [_parse_class_value(column[index], path) for index in order]
    values = list(dict.fromkeys([_OUTSIDE_VALUE, *polygon_values]))
    code_by_value = {value: code for code, value in enumerate(values)}
    codes = np.array([code_by_value[value] for value in polygon_values])
    return _Polygons(shapely.STRtree(geometries[order]), codes, values)


def _find_class_column(columns: dict[str, NDArray], class_field: str | None, path: Path) -> NDArray | None:
    """Return the attribute column with the classes, or None if every polygon is green space."""
    if class_field is not None:
        if class_field.casefold() not in (*columns, "none"):
            raise DatasetError(f"{path} has no field {class_field!r}. Its fields are: {format_list(columns, 12)}.")
        return columns.get(class_field.casefold())
    for name in _CLASS_FIELDS:
        if name in columns:
            return columns[name]
    candidates = [
        name
        for name, column in columns.items()
        if 1 < len(set(map(str, column))) <= NO_DATA and not _NON_CLASS_FIELD_PATTERN.fullmatch(name)
    ]
    if candidates:
        suggestion = Parameter("labels", f"field={candidates[0]}")
        raise DatasetError(
            t"{path} has no field called class, and one of these may contain the classes: {format_list(candidates)}. "
            t"Select one with {suggestion}, or use field=none if every polygon is green space."
        )
    return None


def _parse_class_value(value: object, path: Path) -> MaskValue:
    text = normalize_class_name(str(value)).removesuffix(".0")
    if value is None or text in ("", "nan"):
        raise DatasetError(f"{path} has a polygon whose class is empty.")
    return MaskValue(int(text), None) if text.isdecimal() else MaskValue(None, text)
