"""Compute the digest that identifies a scene's pixels. Stored predictions are keyed by it, so it must stay stable."""

from typing import TYPE_CHECKING

import numpy as np

from gmb.geo.raster_io import DatasetPool
from gmb.storage.hashing import compute_short_digest, get_file_signature

if TYPE_CHECKING:
    from gmb.geo.scene import Scene


def compute_scene_fingerprint(scene: Scene, dataset_pool: DatasetPool) -> str:
    """Hash the signatures of the scene's files, their interpretation and the reader configuration."""
    direct_files = [file for path in scene.paths for file in dataset_pool.list_dataset_files(path)]
    # A GIS writes statistics and overviews beside any file that it shows. The CRS of a .prj is added below.
    nested_files = sorted(
        file
        for file in set(scene.source_files) - set(direct_files)
        if not file.name.lower().endswith((".aux.xml", ".ovr", ".prj"))
    )
    signatures: list[object] = [(file.name, *get_file_signature(file)[1:]) for file in (*direct_files, *nested_files)]
    signatures += [source.remote_signature for source in scene.raster_sources if source.is_remote]
    signatures += [
        (source.grid.transform[:6], source.grid.crs and source.grid.crs.to_wkt()) for source in scene.raster_sources
    ]
    # An .aux.xml file can set these.
    signatures += [(source.band_layout.roles, source.nodata_value, source.has_mask) for source in scene.raster_sources]
    signatures += _list_interpretations(scene)
    return compute_short_digest(signatures, scene.reader_config.model_dump())


def _list_interpretations(scene: Scene) -> list[object]:
    """Return the other properties that affect pixels. Empty for ordinary files, whose stored digests stay valid."""
    interpretations: list[object] = []
    for index, source in enumerate(scene.raster_sources):
        nodata_values = source.masked_raster.nodata_values
        has_per_band_nodata = len(set(map(str, nodata_values))) > 1
        features = {
            "calibrations": source.calibrations,
            "reoriented": source.is_reoriented,
            "gaps": source.masked_raster.has_gaps,
            "rpcs": source.rpc_tags,
            "rank": int(scene.source_ranks[index]),
            "enlarged": source.coarsest_source[1] > 1,
            "nodata": nodata_values if has_per_band_nodata else None,
        }
        interpretations += [(index, key, value) for key, value in features.items() if value]
    if scene.grid.x_period and len(scene.raster_sources) > 1:
        interpretations += [
            "wrapped" for source in scene.raster_sources if source.grid.wrap_to_grid(scene.grid) != source.grid
        ]
    if any(source.dtype != np.uint8 for source in scene.raster_sources):
        interpretations += [str(scale) for scale in scene.radiometric_scales.values() if scale.overrides_bit_depth]
    return interpretations
