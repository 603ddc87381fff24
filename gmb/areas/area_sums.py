"""Sum the area of each class in each zone. A boundary pixel is weighted by its covered fraction."""

import math
import zlib
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import shapely
from numpy.typing import NDArray

from gmb.areas.block_shapes import IndexedShapes, clip_to_blocks, filter_polygons
from gmb.areas.checksums import extend_with_nodata
from gmb.areas.class_raster import ClassRaster
from gmb.areas.stored_classes import count_class_pixels
from gmb.classes import NO_DATA
from gmb.geo.grid import PixelBounds
from gmb.progress import ProgressCallback
from gmb.storage.atomic import write_atomically


class ClassAreaSums(NamedTuple):
    """Areas in square meters."""

    zones: NDArray
    """(zones, classes)"""
    excluded: NDArray
    """(zones,)"""
    blocks: NDArray
    """(blocks, classes), for the full map without exclusions. These are the weights for sampling points."""
    checksum: NDArray
    """The CRC-32 of the map's pixels."""

    def to_file(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **self._asdict())

    @classmethod
    def from_file(cls, path: Path) -> ClassAreaSums | None:
        """Return None if the file is missing or corrupt."""
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return cls(**stored)
        except BadZipFile, EOFError, KeyError, NotImplementedError, OSError, TypeError, ValueError:
            return None


def compute_class_area_sums(
    class_raster: ClassRaster, zones: NDArray, excluded: NDArray, progress: ProgressCallback
) -> ClassAreaSums:
    """Sum class areas in `zones`, minus `excluded` (both in pixel coordinates). Each block is decoded once."""
    class_count = len(class_raster.info.classes)
    sums = np.zeros((len(zones), class_count))
    excluded_areas = np.zeros(len(zones))
    block_sums = np.zeros((len(class_raster.all_blocks), class_count))
    is_visited = _find_visited_blocks(class_raster, excluded)
    clipped_blocks = clip_to_blocks(
        np.array(class_raster.all_blocks)[is_visited],
        IndexedShapes.from_geometries(zones),
        IndexedShapes.from_geometries(excluded),
    )
    checksum = 0
    for index, block in enumerate(class_raster.all_blocks):
        if not is_visited[index]:
            checksum = extend_with_nodata(checksum, math.prod(block.shape))
            continue
        progress("Counting", index, len(class_raster.all_blocks))
        _, ((zone_indices, parts), exclusions) = next(clipped_blocks)
        values = class_raster.read_classes(block)
        pixel_areas = class_raster.info.compute_pixel_areas(block)
        checksum = zlib.crc32(values.data, checksum)
        block_sums[index] = _sum_block_areas(values, pixel_areas)[:class_count]
        if len(exclusions.indices):
            areas_before_exclusion = shapely.area(parts)
            parts = filter_polygons(shapely.difference(parts, shapely.union_all(exclusions.geometries)))
            excluded_areas[zone_indices] += (areas_before_exclusion - shapely.area(parts)) * pixel_areas.mean()
        areas = shapely.area(parts)
        covers_block = areas >= math.prod(block.shape)
        sums[zone_indices[covers_block]] += block_sums[index]
        if block_sums[index].any() and (is_partial := (areas > 0) & ~covers_block).any():
            sums[zone_indices[is_partial]] += _sum_covered_areas(
                parts[is_partial], block, values, pixel_areas, class_count
            )
    return ClassAreaSums(sums, excluded_areas, block_sums, np.array(checksum))


def _find_visited_blocks(class_raster: ClassRaster, excluded: NDArray) -> NDArray[np.bool_]:
    """Flag the blocks that may have data, and those with exclusions, whose area counts over nodata too."""
    data_blocks = set(class_raster.data_blocks)
    is_visited = np.array([block in data_blocks for block in class_raster.all_blocks])
    if len(excluded) and not is_visited.all():
        top, left, bottom, right = np.transpose(class_raster.all_blocks)
        tree = shapely.STRtree(shapely.box(left, top, right, bottom))
        is_visited[tree.query(excluded, "intersects")[1]] = True
    return is_visited


def _sum_block_areas(values: NDArray[np.uint8], pixel_areas: NDArray) -> NDArray:
    if pixel_areas.size == 1:
        return np.asarray(pixel_areas.item() * count_class_pixels(values))
    return np.bincount(values.ravel(), pixel_areas.ravel(), NO_DATA)


def _sum_covered_areas(
    parts: NDArray, block: PixelBounds, values: NDArray[np.uint8], pixel_areas: NDArray, class_count: int
) -> NDArray:
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    flipped_parts = shapely.transform(parts, lambda xy: xy * (1, -1))
    extent = block.left, -block.bottom, block.right, -block.top
    # With class values that start at 1, the weighted mean is never 0, and sum / mean is the covered area.
    features = exact_extract(
        NumPyRasterSource(values + np.uint8(1), *extent, nodata=0),
        [{"type": "Feature", "geometry": part.__geo_interface__} for part in flipped_parts],
        ["unique", "weighted_frac", "weighted_sum", "weighted_mean"],
        weights=NumPyRasterSource(pixel_areas, *extent),
    )
    sums = np.zeros((len(parts), 255))
    for row, result in zip(sums, (feature["properties"] for feature in features), strict=True):
        if len(result["unique"]):
            row[result["unique"] - 1] = result["weighted_frac"] * result["weighted_sum"] / result["weighted_mean"]
    return sums[:, :class_count]
