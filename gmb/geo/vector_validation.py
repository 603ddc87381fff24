"""Detect the corruption that GDAL's vector drivers skip without an error. Each function raises `VectorError`."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

from pydantic import Field, TypeAdapter, ValidationError

from gmb.errors import VectorError

type _Position = Annotated[list[Annotated[float, Field(strict=True, allow_inf_nan=False)]], Field(min_length=2)]
type _Ring = Annotated[list[_Position], Field(min_length=3)]

_COORDINATE_SCHEMAS: dict[str, TypeAdapter[Any]] = {
    "point": TypeAdapter(_Position),
    "multipoint": TypeAdapter(list[_Position]),
    "linestring": TypeAdapter(list[_Position]),
    "multilinestring": TypeAdapter(list[list[_Position]]),
    "polygon": TypeAdapter(list[_Ring]),
    "multipolygon": TypeAdapter(list[list[_Ring]]),
}
_JSON_VALUE_START = re.compile(r"[^\s\x1e]")
"""A GeoJSON sequence separates its features with newlines or with the record separator."""
_KML_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_KML_COORDINATES = re.compile(rf"(?:\s*{_KML_NUMBER}(?:\s*,\s*{_KML_NUMBER}){{1,2}},?(?:\s|$))*+\s*")
_SHAPEFILE_HEADER = struct.Struct(">i20xi")
_SHAPEFILE_HEADER_BYTES = 100
_SHAPEFILE_CODE = 9994
_DBF_HEADER = struct.Struct("<4xIHH")


def find_sidecar(path: Path, suffix: str) -> Path | None:
    """Find the file with `suffix` beside `path`, in lower or upper case, as GDAL does."""
    candidates = (path.with_suffix(suffix), path.with_suffix(suffix.upper()))
    return next(filter(Path.is_file, candidates), None)


def validate_shapefile(path: Path, name: object) -> None:
    """Compare the sizes of the .shp, .shx and .dbf files with their headers, and with each other."""
    sizes = {}
    headers = {}
    for suffix in (".shp", ".shx", ".dbf"):
        component = find_sidecar(path, suffix)
        if component is None:
            raise VectorError(f"{name} has no {suffix} file. A Shapefile needs its .shp, .shx, .dbf and .prj files.")
        sizes[suffix] = component.stat().st_size
        with component.open("rb") as file:
            headers[suffix] = file.read(32)
        if len(headers[suffix]) < 32:
            raise VectorError(f"{name} is truncated: its {suffix} file has {sizes[suffix]} bytes. Copy it again.")
    record_count, header_bytes, record_bytes = _DBF_HEADER.unpack_from(headers[".dbf"])
    expected_sizes = {".dbf": header_bytes + record_count * record_bytes}
    for suffix in (".shp", ".shx"):
        file_code, word_count = _SHAPEFILE_HEADER.unpack_from(headers[suffix])
        if file_code != _SHAPEFILE_CODE:
            raise VectorError(f"{name} is corrupt, or is not a Shapefile: its {suffix} file has an invalid header.")
        expected_sizes[suffix] = 2 * word_count
    for suffix, expected_size in expected_sizes.items():
        if sizes[suffix] < expected_size:
            raise VectorError(
                f"{name} is truncated: its {suffix} file has {sizes[suffix]:,} of {expected_size:,} bytes. "
                "Copy it again."
            )
    shape_count = (expected_sizes[".shx"] - _SHAPEFILE_HEADER_BYTES) // 8
    if shape_count != record_count:
        raise VectorError(
            f"{name} is corrupt: it has {shape_count:,} shapes, and its .dbf file has {record_count:,} records. "
            "Export it again."
        )


def validate_kml(path: Path, name: object) -> int:
    """Check every list of coordinates, and return the number of placemarks that have one."""
    placemark_count = 0
    located_count = 0
    try:
        for _, element in ElementTree.iterparse(path):
            if element.tag.rpartition("}")[2] != "Placemark":
                continue
            placemark_count += 1
            texts = [child.text or "" for child in element.iterfind(".//{*}coordinates")]
            if not all(map(_KML_COORDINATES.fullmatch, texts)):
                raise VectorError(
                    f"Placemark {placemark_count} of {name} has invalid coordinates. "
                    "Expected longitude,latitude pairs with decimal points, separated by spaces."
                )
            located_count += any(text.strip() for text in texts)
            element.clear()
    except ElementTree.ParseError as error:
        raise VectorError(f"{name} is truncated or corrupt: {error}.") from error
    return located_count


def validate_geojson(text: str, name: object) -> int:
    """Check every feature of a GeoJSON document or sequence, and return their number. It is 0 for other JSON."""
    features = []
    for document in _parse_documents(text, name):
        if not isinstance(document, dict) or {"geometrytype", "spatialreference", "arcs"} & document.keys():
            return 0  # Esri JSON, TopoJSON, or no vector format
        crs = document.get("crs")
        if isinstance(crs, dict) and str(crs.get("type")).casefold().startswith(("link", "url")):
            raise VectorError(f"The crs of {name} is a link, which is not followed. Name its EPSG code instead.")
        if isinstance(document.get("features"), list):
            features += document["features"]
        elif {"coordinates", "geometries"} & document.keys():
            features.append({"type": "Feature", "geometry": document})
        elif features or "geometry" in document:
            features.append(document)
    for number, feature in enumerate(features, 1):
        if problem := _find_feature_problem(feature):
            raise VectorError(f"Feature {number} of {name} {problem}.")
    return len(features)


def _parse_documents(text: str, name: object) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_hook=_summarize_object, strict=False)
    end = 0
    while start := _JSON_VALUE_START.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise VectorError(f"{name} is truncated or corrupt, as it is not valid JSON: {error}.") from error
        yield document


def _summarize_object(members: dict[str, Any]) -> dict[str, Any]:
    """Replace a geometry's coordinates by whether they are valid, so that they are never all in memory."""
    members = {key.casefold(): value for key, value in members.items() if key != "properties"}
    schema = _COORDINATE_SCHEMAS.get(str(members.get("type")).casefold())
    if schema is not None and "coordinates" in members:
        try:
            if members["coordinates"] != []:
                schema.validate_python(members["coordinates"])
            members["coordinates"] = True
        except ValidationError:
            members["coordinates"] = False
    return members


def _find_feature_problem(feature: object) -> str | None:
    if not isinstance(feature, dict):
        return "is not a JSON object"
    if feature.get("type") != "Feature":
        return f"has the type {feature.get('type')!r}. Expected 'Feature'"
    if "geometry" not in feature:
        return "has no member 'geometry'"
    if feature["geometry"] is None:
        return None
    return _find_geometry_problem(feature["geometry"])


def _find_geometry_problem(geometry: object) -> str | None:
    if not isinstance(geometry, dict):
        return "has a geometry that is not a JSON object"
    geometry_type = geometry.get("type")
    if str(geometry_type).casefold() == "geometrycollection":
        if not isinstance(geometry.get("geometries"), list):
            return "has a GeometryCollection with no list of 'geometries'"
        return next(filter(None, map(_find_geometry_problem, geometry["geometries"])), None)
    if str(geometry_type).casefold() not in _COORDINATE_SCHEMAS:
        return f"has the unknown geometry type {geometry_type!r}. Expected a type such as 'Polygon' or 'Point'"
    if geometry.get("coordinates") is not True:
        return f"has invalid coordinates: they are missing, null, not numbers, or not nested as a {geometry_type}'s"
    return None
