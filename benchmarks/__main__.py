"""Run the timing benchmarks in sequence: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

BENCHMARK_NAMES = ("commands", "mapping", "areas", "cluster", "training", "pages")

for name in sys.argv[1:] or BENCHMARK_NAMES:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
