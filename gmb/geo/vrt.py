"""Parse the sources of a VRT."""

import math
import os
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from gmb.errors import SceneError

_MAX_DEPTH = 16
_SOURCE_TAGS = ("SourceFilename", "SourceDataset")


def parse_vrt(dataset: DatasetReader) -> Element | None:
    """Return the XML of a VRT with absolute source names, or None for another format."""
    if dataset.driver != "VRT" or not (tags := dataset.tags(ns="xml:VRT")):
        return None
    key, value = next(iter(tags.items()))
    root = fromstring(value if key == "xml:VRT" else f"{key}={value}")
    vrt_name = os.path.realpath(dataset.name) if os.path.islink(dataset.name) else dataset.name  # noqa: PTH114
    directory = os.path.dirname(vrt_name.partition("?")[0] if "://" in vrt_name else vrt_name)  # noqa: PTH120
    for element in root.iter():
        if element.tag in _SOURCE_TAGS and element.get("relativeToVRT") == "1":
            element.text = os.path.join(directory, element.text or "")  # noqa: PTH118
            element.set("relativeToVRT", "0")
    return root


def list_source_names(root: Element) -> list[str]:
    """Return the GDAL names of the datasets that a VRT refers to directly."""
    return list(dict.fromkeys(element.text for element in root.iter() if element.tag in _SOURCE_TAGS and element.text))


def get_source_bounds(root: Element) -> NDArray | None:
    """Return (sources, 4): top, left, bottom and right of each source. None if the VRT does not state them."""
    rectangles = [
        source.find("DstRect") for band in root.findall("VRTRasterBand") for source in list_source_elements(band)
    ]
    if root.get("subClass") or any(band.get("subClass") for band in root.findall("VRTRasterBand")):
        return None
    if any(rectangle is None for rectangle in rectangles):
        return None
    rows = {_parse_rectangle(rectangle) for rectangle in rectangles if rectangle is not None}
    bounds = np.array(sorted(rows)).reshape(-1, 4)
    bounds[:, 2:] += bounds[:, :2]
    return bounds


def parse_nested_vrt(name: str | None, depth: int) -> Element | None:
    """Return the XML of a source that is a VRT itself, and else None. `depth` is its nesting level."""
    if depth > _MAX_DEPTH:
        raise SceneError(f"VRTs are nested more than {_MAX_DEPTH} deep. One of them may refer to itself.")
    if not name or not may_be_vrt(name):
        return None
    with rasterio.open(name) as source:
        return parse_vrt(source)


def find_most_enlarged_source(root: Element, depth: int = 0) -> tuple[str | None, float]:
    """Return the name of the visible source that a VRT enlarges most, and the factor. (None, 1) if it enlarges none."""
    import shapely

    result: tuple[str | None, float] = (None, 1)
    later_boxes: list[shapely.Polygon] = []
    for source in reversed(list_source_elements(root.findall("VRTRasterBand")[0])):
        source_rectangle = source.find("SrcRect")
        target_rectangle = source.find("DstRect")
        if source_rectangle is None or target_rectangle is None:
            continue
        top, left, height, width = _parse_rectangle(target_rectangle)
        name = source.findtext("SourceFilename")
        factor = math.sqrt(height * width / math.prod(_parse_rectangle(source_rectangle)[2:]))
        if (nested := parse_nested_vrt(name, depth)) is not None:
            nested_name, nested_factor = find_most_enlarged_source(nested, depth + 1)
            name = nested_name or name
            factor *= nested_factor
        box = shapely.box(left, top, left + width, top + height)
        if factor > 1.02 * result[1] and not shapely.union_all(later_boxes).covers(box.buffer(-factor)):
            result = (name, factor)
        later_boxes.append(box)
    return result


def _parse_rectangle(element: Element) -> tuple[float, ...]:
    return tuple(float(element.attrib[key]) for key in ("yOff", "xOff", "ySize", "xSize"))


def may_be_vrt(name: str) -> bool:
    """Decide by name, because opening each tile of a remote mosaic costs several requests."""
    return Path(name.partition("?")[0]).suffix.lower() not in (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg", ".img")


def list_source_elements(band: Element) -> list[Element]:
    return [child for child in band if child.tag.endswith("Source")]
