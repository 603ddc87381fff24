"""Hold out a validation split that does not overlap the training split."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gmb.datasets.overlap import find_overlaps, find_spatial_overlaps, group_duplicates, locate_scenes
from gmb.datasets.polygon_labels import PolygonLabelReader
from gmb.datasets.samples import Sample
from gmb.errors import DatasetError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.progress import ProgressCallback
from gmb.storage.hashing import compute_short_digest

_UNUSED = "unused"
"""The split of regions that would leak between training and validation. `--split all` includes it."""

_VALIDATION_FRACTION = 0.2
_MIN_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_FRACTION = 0.35
_MIN_GROUP_COUNT = 5
"""With fewer scenes than this, a block of each is held out, not entire scenes."""
_TOLERANCE_PIXELS = 0.01


def add_validation_split(
    samples: list[Sample], progress: ProgressCallback, *, may_overlap: bool, is_sparse: bool
) -> tuple[list[Sample], str]:
    """Return the samples with a `val` split, and a description of it. This precedes cropping, so no crop is in both.

    `is_sparse` means that only the area inside polygons is labeled. That area is split, so both splits get labels.
    """
    splits = {sample.split for sample in samples}
    if "train" not in splits or "val" in splits:
        return samples, "as given"
    if is_sparse:
        samples = list(map(_crop_to_polygons, samples))
    training = [sample for sample in samples if sample.split == "train"]
    result, description = _split_by_scene(samples)
    if not may_overlap:
        return result, description
    locate_scenes(training, progress)  # fills the cache of keypoints, with progress
    overlaps = find_overlaps(training)
    if not overlaps:
        return result, description
    parts = _hold_out_clusters(training, overlaps)
    description = "overlapping scenes held out together for validation"
    if parts is None:
        parts = _hold_out_strips(training)
        description = "the last fifth of the ground held out for validation, as scenes overlap"
    if not {"train", "val"} <= {part.split for part in parts}:
        raise DatasetError(
            f"The images, such as {training[0].paths.image_path}, overlap too much to hold any out. Add a val split."
        )
    return [*(sample for sample in samples if sample.split != "train"), *parts], description


def _crop_to_polygons(sample: Sample) -> Sample:
    if sample.split != "train" or not isinstance(sample.label_reader, PolygonLabelReader):
        return sample
    bounds = sample.label_reader.find_polygon_bounds()
    return replace(sample, bounds=bounds) if bounds else replace(sample, split=_UNUSED)


def _split_by_scene(samples: list[Sample]) -> tuple[list[Sample], str]:
    training = [sample for sample in samples if sample.split == "train"]
    groups = sorted({sample.paths.group for sample in training}, key=compute_short_digest)
    if len(groups) >= _MIN_GROUP_COUNT or 1 < len(groups) < len(training):
        validation_groups = set(groups[: max(1, round(_VALIDATION_FRACTION * len(groups)))])
        assigned_samples = [
            replace(sample, split="val")
            if sample.split == "train" and sample.paths.group in validation_groups
            else sample
            for sample in samples
        ]
        return assigned_samples, f"{len(validation_groups)} of {len(groups)} scenes held out for validation"
    parts = [sample for sample in samples if sample.split != "train"]
    for sample in training:
        rows, columns = sample.bounds.shape
        training_length = math.ceil(max(rows, columns) * (1 - _VALIDATION_FRACTION))
        blocks = (
            sample.bounds.split_into_blocks(training_length, columns)
            if rows > columns
            else sample.bounds.split_into_blocks(rows, training_length)
        )
        parts += [
            replace(sample, bounds=bounds, split=split) for bounds, split in zip(blocks, ("train", "val"), strict=False)
        ]
    return parts, "the last fifth of each scene held out for validation"


def _find_clusters(count: int, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the connected components of a graph on `range(count)`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = np.array(list(pairs), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    clusters = defaultdict(list)
    for index, label in enumerate(connected_components(graph, directed=False)[1]):
        clusters[label].append(index)
    return list(clusters.values())


def _hold_out_clusters(samples: Sequence[Sample], overlaps: list[tuple[int, int]]) -> list[Sample] | None:
    """Hold out entire clusters of overlapping samples. Return None if none add up to a suitable fraction."""
    first_of_group: dict[str, int] = {}
    group_pairs = [(first_of_group.setdefault(sample.paths.group, i), i) for i, sample in enumerate(samples)]
    clusters = _find_clusters(len(samples), [*overlaps, *group_pairs])
    fractions = np.array([math.prod(sample.bounds.shape) for sample in samples], float)
    fractions /= fractions.sum()
    validation_indices: set[int] = set()
    validation_fraction = 0.0
    for cluster in sorted(clusters, key=lambda cluster: compute_short_digest(samples[cluster[0]].paths.group)):
        fraction = validation_fraction + fractions[cluster].sum()
        is_closer = abs(fraction - _VALIDATION_FRACTION) < abs(validation_fraction - _VALIDATION_FRACTION)
        if is_closer and fraction <= _MAX_VALIDATION_FRACTION:
            validation_indices.update(cluster)
            validation_fraction = fraction
    if validation_fraction < _MIN_VALIDATION_FRACTION:
        return None
    return [replace(sample, split="val") if i in validation_indices else sample for i, sample in enumerate(samples)]


def _hold_out_strips(samples: Sequence[Sample]) -> list[Sample]:
    """Cut each cluster of overlapping samples along one line in map coordinates."""
    # A flipped or relocated copy would be cut along another line than its original.
    copies = {index for indices in group_duplicates(samples) for index in indices[1:]}
    parts = [replace(samples[index], split=_UNUSED) for index in sorted(copies)]
    samples = [sample for index, sample in enumerate(samples) if index not in copies]
    locations = locate_scenes(samples)
    for cluster in _find_clusters(len(samples), find_spatial_overlaps(samples, locations)):
        grids = [locations[samples[index].scene].grid.get_subgrid(samples[index].bounds) for index in cluster]
        corners = np.array([_project_corners(grid, grids[0]) for grid in grids])  # (samples, 2 axes, 2, 2)
        starts = corners.min(axis=(0, 2, 3))
        lengths = corners.max(axis=(0, 2, 3)) - starts
        axis = 0 if lengths[0] > lengths[1] + _TOLERANCE_PIXELS else 1
        boundary = math.ceil(starts[axis] + lengths[axis] * (1 - _VALIDATION_FRACTION) - _TOLERANCE_PIXELS)
        for index, positions in zip(cluster, corners[:, axis], strict=True):
            parts += _cut_sample(samples[index], positions - boundary)
    return parts


def _project_corners(grid: RasterGrid, reference: RasterGrid) -> np.ndarray:
    """Return the rows and columns in `reference` of the corners of `grid`, as (2 axes, top and bottom, 2 sides)."""
    columns, rows = np.meshgrid([0, grid.width], [0, grid.height])
    xs, ys = grid.transform @ (columns.ravel(), rows.ravel())
    return np.reshape(
        reference.to_pixel_coordinates(xs, ys, grid.crs if reference.is_georeferenced else reference.crs), (2, 2, 2)
    )


def _cut_sample(sample: Sample, distances: np.ndarray) -> list[Sample]:
    """Cut a sample into rectangles. `distances` of its corners (2 × 2) are positive on the validation side."""
    height, width = sample.bounds.shape
    cuts_rows = abs(distances[1, 0] - distances[0, 0]) > abs(distances[0, 1] - distances[0, 0])
    first_edge, last_edge = distances if cuts_rows else distances.T
    edges = np.linspace(first_edge, last_edge, (height if cuts_rows else width) + 1)
    line_corners = np.c_[edges[:-1], edges[1:]]
    is_training = line_corners.max(axis=1) <= _TOLERANCE_PIXELS
    is_validation = line_corners.min(axis=1) >= -_TOLERANCE_PIXELS
    parts = []
    for split, selected in (("train", is_training), ("val", is_validation), (_UNUSED, ~is_training & ~is_validation)):
        if selected.any():
            start, last = np.flatnonzero(selected)[[0, -1]].tolist()
            bounds = PixelBounds(start, 0, last + 1, width) if cuts_rows else PixelBounds(0, start, height, last + 1)
            parts.append(replace(sample, bounds=bounds.translate(sample.bounds.top, sample.bounds.left), split=split))
    return parts
