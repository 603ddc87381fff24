"""Read a vector file, and reproject its shapes to the CRS of a raster."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS

from gmb.errors import VectorError, format_list
from gmb.geo.vector_sources import (
    VectorSource,
    check_feature_count,
    check_vector_size,
    open_vector_sources,
)

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


logger = logging.getLogger(__name__)

MAX_VERTICES = 20_000_000
_BATCH_SIZE = 1024
_GDAL_OPTIONS = {
    "OGR_ARC_STEPSIZE": "1",  # degrees; the default of 4 loses 0.08% of a circle's area
    "OGR_GEOJSON_DATE_AS_STRING": "YES",
    "OGR_GEOJSON_MAX_OBJ_SIZE": "0",  # the limits on bytes and vertices apply instead
    "GML_DOWNLOAD_SCHEMA": "NO",
}
_MULTI_FILE_FORMATS = (
    (".shp", ".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx"),
    (".tab", ".dat", ".map", ".id", ".ind"),
    (".mif", ".mid"),
    (".gml", ".xsd", ".gfs"),
    (".csv", ".tsv", ".csvt", ".prj"),
)


class _Layer(NamedTuple):
    source: VectorSource
    name: str


def list_vector_files(path: Path) -> list[Path]:
    """List `path` and every existing file that reading it depends on, without opening any of them."""
    if path.is_dir():
        files = sorted(child for child in path.iterdir() if child.is_file())
        if path.suffix.lower() == ".gdb":
            return files
        layers = [file for file in files if file.suffix.lower() in (".shp", ".tab", ".mif", ".fgb")]
        return [file for layer in layers for file in list_vector_files(layer)]
    suffix = path.suffix.lower()
    sidecar_suffixes = next((group for group in _MULTI_FILE_FORMATS if suffix in group[:3]), ())
    sidecars = [path.with_suffix(case(sidecar)) for sidecar in sidecar_suffixes for case in (str.lower, str.upper)]
    if suffix in (".gpkg", ".sqlite"):
        sidecars = [Path(f"{path.resolve()}-{name}") for name in ("wal", "shm", "journal")]
    return list(dict.fromkeys([path, *filter(Path.is_file, sidecars)]))


def read_layer_fields(path: Path) -> dict[str | None, list[str]]:
    """Return the field names by layer name. The key is None for a single layer, and for the merged layers of a KML."""
    with _open_layers(path) as layers:
        fields: dict[str | None, list[str]] = {}
        for layer in layers:
            features = _read_layer(layer, path, max_features=1)
            fields[layer.name] = list(features.columns.drop(features.geometry.name))
    if _needs_layer_name(layers):
        return fields
    return {None: list(dict.fromkeys(field for layer_fields in fields.values() for field in layer_fields))}


def read_shapes(path: Path, layer: str | None = None, feature_limit: int | None = None) -> GeoDataFrame:
    """Read every feature, in the file's own coordinate system, numbered from 1.

    Curves are linearized, a collection is reduced to its parts of the highest dimension, and a polygon that crosses
    the antimeridian is unwrapped. A geometry is None only where the file says so.

    Raises:
        FeatureLimitError: If the file has more than `feature_limit` features. It is not loaded then.
        VectorError: If any part of the file cannot be read.
    """
    import pandas as pd

    from gmb.geo.antimeridian import unwrap_shapes

    with _open_layers(path, feature_limit) as layers:
        names = [candidate.name for candidate in layers]
        if layer is not None and layer not in names:
            raise VectorError(f"{path} has no layer {layer!r}. It has: {format_list(names, 12)}.")
        if layer is None and _needs_layer_name(layers):
            raise VectorError(f"{path} has {len(names)} layers of shapes. Select one of: {format_list(names, 12)}.")
        selected = [candidate for candidate in layers if layer in (None, candidate.name)]
        _check_geometries(selected, path, feature_limit)
        shapes = pd.concat([_read_layer(candidate, path) for candidate in selected], ignore_index=True)
    expected_count = layers[0].source.min_feature_count
    if len(selected) == len(layers) and len(shapes) < expected_count:
        raise VectorError(f"{path} is corrupt: only {len(shapes):,} of its {expected_count:,} features can be read.")
    if not shapes.crs or not (shapes.crs.is_projected or shapes.crs.is_geographic):
        raise VectorError(f"{path} declares no coordinate system. A Shapefile needs its .prj file beside it.")
    max_latitude = 1.001 * math.pi / 2 / shapes.crs.axis_info[0].unit_conversion_factor
    if shapes.crs.is_geographic and np.abs(shapes.total_bounds[1::2]).max() > max_latitude:
        raise VectorError(f"The coordinates in {path} lie outside its coordinate system, {shapes.crs.name}.")
    geometries = unwrap_shapes(_flatten_collections(shapes.geometry.to_numpy()), shapes.crs)
    return shapes.set_geometry(geometries, crs=shapes.crs).set_axis(shapes.index + 1)


def read_features(
    path: Path, crs: CRS, feature_limit: int | None = None
) -> tuple[NDArray, dict[str, NDArray], NDArray]:
    """Return the geometries in `crs`, the fields by name, and the 1-based feature numbers. Skip empty geometries."""
    from gmb.geo.antimeridian import unwrap_shapes

    shapes = read_shapes(path, feature_limit=feature_limit)
    has_no_geometry = shapes.geometry.isna() | shapes.is_empty
    if has_no_geometry.any():
        logger.warning(
            "Features with no geometry in %s are skipped: %s.", path, format_list(shapes.index[has_no_geometry])
        )
    shapes = shapes[~has_no_geometry].to_crs(crs)
    if len(shapes) and not np.isfinite(shapes.total_bounds).all():
        raise VectorError(f"The shapes in {path} lie outside the raster's coordinate system.")
    fields = {name: shapes[name].to_numpy() for name in shapes.columns.drop(shapes.geometry.name)}
    return unwrap_shapes(shapes.geometry.to_numpy(), crs), fields, shapes.index.to_numpy()


@contextmanager
def _open_layers(path: Path, feature_limit: int | None = None) -> Iterator[list[_Layer]]:
    """Yield the layers that have geometry. The libraries' errors within the block become `VectorError`."""
    import pyogrio
    from pyarrow import ArrowException
    from pyogrio.errors import DataLayerError, DataSourceError
    from pyproj.exceptions import CRSError

    pyogrio.set_gdal_config_options(_GDAL_OPTIONS)
    # The warnings are about field types, and about unclosed rings, which are repaired.
    with open_vector_sources(path, feature_limit) as sources, warnings.catch_warnings(action="ignore"):
        try:
            layers = []
            for source in sources:
                if source.is_parquet:
                    layers.append(_Layer(source, source.path.stem))
                else:
                    layers += [_Layer(source, name) for name, geometry in pyogrio.list_layers(source.path) if geometry]
            if not layers:
                raise VectorError(f"{path} contains no shapes.")
            yield layers
        except UnicodeDecodeError as error:
            raise VectorError(
                f"The text in {path} is not UTF-8. Save it as UTF-8 or, for a Shapefile, add its .cpg file, "
                "which holds the code page, such as 1252."
            ) from error
        except (pyogrio.errors.CRSError, CRSError) as error:
            raise VectorError(f"The coordinate system of {path}, or its .prj file, is corrupt: {error}") from error
        except (DataSourceError, DataLayerError, ArrowException, OSError) as error:
            raise VectorError(f"{path} is corrupt, or is not a vector file: {error}") from error


def _needs_layer_name(layers: list[_Layer]) -> bool:
    return len(layers) > 1 and layers[0].source.path.suffix.lower() != ".kml"


def _read_layer(layer: _Layer, path: Path, max_features: int | None = None) -> GeoDataFrame:
    import geopandas
    import pyogrio

    source = layer.source
    if source.is_parquet:
        try:
            features = geopandas.read_parquet(source.path)
        except ValueError as error:
            raise VectorError(f"{path} is corrupt, or is Parquet and not GeoParquet: {error}") from error
        features = features.reset_index(drop=not any(features.index.names))
        return features.set_geometry(features.force_2d())

    def read(encoding: str | None) -> GeoDataFrame:
        # A Shapefile that names no encoding is reported as Latin-1, under which any bytes pass.
        if encoding is None and pyogrio.read_info(source.path, layer.name)["encoding"] == "ISO-8859-1":
            encoding = "UTF-8"
        return pyogrio.read_dataframe(
            source.path, layer.name, encoding, force_2d=True, max_features=max_features, on_invalid="fix"
        )

    for encoding in source.encodings[:-1]:
        with suppress(UnicodeDecodeError):
            return read(encoding)
    return read(source.encodings[-1])


def _check_geometries(layers: list[_Layer], path: Path, feature_limit: int | None) -> None:
    """Check the coordinates and the limits in batches, so that a file over a limit is never fully loaded."""
    import shapely

    feature_count = 0
    vertex_count = 0
    for layer in layers:
        for records in _read_wkb_batches(layer, path, feature_limit):
            try:
                shapes = shapely.from_wkb(records, on_invalid="fix")
            except NotImplementedError:  # curves, which are linearized only when the layer is read
                vertex_count += sum(len(record or b"") for record in records) // 16
            else:
                coordinates, indices = shapely.get_coordinates(shapes, return_index=True)
                vertex_count += len(coordinates)
                is_invalid = shapely.is_missing(shapes) & [record is not None for record in records]
                is_invalid[indices[~np.isfinite(coordinates).all(axis=1)]] = True
                if is_invalid.any():
                    raise VectorError(
                        f"Feature {feature_count + is_invalid.argmax() + 1} of {path} has invalid coordinates, or is "
                        "a 3D surface (TIN or polyhedral). Expected points or polygons."
                    )
            feature_count += len(records)
            check_feature_count(feature_count, feature_limit, path)
            if vertex_count > MAX_VERTICES:
                raise VectorError(f"{path} has over {MAX_VERTICES:,} vertices, the limit. Simplify or clip it.")


def _read_wkb_batches(layer: _Layer, path: Path, feature_limit: int | None) -> Iterator[list[bytes | None]]:
    import pyogrio

    source = layer.source
    if source.is_parquet:
        from pyarrow.parquet import read_metadata

        metadata = read_metadata(source.path)
        check_feature_count(metadata.num_rows, feature_limit, path)
        check_vector_size(
            sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)), path
        )
        if metadata.num_rows:
            yield _read_layer(layer, path).geometry.to_wkb().tolist()
        return
    feature_count = 0
    with pyogrio.open_arrow(source.path, layer.name, columns=[], batch_size=_BATCH_SIZE, use_pyarrow=True) as opened:
        for batch in opened[1]:
            feature_count += len(batch)
            yield batch.columns[-1].to_pylist()
    if source.path.suffix.lower() == ".fgb" and feature_count < pyogrio.read_info(source.path)["features"]:
        raise VectorError(f"{path} is truncated: it ends after {feature_count:,} features. Copy it again.")


def _flatten_collections(shapes: NDArray) -> NDArray:
    """Keep the highest-dimensional parts of each collection. The rest are usually label points or clipping remnants."""
    import shapely

    shapes = shapes.copy()
    for index in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        parts = shapes[[index]]
        while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
            parts = shapely.get_parts(parts)
        parts = parts[~shapely.is_empty(parts)]
        if len(parts):
            dimensions = shapely.get_dimensions(parts)
            combine = (shapely.multipoints, shapely.multilinestrings, shapely.multipolygons)[dimensions.max()]
            shapes[index] = combine(parts[dimensions == dimensions.max()])
    return shapes
