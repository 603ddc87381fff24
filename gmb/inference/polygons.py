"""Vectorize a class raster into a GeoPackage in strips, and merge the polygons that cross strip boundaries."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.features import shapes
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmb.classes import NO_DATA, normalize_class_name
from gmb.errors import OutputError
from gmb.geo.gdal_environment import ignore_missing_georeference
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.progress import ProgressCallback
from gmb.storage.atomic import write_atomically

STRIP_ROWS = 1024
_MAX_STRIP_PIXELS = 2**26
ClassPolygons = tuple[NDArray, NDArray]
"""Polygons in the scene's pixel coordinates, and their class indices."""


def write_polygons(
    source: Path,
    output: Path,
    classes: Sequence[str],
    scene: Scene,
    area: PixelBounds,
    progress: ProgressCallback,
    blocks: Sequence[PixelBounds] | None = None,
) -> None:
    """Write one polygon per connected region of each class except the background.

    Args:
        source: A raster of class indices that covers `area`.
        output: The GeoPackage to write.
        classes: The class names.
        scene: The scene that provides the georeferencing.
        area: The bounds of `source` in the scene's pixels.
        progress: Receives the number of rows processed.
        blocks: The only parts of `area` that contain data. The default is all of `area`.
    """
    is_exported = np.zeros(NO_DATA + 1, bool)
    is_exported[: len(classes)] = [normalize_class_name(name) != "background" for name in classes]
    tops, lefts, bottoms, rights = np.reshape([area] if blocks is None else blocks, (-1, 4)).T
    row_count = max(1, min(STRIP_ROWS, _MAX_STRIP_PIXELS // area.shape[1]))

    def trace_strips() -> Iterator[tuple[PixelBounds, ClassPolygons]]:
        for strip in area.split_into_blocks(row_count, area.shape[1]):
            progress("Tracing polygons", strip.top - area.top, area.shape[0])
            has_overlap = (tops < strip.bottom) & (bottoms > strip.top)
            if not has_overlap.any():
                yield strip, (np.empty(0, object), np.empty(0, np.int32))
                continue
            left = max(area.left, int(lefts[has_overlap].min()))
            right = min(area.right, int(rights[has_overlap].max()))
            window = PixelBounds(strip.top, left, strip.bottom, right)
            values = dataset.read(1, window=window.translate(-area.top, -area.left).axis_ranges)
            yield strip, _trace_polygons(values, is_exported[values], window)

    with ignore_missing_georeference(), rasterio.open(source) as dataset, write_atomically(output) as temporary_path:
        for polygons, values in _join_strips(trace_strips(), area.bottom):
            if not len(polygons) and temporary_path.exists():
                continue
            try:
                _append_features(temporary_path, polygons, values, classes, scene)
            except (DataSourceError, DataLayerError) as error:
                raise OutputError(f"Failed to write {output}: {error}") from error


def _trace_polygons(values: NDArray, mask: NDArray, strip: PixelBounds) -> ClassPolygons:
    features = list(shapes(values, mask, transform=Affine.translation(strip.left, strip.top)))
    polygons = np.array([shapely.geometry.shape(geometry) for geometry, _ in features], object)
    return polygons, np.array([value for _, value in features], np.int32)


def _join_strips(strips: Iterable[tuple[PixelBounds, ClassPolygons]], bottom: int) -> Iterator[ClassPolygons]:
    """Yield complete polygons. A fragment is held until no later strip can touch it, so it is merged only once."""
    fragments = np.empty(0, object)
    values = np.empty(0, np.int32)
    groups: NDArray = np.empty(0, np.int32)
    for strip, (new_fragments, new_values) in strips:
        pending_count = len(fragments)
        groups = np.r_[groups, pending_count + np.arange(len(new_fragments))].astype(np.int32)
        fragments = np.r_[fragments, new_fragments]
        values = np.r_[values, new_values]
        _, tops, _, bottoms = shapely.bounds(fragments).T
        above_indices = np.flatnonzero(bottoms == strip.top)
        below_indices = np.flatnonzero(tops == strip.top)
        upper_indices, lower_indices = shapely.STRtree(fragments[below_indices]).query(
            fragments[above_indices], "intersects"
        )
        upper_indices = above_indices[upper_indices]
        lower_indices = below_indices[lower_indices]
        is_same_class = values[upper_indices] == values[lower_indices]
        edges = groups[upper_indices[is_same_class]], groups[lower_indices[is_same_class]]
        adjacency = coo_array((np.ones(is_same_class.sum()), edges), (len(fragments), len(fragments)))
        groups = connected_components(adjacency, directed=False)[1][groups]
        is_open = np.isin(groups, groups[bottoms == strip.bottom]) & (strip.bottom < bottom)
        yield _merge_fragments(fragments[~is_open], values[~is_open], groups[~is_open])
        fragments = fragments[is_open]
        values = values[is_open]
        groups = np.unique(groups[is_open], return_inverse=True)[1]


def _merge_fragments(fragments: NDArray, values: NDArray, groups: NDArray) -> ClassPolygons:
    order = np.argsort(groups, kind="stable")
    group_indices = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []
    unions = np.array(
        [
            fragments[indices[0]] if len(indices) == 1 else shapely.union_all(fragments[indices])
            for indices in group_indices
        ],
        object,
    )
    polygons, union_indices = shapely.get_parts(unions, return_index=True)  # splits fragments that share only a corner
    return polygons, values[[indices[0] for indices in group_indices]][union_indices]


def _append_features(path: Path, polygons: NDArray, values: NDArray, classes: Sequence[str], scene: Scene) -> None:
    pixel_counts = shapely.area(polygons)
    columns, rows = shapely.get_coordinates(shapely.centroid(polygons)).T
    fields = {
        "value": values,
        "class": np.array(classes, object)[values],
        "pixels": pixel_counts.round().astype(np.int64),
    }
    if (pixel_areas := scene.compute_pixel_areas(rows, columns)) is not None:
        fields["area_m2"] = pixel_counts * pixel_areas
    grid = scene.grid
    georeferenced = grid.to_map_geometries(polygons)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.raw.write(
            path,
            shapely.to_wkb(georeferenced),
            list(fields.values()),
            list(fields),
            layer="classes",
            driver="GPKG",
            geometry_type="Polygon",
            crs=grid.crs.to_wkt() if grid.crs else None,
            append=path.exists(),
        )
