"""EXIF orientation. An image without georeferencing is read as viewers and labelling tools display it."""

import os
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from cachetools import cached
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from rasterio.io import DatasetReader

from gmb.geo import tiff
from gmb.geo.grid import PixelBounds


@dataclass(frozen=True)
class Orientation:
    """The operations that turn stored pixels into displayed pixels: the flips, and then the transposition."""

    flip_rows: bool = False
    flip_columns: bool = False
    transpose: bool = False

    def convert_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Convert a stored shape to the displayed shape, or the reverse."""
        return (shape[1], shape[0]) if self.transpose else shape

    def to_stored_bounds(self, box: PixelBounds, stored_shape: tuple[int, int]) -> PixelBounds:
        height, width = stored_shape
        if self.transpose:
            box = PixelBounds(box.left, box.top, box.right, box.bottom)
        if self.flip_rows:
            box = box._replace(top=height - box.bottom, bottom=height - box.top)
        if self.flip_columns:
            box = box._replace(left=width - box.right, right=width - box.left)
        return box

    def to_displayed(self, values: NDArray) -> NDArray:
        """Orient a stored (..., rows, columns) array."""
        if self == UPRIGHT:
            return values
        values = values[..., :: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        return (values.swapaxes(-1, -2) if self.transpose else values).copy()


UPRIGHT = Orientation()
_EXIF_ORIENTATIONS = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(flip_rows=True, transpose=True),
    7: Orientation(flip_rows=True, flip_columns=True, transpose=True),
    8: Orientation(flip_columns=True, transpose=True),
}


@cached(WeakKeyDictionary(), key=lambda dataset: dataset)
def get_orientation(dataset: DatasetReader) -> Orientation:
    """Return the dataset's orientation. Georeferencing refers to the stored pixels, so it overrides the tag."""
    if not dataset.transform.is_identity or dataset.gcps[0] or dataset.tags(ns="RPC"):
        return UPRIGHT
    return _EXIF_ORIENTATIONS.get(_read_orientation_tag(dataset), UPRIGHT)


def _read_orientation_tag(dataset: DatasetReader) -> int:
    is_local = os.path.isfile(dataset.name)  # noqa: PTH113
    if dataset.driver == "GTiff" and is_local:
        values = tiff.read_integer_tag(Path(dataset.name), tiff.ORIENTATION_TAG)
        return 1 if values is None else int(values[0])
    if dataset.driver == "PNG" and is_local:
        exif = Image.Exif()
        try:
            with PngImagePlugin.PngImageFile(dataset.name) as image:  # its own getexif() decodes every pixel
                exif.load(image.info.get("exif", b""))
        except SyntaxError, ValueError:  # invalid ancillary chunks, which viewers ignore too
            return 1
        return int(exif.get(tiff.ORIENTATION_TAG, 1))
    text = dataset.tags().get("EXIF_Orientation", "") if dataset.driver == "JPEG" else ""
    return int(text) if text.isdecimal() else 1
