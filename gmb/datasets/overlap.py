"""Find the samples that overlap, by their coordinates or else by their pixels."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from affine import Affine
from numpy.typing import NDArray

from gmb.datasets.raster_labels import has_map_coordinates
from gmb.datasets.samples import Sample
from gmb.geo.grid import PixelBounds, RasterGrid, get_lat_lon_corners
from gmb.geo.scene import Scene
from gmb.progress import ProgressCallback, ignore_progress

_MIN_OVERLAP_FRACTION = 0.002
"""Adjacent images with rounded corner coordinates can appear to overlap by this fraction."""
_MAX_PAIRED_COPIES = 64
_MAX_MATCHED_PIXELS = 2**22
"""Larger images without coordinates are compared only as exact duplicates."""
_KEYPOINTS_PER_IMAGE = 512
_MIN_MATCHING_KEYPOINTS = 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_keypoint_cache: WeakKeyDictionary[Scene, NDArray] = WeakKeyDictionary()


class SceneLocation(NamedTuple):
    """A scene's grid. Two grids are comparable if they have the same `reference_frame`."""

    reference_frame: Hashable
    grid: RasterGrid


def locate_scenes(
    samples: Sequence[Sample], progress: ProgressCallback = ignore_progress
) -> dict[Scene, SceneLocation]:
    """Locate each scene. Scenes without coordinates are in one reference frame if their pixels overlap."""
    locations = {}
    unreferenced = []
    for scene in dict.fromkeys(sample.scene for sample in samples):
        if has_map_coordinates(scene.grid):
            locations[scene] = SceneLocation("earth" if scene.grid.is_georeferenced else "unknown CRS", scene.grid)
        else:
            unreferenced.append(scene)
    offsets = _match_scenes(unreferenced, progress) if len(unreferenced) > 1 else {}
    for frame, first_scene in enumerate(unreferenced):
        pending = [(frame, 0, 0)] if first_scene not in locations else []
        while pending:
            index, top, left = pending.pop()
            scene = unreferenced[index]
            if scene not in locations:
                locations[scene] = SceneLocation(
                    frame, RasterGrid(*scene.grid.pixel_bounds.shape, Affine.translation(left, top), None)
                )
                pending += [(other, top + rows, left + columns) for other, rows, columns in offsets.get(index, ())]
    return locations


def find_overlaps(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Return the index pairs of samples that overlap or are duplicates."""
    pairs = set(find_spatial_overlaps(samples, locate_scenes(samples)))
    for indices in group_duplicates(samples):
        # One of each split first, so that the limit hides no pair of splits.
        first_of_split = {samples[index].split: index for index in indices[::-1]}
        pairs.update(combinations(sorted({*first_of_split.values(), *indices[:_MAX_PAIRED_COPIES]}), 2))
        pairs.update((indices[0], index) for index in indices[1:])
    return sorted(pairs)


def find_spatial_overlaps(samples: Sequence[Sample], locations: dict[Scene, SceneLocation]) -> list[tuple[int, int]]:
    """Return the index pairs of samples whose footprints overlap."""
    import shapely

    indices_by_frame = defaultdict(list)
    for index, sample in enumerate(samples):
        indices_by_frame[locations[sample.scene].reference_frame].append(index)
    pairs = []
    for indices in indices_by_frame.values():
        if len(indices) < 2:
            continue
        corners = np.array([_get_corners(locations[samples[i].scene].grid, samples[i].bounds) for i in indices])
        if locations[samples[indices[0]].scene].grid.is_georeferenced:  # no footprint is cut by the antimeridian
            corners[..., 1] = (corners[..., 1] - corners[0, 0, 1] + 180) % 360
        shapes = shapely.make_valid(shapely.polygons(corners))
        first, second = shapely.STRtree(shapes).query(shapes, "intersects")
        is_ordered = first < second
        first = first[is_ordered]
        second = second[is_ordered]
        intersection_area = shapely.area(shapely.intersection(shapes[first], shapes[second]))
        smaller_area = np.minimum(shapely.area(shapes[first]), shapely.area(shapes[second]))
        is_overlap = intersection_area > _MIN_OVERLAP_FRACTION * smaller_area
        pairs += [(indices[i], indices[j]) for i, j in zip(first[is_overlap], second[is_overlap], strict=True)]
    return pairs


def _get_corners(grid: RasterGrid, bounds: PixelBounds) -> list[tuple[float, float]]:
    if grid.is_georeferenced:
        return get_lat_lon_corners(grid, bounds)
    corners = (
        (bounds.left, bounds.top),
        (bounds.right, bounds.top),
        (bounds.right, bounds.bottom),
        (bounds.left, bounds.bottom),
    )
    return [grid.transform @ corner for corner in corners]


def group_duplicates(samples: Sequence[Sample]) -> list[list[int]]:
    """Group the indices of samples whose central pixels are equal under some flip or right-angle rotation."""
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        bounds = sample.bounds
        rows, columns = (max(0, length // 2 - 32) for length in bounds.shape)
        rgb = sample.scene.read_image(
            PixelBounds(bounds.top + rows, bounds.left + columns, bounds.bottom - rows, bounds.right - columns)
        ).rgb
        if (rgb != rgb[0, 0]).any():
            colors = _pack_colors(rgb)
            variants = (np.rot90(flipped, turns) for flipped in (colors, colors.T) for turns in range(4))
            groups[hashlib.sha256(min(variant.tobytes() for variant in variants)).digest()].append(index)
    return [indices for indices in groups.values() if len(indices) > 1]


def _pack_colors(rgb: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.asarray(rgb[..., 0].astype(np.uint32) << 16 | rgb[..., 1].astype(np.uint32) << 8 | rgb[..., 2])


def _match_scenes(scenes: Sequence[Scene], progress: ProgressCallback) -> dict[int, list[tuple[int, int, int]]]:
    """For each scene's index, return (index, row, column) for the origin of each scene that shares pixels with it."""
    tables = []
    for index, scene in enumerate(scenes):
        progress("Looking for overlapping images", index, len(scenes))
        if scene not in _keypoint_cache:
            _keypoint_cache[scene] = _find_keypoints(scene)
        keypoints = _keypoint_cache[scene]
        tables.append(np.c_[keypoints, np.full(len(keypoints), index)])
    table = np.concatenate(tables)
    table = table[np.argsort(table[:, 0], kind="stable")]
    is_repeat = table[1:, 0] == table[:-1, 0]
    first = table[:-1][is_repeat]
    second = table[1:][is_repeat]
    votes = Counter(map(tuple, np.c_[first[:, 3], second[:, 3], first[:, 1:3] - second[:, 1:3]].tolist()))
    offsets = defaultdict(list)
    for (first_index, second_index, rows, columns), count in votes.items():
        if count >= _MIN_MATCHING_KEYPOINTS and _have_equal_overlap(
            scenes[first_index], scenes[second_index], rows, columns
        ):
            offsets[first_index].append((second_index, rows, columns))
            offsets[second_index].append((first_index, -rows, -columns))
    return offsets


def _find_keypoints(scene: Scene) -> NDArray[np.int64]:
    """Return (hash, row, column) of the 4 × 4 patches with the lowest hashes, which any copy of them selects too."""
    bounds = scene.grid.pixel_bounds
    if bounds.shape[0] * bounds.shape[1] > _MAX_MATCHED_PIXELS or min(bounds.shape) < 4:
        return np.empty((0, 3), np.int64)
    hashes = _pack_colors(scene.read_image(bounds).rgb).astype(np.uint64)
    for step in (1, 2):
        for _ in range(2):  # along each axis
            hashes = hashes * _HASH_MULTIPLIER
            hashes = ((hashes ^ hashes >> 29)[:-step] + hashes[step:]).T
    hashes = (hashes * _HASH_MULTIPLIER >> 1).astype(np.int64)
    rows, columns = np.nonzero(hashes < min(1, _KEYPOINTS_PER_IMAGE / hashes.size) * (2**63 - 1))
    values, first_indices, counts = np.unique(hashes[rows, columns], return_index=True, return_counts=True)
    # A patch that recurs, as in a uniform area, locates nothing.
    return np.c_[values, rows[first_indices], columns[first_indices]][counts == 1]


def _have_equal_overlap(first: Scene, second: Scene, rows: int, columns: int) -> bool:
    """Return whether the scenes agree where they would overlap. This excludes a common logo or border."""
    intersection = first.grid.pixel_bounds.intersect(second.grid.pixel_bounds.translate(rows, columns))
    if intersection is None:
        return False
    is_equal = first.read_image(intersection).rgb == second.read_image(intersection.translate(-rows, -columns)).rgb
    return bool(is_equal.all(axis=2).mean() > 0.5)
