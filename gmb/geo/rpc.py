"""Rational polynomial coefficients (RPCs), which georeference satellite imagery that is not orthorectified."""

from collections.abc import Mapping

from affine import Affine
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from gmb.geo.grid import PixelBounds, RasterGrid


def estimate_pixel_size(rpc_tags: Mapping[str, str]) -> tuple[float, float] | None:
    """Return the meters per row and per column at the RPCs' origin and mean height, or None if they are invalid."""
    try:
        rpcs = RPC.from_gdal(rpc_tags)
        # A step of many pixels, as the default tolerance of the inverse is a tenth of a pixel.
        step = 100
        rows = [rpcs.line_off, rpcs.line_off, rpcs.line_off + step]
        columns = [rpcs.samp_off, rpcs.samp_off + step, rpcs.samp_off]
        with RPCTransformer(rpcs) as transformer:
            xs, ys = transformer.xy(rows, columns, zs=[rpcs.height_off] * 3)
    except KeyError, ValueError:
        return None
    step_transform = Affine(xs[1] - xs[0], xs[2] - xs[0], xs[0], ys[1] - ys[0], ys[2] - ys[0], ys[0])
    transform = step_transform @ Affine.scale(1 / step)
    if not abs(transform.determinant) < float("inf"):
        return None
    return RasterGrid(1, 1, transform, CRS.from_epsg(4326)).pixel_size


def crop_rpc_tags(rpc_tags: Mapping[str, str], box: PixelBounds) -> dict[str, str]:
    """Return the tags of GDAL's RPC metadata domain for the part `box` of an image."""
    tags = dict(rpc_tags)
    for key, offset in (("LINE_OFF", box.top), ("SAMP_OFF", box.left)):
        if key in tags:
            tags[key] = str(float(tags[key].split()[0]) - offset)
    return tags
