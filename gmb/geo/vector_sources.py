"""Turn a vector file or archive into validated files that GDAL reads completely."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gmb.errors import VectorError, format_list
from gmb.storage.temporary import create_temporary_directory
from gmb.storage.text_encoding import decode_text

MAX_VECTOR_BYTES = 2 * 10**9
"""The limit for a file, and for the total uncompressed size of an archive."""
VECTOR_FILE_SUFFIXES = (".shp", ".gpkg", ".geojson", ".json", ".kml", ".fgb", ".parquet", ".geoparquet")
ARCHIVE_SUFFIXES = (".zip", ".kmz")
_REFERENCE_SIGNATURES = (b"<ogr", b"gdal_streamed_alg", b"wfs_capabilities")
"""Headers of formats that make GDAL open other files or URLs, regardless of the file name."""
_JSON_START = re.compile(rb"[\xef\xbb\xbf\xfe\xff\0\x1e\s]*\{")
_FEATURE_START = re.compile(rb'"type"\s*:\s*"Feature"|<Placemark\b|<\w+:featureMember>')
_DBF_LANGUAGE_OFFSET = 29
_DBF_ANSI = 0x57


class FeatureLimitError(VectorError):
    """A file has more features than the caller's limit."""


@dataclass(frozen=True)
class VectorSource:
    """A validated vector file and the options for reading it."""

    path: Path
    """The user's file, or a temporary copy."""
    min_feature_count: int = 0
    """How many features validation found. A driver that returns fewer has skipped some."""
    encodings: tuple[str | None, ...] = (None,)
    """Candidate encodings of the attributes, in order of preference. None is the one that the file declares."""
    is_parquet: bool = False


def check_feature_count(count: int, limit: int | None, name: object) -> None:
    if limit is not None and count > limit:
        raise FeatureLimitError(f"{name} has too many features: the limit is {limit:,}.")


def check_vector_path(path: Path) -> None:
    """Raise VectorError if pyogrio would parse `path` as a URL, and so open a different file."""
    from pyogrio.util import vsi_path

    if vsi_path(str(path)) != str(path):
        raise VectorError(f"The path {path} contains an unsupported character, such as ! or ;. Rename it.")


@contextmanager
def open_vector_sources(path: Path, feature_limit: int | None = None) -> Iterator[list[VectorSource]]:
    """Yield one source, or one for each Shapefile in an archive or a directory."""
    if not path.exists():
        raise VectorError(f"There is no file {path}.")
    with ExitStack() as stack:
        if path.suffix.lower() in ARCHIVE_SUFFIXES:
            files = _extract_archive(path, stack.enter_context(create_temporary_directory()))
        else:
            check_vector_path(path)
            files = sorted(path.glob("[!.]*.shp", case_sensitive=False)) or [path]
        names = [path] if files == [path] else [f"{file.name} in {path}" for file in files]
        yield [_prepare_source(file, name, feature_limit, stack) for file, name in zip(files, names, strict=True)]


def _prepare_source(path: Path, name: object, feature_limit: int | None, stack: ExitStack) -> VectorSource:
    from gmb.geo.vector_validation import validate_geojson, validate_kml, validate_shapefile

    if path.is_dir():
        return VectorSource(path)
    check_vector_size(path.stat().st_size, name)
    with path.open("rb") as file:
        header = file.read(2048)
    _check_not_reference(header, name)
    if path.suffix.lower() in (".shp", ".shx", ".dbf"):
        validate_shapefile(path, name)
        return VectorSource(path, encodings=_list_shapefile_encodings(path))
    if not header:
        raise VectorError(f"{name} is empty.")
    if header.startswith(b"PAR1"):
        return VectorSource(path, is_parquet=True)
    if feature_limit is not None:
        _scan_feature_count(path, feature_limit, name)
    if path.suffix.lower() == ".kml":
        return VectorSource(path, validate_kml(path, name))
    if path.suffix.lower() != ".geojson" and not _JSON_START.match(header):
        return VectorSource(path)
    text = decode_text(path.read_bytes(), name)
    feature_count = validate_geojson(text, name)
    data = text.encode()
    if len(data) != path.stat().st_size:  # GDAL reads only UTF-8
        _check_not_reference(data[:2048], name)
        path = stack.enter_context(create_temporary_directory()) / path.name
        path.write_bytes(data)
    return VectorSource(path, feature_count)


def _scan_feature_count(path: Path, limit: int, name: object) -> None:
    """Reject a text format early, since GDAL parses the whole file to open it. The count may be too low."""
    count = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            count += len(_FEATURE_START.findall(chunk))
            check_feature_count(count, limit, name)


def _list_shapefile_encodings(path: Path) -> tuple[str | None, ...]:
    """GDAL takes "ANSI" and an undeclared encoding for Latin-1, in which any bytes are valid."""
    from gmb.geo.vector_validation import find_sidecar

    code_page_file = find_sidecar(path, ".cpg")
    code_page = code_page_file.read_text("latin-1").strip() if code_page_file else ""
    if re.search(r"(1252|8859.?1|latin.?1)$", code_page, re.IGNORECASE):
        return ("cp1252",)
    if code_page:
        return (None,)
    with (find_sidecar(path, ".dbf") or path).open("rb") as file:
        language_id = file.read(32)[_DBF_LANGUAGE_OFFSET]
    if language_id == _DBF_ANSI:  # many writers set it whatever they write
        return ("UTF-8", "cp1252")
    return (None,)


def _extract_archive(path: Path, directory: Path) -> list[Path]:
    """Extract the one vector file, or the Shapefiles of one directory, with sidecars. This verifies their CRCs."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(member.filename): member for member in archive.infolist() if not member.is_dir()}
            check_vector_size(sum(member.file_size for member in members.values()), path)
            names = [name for name in members if name.suffix.lower() in VECTOR_FILE_SUFFIXES and name.name[0] != "."]
            names = [name for name in names if name.suffix.lower() != ".json"] or names  # metadata, beside the shapes
            kinds = {(name.parent, name.suffix.lower()) for name in names}
            if len(names) != 1 and (len(kinds) != 1 or names[0].suffix.lower() != ".shp"):
                raise VectorError(f"{path} must contain one vector file; found {format_list(names) or 'none'}.")
            stems = {(name.parent, name.stem) for name in names}
            targets = {
                name: directory / re.sub(r"[!;?:\\]", "_", name.name)
                for name in members
                if (name.parent, name.stem) in stems
            }
            for name, target in targets.items():
                with archive.open(members[name]) as source, target.open("wb") as destination:
                    shutil.copyfileobj(source, destination)
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise VectorError(f"{path} is truncated or corrupt: {error}") from error
    except RuntimeError as error:  # a password, or a rare compression
        raise VectorError(f"{path} cannot be unpacked here ({error}). Unpack it first.") from error
    return [targets[name] for name in names]


def check_vector_size(size_bytes: int, name: object) -> None:
    if size_bytes > MAX_VECTOR_BYTES:
        raise VectorError(
            f"{name} holds {size_bytes / 1e9:.1f} GB, and the limit is {MAX_VECTOR_BYTES / 1e9:g}. Clip it."
        )


def _check_not_reference(header: bytes, name: object) -> None:
    if any(
        signature in header.partition(b"\0")[0].lower().replace(b"<ogr:", b"") for signature in _REFERENCE_SIGNATURES
    ):  # GML has ogr:
        raise VectorError(f"{name} only refers to other files or URLs. Use the file that contains the shapes.")
