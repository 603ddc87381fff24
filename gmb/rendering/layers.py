"""Map layers: a scene's RGB or NDVI, an image in memory, and one band of a raster file."""

import hashlib
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.overview import OVERVIEW_FACTOR
from gmb.geo.raster_io import DatasetPool, get_decimated_shape, read_bands
from gmb.geo.scene import Scene
from gmb.rendering.colormaps import NDVI_COLORMAP
from gmb.rendering.tiles import get_display_grid
from gmb.storage.hashing import compute_short_digest


class SceneLayer:
    """A scene's RGB or NDVI. At low zoom levels it reads `overview`, if there is one."""

    def __init__(self, scene: Scene, overview: Scene | None = None, *, show_ndvi: bool = False) -> None:
        self._scene = scene
        self._overview = overview
        self._show_ndvi = show_ndvi
        self.cache_key = compute_short_digest(scene.paths, scene.fingerprint, show_ndvi)
        self.grid = get_display_grid(scene.grid)
        self.is_imagery = True

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        source = self._scene
        grid = self.grid
        if self._overview and decimation_factor >= OVERVIEW_FACTOR / math.sqrt(2):
            source = self._overview
            decimation_factor = max(1, decimation_factor / OVERVIEW_FACTOR)
            grid = grid.get_subgrid(grid.pixel_bounds, source.grid.pixel_bounds.shape)
            box = PixelBounds(
                box.top // OVERVIEW_FACTOR,
                box.left // OVERVIEW_FACTOR,
                *get_decimated_shape(PixelBounds(0, 0, box.bottom, box.right), OVERVIEW_FACTOR),
            )
        image = source.read_image(
            box, spectral_index="ndvi" if self._show_ndvi else None, decimation_factor=decimation_factor
        )
        if self._show_ndvi:
            quantized_ndvi = image.to_model_input()[..., 3]
            colors = NDVI_COLORMAP(np.linspace(-1, 1, 256))[quantized_ndvi, :3]
        else:
            colors = image.rgb
        return np.dstack([colors, image.valid_mask * np.uint8(255)]), grid.get_subgrid(box, image.valid_mask.shape)


class ArrayLayer:
    """An RGBA image in memory, stretched over `area` of a scene's grid."""

    is_imagery = False

    def __init__(self, scene_grid: RasterGrid, area: PixelBounds, image: NDArray[np.uint8]) -> None:
        self._image = image
        self.nbytes = image.nbytes
        self.grid = get_display_grid(scene_grid).get_subgrid(area, (image.shape[0], image.shape[1]))
        self.cache_key = compute_short_digest(self.grid, hashlib.sha256(image.tobytes()).hexdigest())

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        return self._image, self.grid


class FileLayer:
    """The first band of a file that covers `area` of a scene's grid, colored with a palette."""

    is_imagery = False

    def __init__(self, path: Path, scene_grid: RasterGrid, area: PixelBounds, palette: NDArray[np.uint8]) -> None:
        self._path = path
        self._palette = palette
        self.cache_key = compute_short_digest(str(path), path.stat().st_size, self._palette.tobytes())
        self.grid = get_display_grid(scene_grid).get_subgrid(area)

    def read_values(self, box: PixelBounds, decimation_factor: float) -> NDArray[np.uint8]:
        # Opened for each tile, because Windows cannot delete or replace a file that is open.
        with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(self._path) as dataset:
            return np.asarray(read_bands(dataset, [0], box, get_decimated_shape(box, decimation_factor))[0])

    def render_rgba(self, box: PixelBounds, decimation_factor: float) -> tuple[NDArray[np.uint8], RasterGrid]:
        values = self.read_values(box, decimation_factor)
        return self._palette.take(values, axis=0), self.grid.get_subgrid(box, values.shape)
