"""Render zones as a choropleth: their borders, and a color for each zone's value."""

from collections.abc import Sequence

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from plotly.colors import diverging, sequential
from rasterio.features import rasterize

from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.raster_io import get_decimated_shape
from gmb.rendering.colormaps import Colormap
from gmb.rendering.tiles import get_display_grid
from gmb.storage.hashing import compute_short_digest

_BORDER_COLOR = (29, 42, 36, 255)
_SELECTION_COLOR = (213, 94, 0, 255)
_SUPERSAMPLING_FACTOR = 16
"""Borders are rendered on a grid that is this many times finer than the map's."""


def choose_colormap(values: Sequence[float | None]) -> Colormap:
    """Return a diverging colormap if any of `values` is negative, and a sequential one otherwise."""
    known_values = [value for value in values if value is not None]
    limit = float(f"{max(map(abs, known_values), default=0):.3g}") or 1
    if min(known_values, default=0) < 0:
        return Colormap(diverging.BrBG, -limit, limit)
    return Colormap(sequential.YlGn, 0, limit)


class ZoneLayer:
    """A layer of zones colored by value. A zone without a value is transparent."""

    is_imagery = False

    def __init__(
        self,
        grid: RasterGrid,
        key: object,
        shapes: NDArray,
        values: Sequence[float | None] = (),
        selected_index: int | None = None,
    ) -> None:
        """Index `shapes`, which are in the pixel coordinates of `grid`. `key` must change whenever they do."""
        self.grid = get_display_grid(grid).get_subgrid(
            grid.pixel_bounds, (grid.height * _SUPERSAMPLING_FACTOR, grid.width * _SUPERSAMPLING_FACTOR)
        )
        self.cache_key = compute_short_digest(key, values, selected_index)
        self._selected_index = selected_index
        self._tree = shapely.STRtree(shapely.transform(shapes, lambda xy: xy * _SUPERSAMPLING_FACTOR))
        self.nbytes = 24 * int(shapely.get_num_coordinates(shapes).sum()) + 200 * len(shapes)
        self._palette = np.zeros((len(shapes) + 1, 4), np.uint8)
        if values:
            value_array = np.array(values, float)
            self._palette[1:] = choose_colormap(values)(np.nan_to_num(value_array)) * np.isfinite(value_array)[:, None]

    def render_full_extent(self, decimation_factor: int) -> NDArray[np.uint8]:
        """Render all zones as RGBA, at the map's resolution divided by `decimation_factor`."""
        return self._rasterize_zones(self.grid.pixel_bounds, decimation_factor * _SUPERSAMPLING_FACTOR)

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        # Render more coarsely than the tile, or resampling would leave gaps in the borders.
        image = self._rasterize_zones(box, decimation_factor * 1.5)
        return image, self.grid.get_subgrid(box, (image.shape[0], image.shape[1]))

    def _rasterize_zones(self, box: PixelBounds, decimation_factor: float) -> NDArray[np.uint8]:
        shape = get_decimated_shape(box, decimation_factor)
        padded_box = box.expand(int(3 * decimation_factor))
        pixel_transform = Affine.translation(box.left, box.top) @ Affine.scale(
            box.shape[1] / shape[1], box.shape[0] / shape[0]
        )
        bounds = (padded_box.left, padded_box.top, padded_box.right, padded_box.bottom)
        zones = self._tree.geometries
        visible_indices = self._tree.query(shapely.box(*bounds))
        # The largest zones are drawn first, so that nested zones stay visible.
        visible_indices = visible_indices[np.argsort(-shapely.area(zones[visible_indices]))]

        def rasterize_shapes(shapes: NDArray, labels: NDArray) -> NDArray:
            shapes = shapely.simplify(shapely.clip_by_rect(shapes, *bounds), decimation_factor / 2)
            pairs = [pair for pair in zip(shapes, labels.tolist(), strict=True) if not pair[0].is_empty]
            if not pairs:
                return np.zeros(shape, np.int32)
            return rasterize(pairs, shape, transform=pixel_transform, dtype=np.int32)

        image = self._palette[rasterize_shapes(zones[visible_indices], visible_indices + 1)]
        if len(visible_indices) < shape[0] * shape[1] / 100:  # denser borders would cover the colors
            image[rasterize_shapes(shapely.boundary(zones[visible_indices]), visible_indices + 1) > 0] = _BORDER_COLOR
        if self._selected_index is not None:
            border = shapely.clip_by_rect(shapely.boundary(zones[[self._selected_index]]), *bounds)
            outline = shapely.buffer(border, 2 * decimation_factor, quad_segs=2)
            image[rasterize_shapes(outline, np.ones(1)) > 0] = _SELECTION_COLOR
        return image
