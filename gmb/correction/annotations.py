"""Point annotations (a pixel and its class), and reading them from a file of points or polygons."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmb.classes import normalize_class_name
from gmb.correction.point_table import TABLE_SUFFIXES, read_point_table
from gmb.errors import CorrectionError, SceneError, VectorError, format_list
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.geo.vector_io import read_features
from gmb.geo.vector_sources import FeatureLimitError
from gmb.models.metadata import MAX_ANNOTATIONS

if TYPE_CHECKING:
    from shapely import Geometry

_MAX_POINTS_PER_POLYGON = 9
_PIXELS_PER_POINT = 48**2
_CLEARANCE = 8
"""Distance in pixels that a polygon's annotations keep from its boundary, and from a point of another class."""


class PointAnnotation(NamedTuple):
    row: int
    column: int
    class_index: int


def read_annotations(path: Path, scene: Scene, class_names: Sequence[str]) -> list[PointAnnotation]:
    """Read a vector file or a point table whose field `class` holds class names or codes.

    A polygon yields several points, spread over its valid pixels outside any smaller feature of another class.
    """
    import shapely

    from gmb.geo.antimeridian import shift_onto_grid

    if not scene.grid.is_georeferenced:
        raise SceneError(f"{scene.name} has no coordinates, so {path} cannot be located on it. Use the Map page.")
    geometries, class_values, feature_names = _read_labeled_features(path, scene)
    class_indices = np.array(
        [_parse_class_index(value, class_names, name) for value, name in zip(class_values, feature_names, strict=True)]
    )
    part_count = int(shapely.get_num_geometries(geometries).sum())
    max_point_count = min(_MAX_POINTS_PER_POLYGON, MAX_ANNOTATIONS // part_count)
    geometries = shift_onto_grid(shapely.make_valid(geometries, method="structure"), scene.grid)
    shapes = shapely.make_valid(scene.grid.to_pixel_geometries(geometries), method="structure")
    class_by_pixel: dict[tuple[int, int], int] = {}
    for shape, class_index, name in zip(shapes, class_indices.tolist(), feature_names, strict=True):
        if shapely.get_dimensions(shape) == 1:
            raise VectorError(f"{name} is a line. Examples are points or polygons.")
        excluded = _compute_excluded_region(shape, shapes[class_indices != class_index])
        parts = shapely.difference(shapely.get_parts(shape), excluded)
        pixels = [pixel for part in parts for pixel in _sample_pixels(part, scene, max_point_count)]
        has_conflict = any(class_by_pixel.setdefault(pixel, class_index) != class_index for pixel in pixels)
        if has_conflict or excluded.covers(shape):
            raise CorrectionError(f"{name} lies on another feature with a different class.")
        if not pixels:
            raise CorrectionError(f"{name} lies outside {scene.name}, or on nodata pixels.")
    return [PointAnnotation(*pixel, class_index) for pixel, class_index in class_by_pixel.items()]


def _read_labeled_features(path: Path, scene: Scene) -> tuple[NDArray, NDArray, list[str]]:
    """Return each feature's geometry in the scene's CRS, its value of `class`, and its name for error messages."""
    import shapely

    read_file = read_point_table if path.suffix.lower() in TABLE_SUFFIXES else read_features
    try:
        geometries, fields, numbers = read_file(path, scene.grid.crs, MAX_ANNOTATIONS)
    except FeatureLimitError as error:
        raise CorrectionError(t"{error} Train a model on them.") from error
    class_fields = [name for name in fields if name.strip().casefold() == "class"]
    if not len(geometries):
        raise VectorError(f"{path} contains no points or polygons.")
    if not class_fields:
        raise VectorError(f"{path} has no field called class. It has: {format_list(fields, 12) or 'none'}.")
    if len(class_fields) > 1:
        raise VectorError(f"{path} has {len(class_fields)} fields called class: {format_list(class_fields)}. Keep one.")
    if (part_count := int(shapely.get_num_geometries(geometries).sum())) > MAX_ANNOTATIONS:
        raise CorrectionError(
            f"{path} contains {part_count:,} shapes, and the limit is {MAX_ANNOTATIONS}. Train a model on them."
        )
    centroids = shapely.get_coordinates(shapely.centroid(geometries)).tolist()
    feature_names = [
        f"Feature {number} of {path} (at {x:.8g}, {y:.8g} in the scene's coordinates)"
        for number, (x, y) in zip(numbers, centroids, strict=True)
    ]
    return geometries, fields[class_fields[0]], feature_names


def _compute_excluded_region(shape: Geometry, other_class_shapes: NDArray) -> Geometry:
    """Unite the nearby shapes that are no larger than `shape`. Within a polygon, a point excludes a small disk."""
    import shapely

    areas = shapely.area(other_class_shapes)
    has_priority = (areas <= shape.area) & shapely.dwithin(other_class_shapes, shape, _CLEARANCE)
    point_radius = _CLEARANCE if shape.area else 0
    radii = np.where(areas[has_priority] > 0, 0, point_radius)
    return shapely.union_all(shapely.buffer(other_class_shapes[has_priority], radii))


def _parse_class_index(value: object, classes: Sequence[str], name: str) -> int:
    text = "" if value is None else normalize_class_name(str(value))
    matches = {code for code, class_name in enumerate(classes) if normalize_class_name(class_name) == text}
    if (number := re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", text)) and int(number[1]) < len(classes):
        matches.add(int(number[1]))
    if len(matches) == 1:
        return matches.pop()
    problem = f"the class {str(value)!r}"
    if matches:
        problem += ", which is the name or code of more than one class"
    elif text in ("", "nan"):
        problem = "no class"
    choices = ", ".join(f"{code} {class_name}" for code, class_name in enumerate(classes))
    raise CorrectionError(f"{name} has {problem}. The model's classes are: {choices}.")


def _sample_pixels(shape: Geometry, scene: Scene, max_point_count: int) -> list[tuple[int, int]]:
    """Select valid pixels in `shape` by farthest-point sampling, away from its boundary."""
    import shapely

    clipped = shape.intersection(shapely.box(0, 0, scene.grid.width, scene.grid.height))
    if clipped.is_empty:
        return []
    candidates = np.array(clipped.representative_point().coords)
    if clipped.area:
        interior = clipped.buffer(-min(_CLEARANCE, clipped.area / clipped.length / 2))
        left, top, right, bottom = clipped.bounds
        grid = np.reshape(np.meshgrid(np.linspace(left, right, 18), np.linspace(top, bottom, 18)), (2, -1)).T
        candidates = np.vstack([candidates, grid[shapely.contains_xy(interior, grid)]])
    candidates = np.floor(candidates[:, ::-1]).astype(int)
    selected: list[tuple[int, int]] = []
    while len(candidates) and len(selected) < min(max_point_count, max(1, math.ceil(clipped.area / _PIXELS_PER_POINT))):
        farthest = np.linalg.norm(candidates[:, None] - selected, axis=2).min(axis=1).argmax() if selected else 0
        row, column = candidates[farthest].tolist()
        candidates = np.delete(candidates, farthest, axis=0)
        if scene.read_valid_mask(PixelBounds(row, column, row + 1, column + 1)).all():
            selected.append((row, column))
    return selected
