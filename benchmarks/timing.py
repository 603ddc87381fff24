"""Timing, memory measurement and table output for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from gmb.tables import Cell, Table

FLAIR_DIRECTORY = Path(os.environ.get("GMB_DATA", Path(__file__).parents[2] / "shared")) / "data" / "flair"
GMB_EXECUTABLE = Path(sys.executable).with_name("gmb")
_PEAK_MEMORY_SCRIPT = """
from gmb.cli.main import main
assert not main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_interleaved(
    cases: dict[str, Callable[[], object]], round_count: int, *, has_warmup: bool = True
) -> dict[str, float]:
    """Return each case's median seconds. The cases alternate, so that background load affects them equally."""
    if has_warmup:
        for function in cases.values():
            function()
    rounds = [{name: measure_seconds(function) for name, function in cases.items()} for _ in range(round_count)]
    return {name: median(times[name] for times in rounds) for name in cases}


def run_subprocess(*arguments: object) -> str:
    return subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True).stdout


def measure_peak_memory(*arguments: object) -> int:
    """Run a gmb command and return its peak resident memory in megabytes."""
    return int(run_subprocess(sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *arguments).split()[-1]) // 1024


def print_table(title: str, rows: Sequence[dict[str, Cell]]) -> None:
    print(f"\n{title}\n\n{Table(rows).to_markdown()}", flush=True)
