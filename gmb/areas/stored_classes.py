"""Recover the classes of a map that gmb wrote, also after another tool has re-encoded it or wrapped it in a VRT."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gmb.classes import NO_DATA, get_class_colors
from gmb.datasets.label_decoder import LabelDecoder
from gmb.datasets.label_reader import MaskValue
from gmb.datasets.label_schema import LabelSchema, LabelValue
from gmb.errors import AreaError, Parameter, format_list
from gmb.geo.discovery import is_raster_name
from gmb.geo.grid import PixelBounds
from gmb.geo.nodata import MaskedRaster
from gmb.geo.raster_io import DatasetPool, get_decimated_shape
from gmb.geo.source_files import list_source_files
from gmb.inference.map_metadata import MapMetadata
from gmb.inference.prediction_raster import PredictionRaster, is_prediction_raster

_SAMPLE_SIZE = 512


def find_prediction_metadata(path: Path) -> PredictionRaster | None:
    """Return gmb's metadata of `path`, or that which all sources of a VRT share. None for another tool's raster."""
    if is_prediction_raster(path):
        return _open_class_map(path)
    sources = [file for file in list_source_files(path) if is_raster_name(file) and file.suffix.lower() != ".vrt"]
    if not sources or not all(map(is_prediction_raster, sources)):
        return None
    first, *others = map(_open_class_map, sources)
    if different := next((other for other in others if other.classes != first.classes), None):
        raise AreaError(
            f"{path} joins maps with different classes: {first.path.name} has {format_list(first.classes)}, "
            f"and {different.path.name} has {format_list(different.classes)}. Measure them separately."
        )
    return replace(first, metadata=MapMetadata())


def _open_class_map(path: Path) -> PredictionRaster:
    with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
        description = dataset.descriptions[0] or ""
    if description.endswith("(%)"):
        raise AreaError(f"{path} holds {description}, and no classes. Give the map itself.")
    return PredictionRaster.from_file(path)


def build_stored_decoder(prediction: PredictionRaster, entries: Collection[MaskValue], *, is_rgb: bool) -> LabelDecoder:
    """Return the decoder of a re-encoded map that contains `entries`."""
    color_to_class: dict[LabelValue, int] = {"#000000": NO_DATA}
    color_to_class |= {color: index for index, color in enumerate(get_class_colors(prediction.classes))}
    if is_rgb and all(entry.text in color_to_class for entry in entries):
        return LabelDecoder(LabelSchema("gmb's colors", prediction.classes, color_to_class), use_text=True)
    value_to_class: dict[LabelValue, int] = {index: index for index in (*range(len(prediction.classes)), NO_DATA)}
    values = {entry.to_label_value(use_text=False) for entry in entries}
    recorded_counts = prediction.metadata.class_pixel_counts
    had_foreground = recorded_counts is None or any(recorded_counts[1:])
    if values == {0, NO_DATA} and had_foreground:  # rescaled, so that 255 is data
        if len(prediction.classes) > 2:
            raise build_value_error(prediction.path, prediction.classes, NO_DATA)
        value_to_class[NO_DATA] = 1
    if unknown_values := values - set(value_to_class):
        raise build_value_error(prediction.path, prediction.classes, min(unknown_values, key=str))
    return LabelDecoder(LabelSchema("gmb's classes", prediction.classes, value_to_class), use_text=False)


def build_value_error(path: Path, class_names: Sequence[str], value: object) -> AreaError:
    return AreaError(
        t"{path} holds the value {value}, which is neither nodata nor one of its classes "
        t"({format_list(class_names, 12)}). Use the map as gmb wrote it, or define the values with "
        t"{Parameter('labels')}, such as background=0,tree=1+2."
    )


def check_class_order(prediction: PredictionRaster, pixel_counts: NDArray) -> None:
    """Reject a map whose values another tool has permuted, while keeping gmb's class names.

    Only an exact permutation of the recorded counts is rejected, so a map that was clipped or edited passes.

    Args:
        prediction: The map's metadata.
        pixel_counts: The number of pixels in the file with each class index.
    """
    recorded_counts = list(prediction.metadata.class_pixel_counts or ())
    actual_counts = pixel_counts[: len(recorded_counts)].astype(int).tolist()
    if actual_counts != recorded_counts and sorted(actual_counts) == sorted(recorded_counts):
        raise AreaError(
            t"The class values of {prediction.path} were permuted after gmb wrote it: its tags record "
            t"{recorded_counts} pixels of {format_list(prediction.classes, 12)}, and it contains {actual_counts}. "
            t"Use the map as gmb wrote it, or define the values with {Parameter('labels')}."
        )


def check_raster_class_order(prediction: PredictionRaster, raster: MaskedRaster, blocks: list[PixelBounds]) -> None:
    """Apply `check_class_order` to a raster of class indices whose data lies in `blocks`.

    The pixels are counted only if a decimated sample ranks two classes differently from the recorded counts.
    """
    recorded_counts = np.array(prediction.metadata.class_pixel_counts or ())
    bounds = prediction.grid.pixel_bounds
    if not 0 < len(recorded_counts) <= NO_DATA or prediction.area.shape != bounds.shape:
        return
    sample_shape = get_decimated_shape(bounds, math.ceil(max(bounds.shape) / _SAMPLE_SIZE))
    sample_counts = _count_valid_pixels(raster, bounds, sample_shape)[: len(recorded_counts)]
    if (np.greater.outer(recorded_counts, recorded_counts) & np.less.outer(sample_counts, sample_counts)).any():
        check_class_order(prediction, np.sum([_count_valid_pixels(raster, block) for block in blocks], axis=0))


def count_class_pixels(values: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return the 256-bin histogram of a 2D array. Pillow is several times faster than `np.bincount`."""
    return np.array(Image.fromarray(values).histogram())


def _count_valid_pixels(raster: MaskedRaster, bounds: PixelBounds, shape: tuple[int, int] | None = None) -> NDArray:
    bands, valid_mask = raster.read_masked(bounds, shape)
    return count_class_pixels(np.where(valid_mask, bands[0], np.uint8(NO_DATA)))
