"""The interface for reading the stored label values of one image."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.datasets.label_schema import LabelValue
from gmb.errors import DatasetError
from gmb.geo.grid import PixelBounds, RasterGrid

NODATA_CODE = np.iinfo(np.int32).min
MAX_VALUE_COUNT = 4096
_STRIP_PIXELS = 2**22


@dataclass(frozen=True)
class MaskValue:
    """A stored label value. Palette entries and gray RGB pixels have both a number and a text."""

    number: int | None
    text: str | None
    """A color as `#rrggbb`, or the class name of a polygon."""

    def to_label_value(self, *, use_text: bool) -> LabelValue:
        """Return the number or the text. `use_text` decides if the value has both."""
        if self.number is None or (use_text and self.text):
            return str(self.text)
        return self.number


class LabelReader(ABC):
    """Reads a label file onto an image's grid, as integer codes that stand for `MaskValue`s."""

    def __init__(self, path: Path, grid: RasterGrid) -> None:
        self.path = path
        self.grid = grid
        self.checksums: dict[PixelBounds, int] = {}
        """The CRC-32 of the codes in each region that `count_values` has read."""
        self.observed_values: set[MaskValue] = set()

    @abstractmethod
    def read_codes(self, bounds: PixelBounds) -> NDArray:
        """Return the codes inside `bounds`. Nodata pixels are `NODATA_CODE`."""

    @abstractmethod
    def get_values(self, codes: list[int]) -> list[MaskValue]:
        """Return the value that each code stands for."""

    def get_nodata_value(self) -> MaskValue | None:
        """Return the file's declared nodata value, if a class could have that value."""
        return None

    def count_values(self, bounds: PixelBounds) -> Counter[MaskValue]:
        """Return the pixel count of each value inside `bounds`, without nodata."""
        code_counts: Counter[int] = Counter()
        checksum = 0
        width = bounds.shape[1]
        for strip in bounds.split_into_blocks(max(1, _STRIP_PIXELS // width), min(_STRIP_PIXELS, width)):
            codes = np.ascontiguousarray(self.read_codes(strip))
            checksum = zlib.crc32(codes.data, checksum)
            unique_codes, counts = count_codes(codes)
            code_counts.update(dict(zip(unique_codes.tolist(), counts.tolist(), strict=True)))
            if len(code_counts) > MAX_VALUE_COUNT:
                raise DatasetError(
                    f"{self.path} has over {MAX_VALUE_COUNT} unique values, so it is not a class raster."
                )
        self.checksums[bounds] = checksum
        del code_counts[NODATA_CODE]
        value_counts: Counter[MaskValue] = Counter()
        for value, count in zip(self.get_values(list(code_counts)), code_counts.values(), strict=True):
            value_counts[value] += count
        self.observed_values.update(value_counts)
        return value_counts


def count_codes(codes: NDArray) -> tuple[NDArray, NDArray]:
    """Return the sorted unique codes and their counts. Masks have long runs, so only one pixel per run is sorted."""
    flat = codes.ravel()
    run_starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
    unique_codes, run_indices = np.unique(flat[run_starts], return_inverse=True)
    return unique_codes, np.bincount(run_indices, np.diff(run_starts, append=len(flat))).astype(np.int64)
