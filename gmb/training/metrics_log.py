"""Read `metrics.jsonl` for charts without parsing every line, and import MMSegmentation's logs."""

import json
import math
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gmb.errors import RunError
from gmb.storage.text_encoding import decode_text

MetricCurves = dict[str, tuple[list[int], list[float]]]
"""Steps and values, by metric name."""
MetricsRecord = dict[str, float]
"""One line of `metrics.jsonl`: `step`, and the value of each metric. An undefined metric is stored as null."""

_VALIDATION_KEY = b'"mIoU"'
_MMSEG_METRIC_NAMES = {"loss": "loss", "decode.loss_ce": "cross_entropy", "lr": "learning_rate"}
_VALIDATION_METRICS = ("mIoU", "mDice", "aAcc")
_RECORD_START = re.compile(r"[^\s,\[\]]")


def read_metric_curves(path: Path, point_count: int = 600, *, include_validations: bool = True) -> MetricCurves:
    """Read about `point_count` evenly spaced lines, including the first and the last, and every validation line."""
    if not path.exists() or not path.stat().st_size:
        return {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n")  # a line after it is still being written
        if end < 0:
            return {}
        # A power-of-two spacing keeps the selected lines stable while the file grows.
        offsets = [*range(0, end, 2 ** math.ceil(math.log2(max(1, end / point_count)))), end]
        key_offset = -1
        while include_validations and (key_offset := text.find(_VALIDATION_KEY, key_offset + 1, end)) >= 0:
            offsets += [key_offset, max(0, text.rfind(b"\n", 0, key_offset))]
        starts = sorted({text.rfind(b"\n", 0, offset) + 1 for offset in offsets})
        lines = [text[start : text.find(b"\n", start)] for start in starts]
    curves: MetricCurves = {}
    for line in parse_valid_lines(lines):
        for name, value in line.items():
            if name != "step" and value is not None:
                steps, values = curves.setdefault(name, ([], []))
                steps.append(int(line["step"]))
                values.append(value)
    return curves


def parse_valid_lines(lines: Iterable[bytes]) -> Iterator[MetricsRecord]:
    """Yield the records of `metrics.jsonl`, skipping lines that a full disk or a power failure corrupted."""
    for line in lines:
        with suppress(ValueError):
            yield _validate_record(json.loads(line))


def parse_mmseg_scalars(scalars: bytes, name: str) -> list[MetricsRecord]:
    """Convert MMSegmentation's `scalars.json` to metrics records. For a repeated step, the last record wins."""
    lines: dict[tuple[float, bool], MetricsRecord] = {}
    for line in _parse_records(decode_text(scalars, name).rstrip(), name):
        names = {score: score for score in _VALIDATION_METRICS} if "mIoU" in line else _MMSEG_METRIC_NAMES
        values = {
            target_name: line[source_name]
            for source_name, target_name in names.items()
            if _is_number(line.get(source_name))
        }
        if values:
            lines[line["step"], "mIoU" in line] = {"step": line["step"]} | values
    if not lines:
        raise RunError(f"{name} holds neither a loss nor an mIoU. Give the file vis_data/scalars.json of a run.")
    return [lines[key] for key in sorted(lines)]


def _parse_records(text: str, name: str) -> Iterator[MetricsRecord]:
    """Yield the JSON objects in `text`. An editor or PowerShell may have indented them, or put them in an array."""
    decoder = json.JSONDecoder()
    end = 0
    while match := _RECORD_START.search(text, end):
        start = match.start()
        try:
            record, end = decoder.raw_decode(text, start)
            yield _validate_record(record)
        except (ValueError, RecursionError) as error:
            is_last_line = "\n" in text[:start] and "\n" not in text[start:]
            if is_last_line and not text.endswith("}"):  # its run is still writing
                return
            line_number = text.count("\n", 0, start) + 1
            raise RunError(f"Line {line_number} of {name} does not start a valid record: {error}.") from error


def _validate_record(record: object) -> MetricsRecord:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    if not _is_number(record.get("step")) or record["step"] % 1:
        raise ValueError("it has no integer step")
    return record | {"step": int(record["step"])}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300
