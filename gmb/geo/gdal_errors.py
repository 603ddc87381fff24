"""Turn GDAL's failures into errors that name the file and the cause, and keep URL secrets out of errors and logs."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import responses
from pathlib import Path

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from gmb.errors import SceneError
from gmb.geo.remote import GDAL_HTTP_OPTIONS, RasterPath, RemotePath, redact_url

GdalError = CPLE_BaseError
"""The base class of GDAL's errors, which rasterio raises but does not export."""

_RESUME_HINT = "Run the same command again: it resumes from the last finished block."
_HTTP_STATUS = re.compile(r"HTTP (?:error code(?: for \S+ range \S+)?|response code): ([1-5]\d\d)")
_FAILED_SIDECAR = re.compile(
    r"HTTP response code on (\S+\.(?:msk|aux\.xml|wld|tfw|pgw|jgw|j2w)): (0|408|429|5\d\d)\b", re.IGNORECASE
)


@dataclass
class _Operation:
    path: RasterPath
    start_time: float = field(default_factory=time.monotonic)
    warnings: list[str] = field(default_factory=list)


class _ThreadState(threading.local):
    operation: _Operation | None = None


_state = _ThreadState()


def _redact(text: str, path: RasterPath | None) -> str:
    if isinstance(path, RemotePath):
        # GDAL prints a URL from its last slash on, and that slash may be in the query.
        query = path.url.partition("?")[2]
        if "/" in query and (tail := query.rpartition("/")[2]):
            text = text.replace(f"{tail}, band", "band")
    return redact_url(text)


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Redact a record of rasterio's, and keep GDAL's warnings: only they hold the status of a failed range request."""
    operation = _state.operation
    record.msg = _redact(record.getMessage(), operation.path if operation else None)
    record.args = ()
    if operation and record.levelno >= logging.WARNING:
        operation.warnings.append(record.msg)
    return True


for _name in ("_base", "_env", "_err", "_io"):
    logging.getLogger(f"rasterio.{_name}").addFilter(_filter_log_record)


@contextmanager
def translate_errors(path: RasterPath) -> Iterator[list[str]]:
    """Raise SceneError if GDAL fails on `path`, or continues without a sidecar that the server failed to deliver.

    Yields a list that collects GDAL's warnings.
    """
    outer_operation = _state.operation
    operation = _state.operation = _Operation(path)
    try:
        yield operation.warnings
    except (RasterioError, GdalError) as error:
        raw_cause = str(error.__cause__ or error)
        is_remote = isinstance(path, RemotePath) or re.search(r"/vsicurl|/vsis3|://|HTTP|CURL|\?\S+, band", raw_cause)
        cause = _redact(raw_cause, path).rstrip(".")
        _redact_chain(error, path)
        if is_remote or any("HTTP" in warning for warning in operation.warnings):
            raise SceneError(f"{path} cannot be read: {_diagnose_transfer(operation, cause)}") from None
        raise SceneError(_describe_local_error(Path(path), cause)) from error
    finally:
        _state.operation = outer_operation
    for match in filter(None, map(_FAILED_SIDECAR.search, operation.warnings)):
        raise SceneError(f"{match[1]} cannot be read: {_describe_status(int(match[2]))}")


def _redact_chain(error: BaseException | None, path: RasterPath) -> None:
    """Tracebacks and Dask print the whole chain."""
    while error is not None:
        if isinstance(error, GdalError):
            error.errmsg = _redact(error.errmsg, path)
        else:
            error.args = tuple(_redact(value, path) if isinstance(value, str) else value for value in error.args)
        error = error.__cause__ or error.__context__


def _describe_local_error(path: Path, cause: str) -> str:
    if not path.exists():
        return f"There is no file {path}. It may have been moved."
    if path.stat().st_size == 0:
        cause = "it is empty"
    return f"{path} is truncated, corrupt or not a raster: {cause}."


def _diagnose_transfer(operation: _Operation, cause: str) -> str:
    """Return the cause and the remedy. GDAL reports a failed range request as a decoding error."""
    if statuses := _HTTP_STATUS.findall(cause):
        return _describe_status(int(statuses[-1]))
    if "CURL error" in cause:
        return f"{cause}. {_RESUME_HINT}"
    is_decoding_error = re.search(r"IReadBlock|TIFFRead|TIFFFill|Read failed|libjpeg|libpng", cause)
    if not is_decoding_error and "not recognized" not in cause:
        return f"{cause}."
    if statuses := _HTTP_STATUS.findall("\n".join(operation.warnings)):
        return _describe_status(int(statuses[-1]))
    timeout = GDAL_HTTP_OPTIONS["GDAL_HTTP_LOW_SPEED_TIME"]
    if time.monotonic() - operation.start_time >= float(str(timeout)):
        return f"the transfer stalled, and timed out after {timeout} s. {_RESUME_HINT}"
    if not is_decoding_error:
        return f"it is not a raster, or the connection was dropped within its header. {_RESUME_HINT}"
    try:
        rasterio.open(os.fspath(operation.path)).close()  # reports the status, such as that of an expired signature
    except RasterioError as error:
        if statuses := _HTTP_STATUS.findall(str(error)):
            return _describe_status(int(statuses[-1]))
    return f"the connection was dropped or a range request failed, or the remote file is truncated. {_RESUME_HINT}"


def _describe_status(status: int) -> str:
    if status < 400:  # 0, or the status of an incomplete response
        return f"the connection was dropped or timed out. {_RESUME_HINT}"
    is_transient = status in (408, 429) or status >= 500
    remedy = _RESUME_HINT if is_transient else "Check the URL, your access to it, and whether it has expired."
    return f"the server returned HTTP {status} ({responses.get(status, 'unknown status')}). {remedy}"
