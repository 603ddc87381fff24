"""Detect vegetation gain and loss between two maps, on the grid of the later map."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter

from gmb.areas.class_raster import ClassRaster, compute_class_mask
from gmb.classes import CHANGE_CLASSES, NO_DATA
from gmb.errors import AreaError
from gmb.geo.grid import PixelBounds

MAX_MISREGISTRATION_PIXELS = 2
"""The tolerated offset between the two maps, in pixels of the coarser map."""
_MAX_RADIUS = 128
_UNCHANGED_VEGETATION_INDEX = CHANGE_CLASSES.index("stayed vegetation")
GAIN_INDEX = CHANGE_CLASSES.index("gain")
LOSS_INDEX = CHANGE_CLASSES.index("loss")


class ChangeDetector:
    """Classify pixels into `CHANGE_CLASSES`. `vegetation_indices` lists the later map's classes first."""

    def __init__(
        self, later: ClassRaster, earlier: ClassRaster, vegetation_indices: tuple[Sequence[int], Sequence[int]]
    ) -> None:
        for class_raster in (later, earlier):
            if not class_raster.grid.is_georeferenced:
                raise AreaError(
                    f"{class_raster.info.path} has no coordinates, so it cannot be aligned with another map."
                )
        assert later.grid.pixel_size
        assert earlier.grid.pixel_size
        self._later = later
        self._earlier = earlier
        self._later_vegetation, self._earlier_vegetation = vegetation_indices
        self._radius = round(
            MAX_MISREGISTRATION_PIXELS * max(1, max(earlier.grid.pixel_size) / min(later.grid.pixel_size))
        )
        if self._radius > _MAX_RADIUS:
            max_ratio = _MAX_RADIUS // MAX_MISREGISTRATION_PIXELS
            raise AreaError(f"The pixel size of {earlier.info.path} is over {max_ratio} times that of the later map.")

    def read_block(self, block: PixelBounds) -> NDArray[np.uint8]:
        padded_block = block.expand(2 * self._radius)
        later_values = self._later.read_classes(padded_block)
        earlier_values = self._earlier.read_onto_grid(self._later.grid.get_subgrid(padded_block))
        later_mask = compute_class_mask(later_values, self._later_vegetation)
        earlier_mask = compute_class_mask(earlier_values, self._earlier_vegetation)
        nodata_mask = (later_values == NO_DATA) | (earlier_values == NO_DATA)
        values = later_mask * np.uint8(_UNCHANGED_VEGETATION_INDEX)
        values[self._find_unmatched_pixels(later_mask, earlier_mask, nodata_mask)] = GAIN_INDEX
        values[self._find_unmatched_pixels(earlier_mask, later_mask, nodata_mask)] = LOSS_INDEX
        values[nodata_mask] = NO_DATA
        return np.asarray(values[block.to_slices(padded_block)])

    def _find_unmatched_pixels(self, mask: NDArray, other_mask: NDArray, nodata_mask: NDArray) -> NDArray[np.bool_]:
        """Find pixels of `mask` with no `other_mask` within the radius, and dilate them up to `other_mask`."""
        kernel_size = 2 * self._radius + 1
        core_mask = mask & ~maximum_filter(other_mask | nodata_mask, kernel_size)
        return np.asarray(maximum_filter(core_mask, kernel_size) & mask & ~other_mask)
