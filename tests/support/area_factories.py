"""Class rasters and zone files with known areas, on the grid of `UTM_PROFILE`."""

import geopandas
import numpy as np
import rasterio
import shapely

from gmb.classes import VEGETATION_CLASSES
from gmb.inference.map_metadata import MapMetadata
from gmb.inference.prediction_raster import build_prediction_tags
from tests.support.factories import UTM_PROFILE

AREA_SCALE = 1.00059
"""Ellipsoidal area divided by projected area at the origin of `UTM_PROFILE`, computed with `pyproj.Geod`."""


def make_striped_map(rows=120, columns=120):
    """Return three equal horizontal stripes: background, low vegetation and tree."""
    return np.repeat(np.arange(rows)[:, None] * 3 // rows, columns, axis=1).astype(np.uint8)


def to_map_coordinates(shape, transform=UTM_PROFILE["transform"]):
    return shapely.transform(shape, lambda xy: np.transpose(transform @ tuple(xy.T)))


def write_zones(path, shapes, crs=4326, **fields):
    """Write `shapes`, given in pixel coordinates, to a vector file in `crs`."""
    features = geopandas.GeoDataFrame(fields, geometry=to_map_coordinates(np.array(shapes)), crs=UTM_PROFILE["crs"])
    features.to_crs(crs).to_file(path)
    return path


def add_gmb_tags(path, classes=VEGETATION_CLASSES, tag_values=None):
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(**build_prediction_tags(classes, MapMetadata.model_validate(tag_values or {})))
    return path


def write_vrt(path, shape, tiles):
    """Write a VRT without nodata. `tiles` maps each file to its (top, left, height, width)."""
    sources = "".join(
        f"<SimpleSource><SourceFilename>{tile}</SourceFilename><SourceBand>1</SourceBand>"
        f"<SrcRect xOff='0' yOff='0' xSize='{width}' ySize='{height}'/>"
        f"<DstRect xOff='{left}' yOff='{top}' xSize='{width}' ySize='{height}'/></SimpleSource>"
        for tile, (top, left, height, width) in tiles.items()
    )
    path.write_text(
        f"<VRTDataset rasterXSize='{shape[1]}' rasterYSize='{shape[0]}'><SRS>{UTM_PROFILE['crs']}</SRS>"
        f"<GeoTransform>{', '.join(map(str, UTM_PROFILE['transform'].to_gdal()))}</GeoTransform>"
        f"<VRTRasterBand dataType='Byte' band='1'>{sources}</VRTRasterBand></VRTDataset>"
    )
    return path
