"""Predict one scene many times and compare checksums: `python -m benchmarks.soak [--rounds N] [--size H W]`."""

import argparse
import os
import shutil
import subprocess
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.mapping import write_pixels
from benchmarks.timing import FLAIR_DIRECTORY, GMB_EXECUTABLE, print_table, run_subprocess
from gmb.storage.temporary import create_temporary_directory

_CACHE_STATES = ("no graph", *("graph only", "compiled") * 9, "graph only")
"""The cache state before each prediction of a round. Exporting is slow, so it happens once per round."""


def write_inputs(directory: Path, height: int, width: int) -> tuple[Path, Path]:
    """Write a scene, and a `greenspace-dino` that was corrected on it."""
    source = (
        FLAIR_DIRECTORY
        / "val"
        / "images"
        / min(path.name for path in (FLAIR_DIRECTORY / "val" / "images").glob("town_*.tif"))
    )
    with rasterio.open(source) as dataset:
        pixels = dataset.read((1, 2, 3), window=((0, height), (0, dataset.width)))
        rows = [(*dataset.xy(height * (index + 1) // 9, 100 * index + 50), index % 3) for index in range(8)]
    pixels = np.pad(pixels, ((0, 0), (0, 0), (0, width)), "symmetric")[:, :, :width]
    scene = write_pixels(directory / "scene.tif", pixels, source)
    points = directory / "points.csv"
    points.write_text("x,y,class\n" + "".join(f"{x},{y},{label}\n" for x, y, label in rows))
    model = directory / "taught.safetensors"
    run_subprocess(GMB_EXECUTABLE, "teach", scene, points, "-o", model, "--model", "greenspace-dino")
    return scene, model


@contextmanager
def generate_cpu_load() -> Iterator[None]:
    """Compete for a core and for memory bandwidth."""
    with subprocess.Popen([sys.executable, "-c", "while True: bytes(2**26).upper()"]) as process:
        try:
            yield
        finally:
            process.kill()


def compute_checksum(scene: Path, model: Path, cache: Path, cache_state: str) -> int:
    """Predict in a new process, and return a checksum of the classes and their probabilities."""
    if cache_state == "no graph":
        shutil.rmtree(cache, ignore_errors=True)
    if cache_state == "graph only":
        for blob in cache.rglob("*.blob"):
            blob.unlink()
    classes = scene.with_name("map.tif")
    probabilities = scene.with_name("probabilities.tif")
    options = ("-o", classes, "--probabilities", probabilities, "--model", model, "--device=cpu", "--overwrite")
    run_subprocess(GMB_EXECUTABLE, "predict", scene, *options)
    with rasterio.open(classes) as first, rasterio.open(probabilities) as second:
        return zlib.crc32(first.read().tobytes() + second.read().tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="of 20 predictions; every second one is under load")
    parser.add_argument("--size", type=int, nargs=2, default=(512, 8192), help="up to 512 rows, from 1024 columns")
    options = parser.parse_args()
    counts = Counter[tuple[str, bool, int]]()
    with create_temporary_directory() as directory:
        cache = directory / "cache"
        os.environ["GMB_CACHE"] = str(cache)
        scene, model = write_inputs(directory, *options.size)
        for round_index in range(options.rounds):
            has_cpu_load = round_index % 2 == 1
            with generate_cpu_load() if has_cpu_load else nullcontext():
                counts.update(
                    (state, has_cpu_load, compute_checksum(scene, model, cache, state)) for state in _CACHE_STATES
                )
    print_table(
        f"{counts.total()} predictions of {options.size[1]} × {options.size[0]} pixels",
        [
            {"cache": state, "load": "yes" if has_cpu_load else "no", "checksum": f"{checksum:08x}", "count": count}
            for (state, has_cpu_load, checksum), count in sorted(counts.items())
        ],
    )
    if len({checksum for _, _, checksum in counts}) > 1:
        raise SystemExit("The predictions differ.")


if __name__ == "__main__":
    main()
