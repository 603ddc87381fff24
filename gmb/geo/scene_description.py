"""Describe how a scene is read, for display and for a prediction's metadata."""

import math
from typing import TYPE_CHECKING

from gmb.errors import format_list

if TYPE_CHECKING:
    from gmb.geo.scene import Scene


def describe_scene(scene: Scene) -> dict[str, str]:
    """Return display text by topic: bands, scaling, nodata and pixel size."""
    raster_sources = scene.raster_sources
    description = {
        "Bands": "; ".join(
            dict.fromkeys(
                f"{', '.join(source.band_layout.roles)} ({source.band_layout.detection_method})"
                for source in raster_sources
            )
        ),
        "Scaling": "; ".join(map(str, scene.radiometric_scales.values())),
        "No data": ", ".join(dict.fromkeys(kind for source in raster_sources for kind in source.describe_mask()))
        or "none found",
        "Pixel size": _describe_pixel_size(scene),
    }
    if any(source.is_calibrated for source in raster_sources):
        description["Scaling"] += ", after the bands' scale and offset"
    if any(source.is_reoriented for source in raster_sources):
        description["Orientation"] = "as displayed, from the EXIF tag"
    if scene.skipped_previews:
        description["Skipped"] = (
            f"{format_list(source.path.name for source in scene.skipped_previews)}, as finer files cover it"
        )
    return description


def _describe_pixel_size(scene: Scene) -> str:
    has_rpcs = bool(scene.raster_sources[0].rpc_tags)
    if scene.pixel_size is None:
        return "unknown, as the file's RPCs are invalid" if has_rpcs else "unknown, as the file has no coordinates"
    size = " × ".join(dict.fromkeys(f"{side:.3g}" for side in scene.pixel_size[::-1])) + " m"
    if scene.source_ranks.any():
        size += f" (files of up to {scene.relative_pixel_sizes.max() * math.sqrt(math.prod(scene.pixel_size)):.3g} m)"
    if scene.reader_config.pixel_size:
        return f"{size}, as given"
    if has_rpcs:
        return f"{size}, estimated from the RPCs, which the map keeps. For a map with a CRS, first run gdalwarp -rpc"
    return size if scene.grid.is_georeferenced else f"{size}, assumed: the file names no coordinate system"
