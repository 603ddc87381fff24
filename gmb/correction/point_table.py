"""Read points from a delimited text file, as a spreadsheet or a GIS exports it."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.warp import transform

from gmb.errors import VectorError, format_list
from gmb.geo.gdal_errors import GdalError
from gmb.geo.vector_sources import FeatureLimitError, check_feature_count
from gmb.number_parsing import parse_number
from gmb.storage.text_encoding import decode_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_GEOGRAPHIC_COLUMNS = (("lon", "lat"), ("long", "lat"), ("lng", "lat"), ("longitude", "latitude"))
_PROJECTED_COLUMNS = (("x", "y"), ("easting", "northing"), ("point_x", "point_y"))
_DELIMITERS = ",;\t| "
_MAX_BYTES = 2**24
_MAX_TITLE_LINES = 50
_MAX_TRAILING_CELLS = 16
_EMPTY_LINE = re.compile(r'^(?:[,;|]|""|[^\S\n])*+(?:\n|\Z)', re.MULTILINE)


def read_point_table(path: Path, crs: CRS, feature_limit: int) -> tuple[NDArray, dict[str, NDArray], NDArray]:
    """Return geometries, fields and row numbers, like `read_features`. lon/lat are degrees; x/y are in `crs`."""
    import shapely

    columns = _read_columns(path, feature_limit)
    pair = _find_coordinate_columns(list(columns))
    hemispheres = ("EW", "NS") if pair in _GEOGRAPHIC_COLUMNS else ("", "")
    xs, ys = (
        [
            _parse_coordinate(cell, signs, f"Row {number} of {path}", name)
            for number, cell in enumerate(columns[name], 1)
        ]
        for name, signs in zip(pair, hemispheres, strict=True)
    )
    if pair in _GEOGRAPHIC_COLUMNS and xs:
        try:
            xs, ys = np.asarray_chkfinite(transform("EPSG:4326", crs, xs, ys))
        except (GdalError, ValueError) as error:
            raise VectorError(
                f"The {' and '.join(pair)} in {path} are not valid degrees for the scene's CRS."
            ) from error
    return shapely.points(np.c_[xs, ys]), columns, np.arange(len(xs)) + 1


def _read_columns(path: Path, row_limit: int) -> dict[str, NDArray]:
    """Return the cells below the header, as strings, by normalized column name."""
    import pandas as pd

    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise FeatureLimitError(f"{path} is too large: the limit is {row_limit:,} rows and 16 MB.")
    text = _EMPTY_LINE.sub("", re.sub("\r\n?", "\n", decode_text(data, path)))
    offset, delimiter, names = _find_header(text, path)
    for name in (*_find_coordinate_columns(names), "class"):
        if names.count(name) > 1:
            raise VectorError(f"{path} has {names.count(name)} columns called {name}. Keep one.")
    try:
        # The header is read as a row, and spare columns take surplus cells, which pandas would turn into an index.
        cells = pd.read_csv(
            io.BytesIO(text[offset:].encode()),
            sep=delimiter,
            names=range(len(names) + _MAX_TRAILING_CELLS),
            nrows=row_limit + 2,
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        ).to_numpy(object)[1:]
    except pd.errors.ParserError as error:
        raise VectorError(f"{path} has an unclosed quote or a row that is too long: {error}") from error
    check_feature_count(len(cells), row_limit, path)
    for number, row in enumerate(cells, 1):
        if "".join(row[len(names) :]).strip():
            raise VectorError(
                f"Row {number} of {path} has more cells than the header: {delimiter.join(row).rstrip(delimiter)}. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
    return {name: cells[:, index] for index, name in enumerate(names) if name}


def _find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """Return the offset, delimiter and names of the line that names the coordinates, below any title or `sep=`."""
    headers = []
    for line in islice(re.finditer(r"^.{1,65536}", text, re.MULTILINE), _MAX_TITLE_LINES):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[0]], delimiter=delimiter, skipinitialspace=True))
            names = [re.sub(r"[(\[].*[)\]]\s*$|^#", "", cell).strip().casefold() for cell in cells]
            headers.append((line.start(), delimiter, names))
    candidates = [header for header in headers if _find_coordinate_columns(header[2])]
    if not candidates:
        names = max((names for _, delimiter, names in headers if delimiter != " "), key=len, default=[])
        raise VectorError(
            f"{path} needs the columns lon and lat, or x and y. It has: {format_list(names, 12) or 'none'}."
        )
    # A title may mention the same words, but it has no cell "class", or is split only by spaces.
    return min(candidates, key=lambda header: (header[1] == " ", "class" not in header[2]))


def _find_coordinate_columns(names: list[str]) -> tuple[str, ...]:
    return next((pair for pair in (*_GEOGRAPHIC_COLUMNS, *_PROJECTED_COLUMNS) if set(pair) <= set(names)), ())


def _parse_coordinate(cell: str, hemispheres: str, row_name: str, column_name: str) -> float:
    """Parse a cell. `hemispheres` has the letters of the positive and negative sign, or is empty if not in degrees."""
    text = cell.strip().upper()
    sign = 1
    if hemispheres:
        if "-" not in text and text.strip(hemispheres[1]) != text:
            sign = -1
        text = text.strip(hemispheres).strip().removesuffix("°")
    values = parse_number(text).values()
    if not values:
        raise VectorError(f"{row_name} has the {column_name} {cell!r}. Expected a decimal number.")
    # A single mark is the decimal mark. If it separated thousands, the point is off the scene, and is rejected.
    return sign * min(values, key=abs)
