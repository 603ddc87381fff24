"""The reference sample: a stratified random sample of a map's pixels, labeled with their true classes."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, NonNegativeInt, model_validator

from gmb.areas.class_raster import ClassRaster
from gmb.areas.config import MAX_POINTS
from gmb.areas.raster_info import ClassRasterInfo
from gmb.class_mapping import ClassMapping
from gmb.classes import NO_DATA
from gmb.errors import AreaError, Parameter
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.scene import Scene
from gmb.progress import ProgressCallback
from gmb.storage.hashing import compute_short_digest
from gmb.storage.records import VersionedRecord

_LOOKUP_BLOCK_SIZE = 512


class SamplePoint(NamedTuple):
    row: NonNegativeInt
    column: NonNegativeInt
    predicted_class: NonNegativeInt


class ReferenceSample(VersionedRecord):
    """Sample points, stratified by predicted class, and their reference labels."""

    model_config = ConfigDict(serialize_by_alias=True)

    map_digest: str = Field(alias="of")
    """The digest of the map on which the points were drawn."""
    classes: tuple[str, ...]
    seed: NonNegativeInt = 0
    points: tuple[SamplePoint, ...] = ()
    labels: tuple[NonNegativeInt | None, ...] = ()
    """The true classes of the first `len(labels)` points. None marks an undetermined class."""
    labelled_by: str = "a person"

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        class_indices = [*filter(None, self.labels), *(point.predicted_class for point in self.points)]
        if len(self.labels) > len(self.points) or max(class_indices, default=0) >= len(self.classes):
            raise ValueError("its labels do not fit its points and classes")
        return self

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise AreaError(f"{path} is not a point check: it is truncated or is not JSON ({error}).") from error
        if not isinstance(values, dict) or not {"format", "of"} <= set(values):
            raise AreaError(
                t"{path} is not a point check. {Parameter('check')} takes the JSON file "
                t"that the Areas page downloads as Points."
            )
        return super().from_file(path)

    @classmethod
    def create_empty(cls, raster_info: ClassRasterInfo, checksum: int, seed: int = 0) -> Self:
        map_digest = compute_short_digest(raster_info.grid.pixel_bounds.shape, raster_info.classes, checksum)
        return cls(of=map_digest, classes=raster_info.classes, seed=seed)

    @property
    def next_point(self) -> SamplePoint | None:
        return self.points[len(self.labels)] if len(self.labels) < len(self.points) else None

    def get_labeled_points(self) -> NDArray:
        """Return a (4, N) array of row, column, predicted class and true class (-1 if undetermined)."""
        pairs = zip(self.points, self.labels, strict=False)
        return np.array([(*point, -1 if label is None else label) for point, label in pairs], int).reshape(-1, 4).T

    def replace_labels(self, labels: tuple[int | None, ...]) -> Self:
        return self.model_copy(update={"labels": labels})

    def draw_points(
        self, point_count: int, class_raster: ClassRaster, block_areas: NDArray, progress: ProgressCallback
    ) -> Self:
        """Return a copy with `point_count` additional points.

        Half of the points are allocated to the classes by area and half equally, so that rare classes are sampled too.

        Args:
            point_count: The number of points to add.
            class_raster: The map to sample.
            block_areas: (blocks, classes), the area of each class in each of `class_raster.all_blocks`.
            progress: Called for each block that is read.
        """
        available_count = MAX_POINTS - len(self.points)
        if not 0 < point_count <= available_count:
            raise AreaError(f"Expected from 1 to {available_count:,} additional points, got {point_count:,}.")
        rng = np.random.default_rng([self.seed, len(self.points)])
        class_areas = block_areas.sum(axis=0)
        quotas = (class_areas / class_areas.sum() + (class_areas > 0) / np.count_nonzero(class_areas)) / 2
        # Shuffled, so that the order does not reveal the prediction, and every prefix is a valid sample.
        strata = rng.permutation(np.searchsorted(quotas.cumsum(), (np.arange(point_count) + 0.5) / point_count))
        block_indices = np.empty(point_count, int)
        for stratum in np.unique(strata):
            block_indices[strata == stratum] = rng.choice(
                len(block_areas), np.sum(strata == stratum), p=block_areas[:, stratum] / class_areas[stratum]
            )
        positions = np.empty((point_count, 2), int)
        sampled_blocks = np.unique(block_indices)
        for completed_count, block_index in enumerate(sampled_blocks):
            progress("Drawing points", completed_count, len(sampled_blocks))
            block = class_raster.all_blocks[block_index]
            values = class_raster.read_classes(block)
            pixel_areas = class_raster.info.compute_pixel_areas(block).ravel()
            is_in_block = block_indices == block_index
            for stratum in np.unique(strata[is_in_block]):
                candidates = np.flatnonzero(values == stratum)
                is_selected = is_in_block & (strata == stratum)
                probabilities = (
                    pixel_areas[candidates] / pixel_areas[candidates].sum() if pixel_areas.size > 1 else None
                )
                offsets = np.unravel_index(rng.choice(candidates, is_selected.sum(), p=probabilities), block.shape)
                positions[is_selected] = np.transpose(offsets) + block[:2]
        new_points = map(SamplePoint._make, np.c_[positions, strata].tolist())
        return self.model_copy(update={"points": (*self.points, *new_points)})

    def label_from_raster(self, reference: ClassRaster, map_info: ClassRasterInfo, name: str) -> Self:
        """Return a copy whose labels are read from `reference`, which `name` identifies in reports and errors."""
        mapping = ClassMapping.from_source(reference.info.classes, map_info.classes)
        if mapping is None:
            raise AreaError(
                t"{name} has the classes {', '.join(reference.info.classes)}, and the map has "
                t"{', '.join(map_info.classes)}. Name them as the map does with {Parameter('reference_labels')}."
            )
        reference_classes = _read_point_classes(self.points, map_info.grid, reference, name)
        true_classes = mapping.lookup_tables[0][reference_classes].tolist()
        if set(true_classes) == {NO_DATA}:
            raise AreaError(f"{name} has no class at any of the points. Check that it overlaps the map.")
        labels = tuple(None if class_index == NO_DATA else class_index for class_index in true_classes)
        return self.model_copy(update={"labels": labels, "labelled_by": name})


def read_point_crop(point: SamplePoint, grid: RasterGrid, scene: Scene, size_meters: float) -> NDArray[np.uint8]:
    """Read an RGB crop of `scene` centered on `point`, which is a pixel of `grid`."""
    row, column = scene.grid.find_matching_pixels(grid, [point.row], [point.column])[:, 0].tolist()
    radius = max(round(size_meters / 2 / max(scene.pixel_size or (0.3,))), round(size_meters * 0.6))
    bounds = PixelBounds(row, column, row + 1, column + 1).expand(radius)
    return scene.read_image(bounds, decimation_factor=max(1, radius / 256)).rgb


def _read_point_classes(
    points: tuple[SamplePoint, ...], map_grid: RasterGrid, reference: ClassRaster, name: str
) -> NDArray:
    rows, columns, _ = np.transpose(points)
    if map_grid.is_georeferenced and reference.grid.is_georeferenced:
        rows, columns = reference.grid.find_matching_pixels(map_grid, rows, columns)
    elif map_grid.pixel_bounds != reference.grid.pixel_bounds:
        raise AreaError(f"{name} or the map has no coordinates, and the two differ in size.")
    point_classes = np.empty(len(rows), np.uint8)
    size = _LOOKUP_BLOCK_SIZE
    origins, block_indices = np.unique(np.c_[rows, columns] // size * size, axis=0, return_inverse=True)
    for block_index, (top, left) in enumerate(origins.tolist()):
        is_in_block = block_indices == block_index
        values = reference.read_classes(PixelBounds(top, left, top + size, left + size))
        point_classes[is_in_block] = values[rows[is_in_block] - top, columns[is_in_block] - left]
    return point_classes
