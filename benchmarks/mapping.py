"""Benchmark prediction against baselines: `python -m benchmarks.mapping [--b4 CHECKPOINT] [--geoai PYTHON]`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
from numpy.typing import NDArray

import gmb
from benchmarks import peers
from benchmarks.timing import (
    FLAIR_DIRECTORY,
    GMB_EXECUTABLE,
    measure_interleaved,
    measure_seconds,
    print_table,
    run_subprocess,
)
from gmb.config import DeviceConfig
from gmb.geo.scene import Scene
from gmb.inference.backends.base import open_backend
from gmb.tables import Cell


def write_town_scene(path: Path, y_repeats: int = 1, x_repeats: int = 1) -> Path:
    """Write the nine town strips as one 2560 × 10240 scene, repeated along y and x."""
    strips = [sorted(FLAIR_DIRECTORY.glob(f"*/images/town_{number}.tif"))[0] for number in range(1, 10)]
    pixels = np.concatenate([rasterio.open(strip).read((1, 2, 3)) for strip in strips], axis=1)
    return write_pixels(path, np.tile(pixels, (1, y_repeats, x_repeats)), strips[0])


def write_pixels(path: Path, pixels: NDArray, template_path: Path) -> Path:
    with Scene(template_path) as scene:
        profile = {"crs": scene.grid.crs, "transform": scene.grid.transform, "tiled": True, "compress": "deflate"}
    with rasterio.open(path, "w", "GTiff", *pixels.shape[:0:-1], 3, dtype="uint8", **profile) as file:
        file.write(pixels)
    return path


def benchmark_cpu_window(b4_checkpoint: Path, patch: NDArray) -> None:
    baseline_model = peers.build_baseline_segformer("b4")
    window = np.ascontiguousarray(patch.transpose(1, 2, 0)[None])
    images = torch.from_numpy(patch)[None] / 255
    cases = {"transformers, float32": partial(torch.inference_mode()(baseline_model), images)}
    for precision in ("float32", "auto"):
        backend = open_backend(b4_checkpoint, DeviceConfig(precision=precision, device="cpu"))
        cases[f"gmb: {backend.description}"] = partial(backend.create_session((512, 512), 1), window)
    times = measure_interleaved(dict(cases), round_count=15)
    baseline_seconds = next(iter(times.values()))
    print_table(
        "One B4 patch",
        [
            {"engine": name, "ms": 1000 * seconds, "speed-up": baseline_seconds / seconds}
            for name, seconds in times.items()
        ],
    )


def benchmark_gpu_batch(b4_checkpoint: Path, patch: NDArray) -> None:
    baseline_model = peers.build_baseline_segformer("b4").cuda()
    windows = np.repeat(patch.transpose(1, 2, 0)[None], 16, axis=0)
    session = open_backend(b4_checkpoint, DeviceConfig(device="cuda")).create_session((512, 512), 1000)

    @torch.inference_mode()
    def run_eager_baseline() -> None:
        for window in torch.from_numpy(windows):
            baseline_model(window.cuda().permute(2, 0, 1)[None] / 255).logits.cpu()

    times = measure_interleaved(
        {"eager transformers": run_eager_baseline, "gmb": partial(session, windows)}, round_count=10
    )
    print_table(
        torch.cuda.get_device_name(),
        [{"engine": name, "ms a patch": seconds * 1000 / 16} for name, seconds in times.items()],
    )


def benchmark_full_scene(b4_checkpoint: Path, town: Path, geoai: str | None) -> None:
    predict = partial(
        run_subprocess, GMB_EXECUTABLE, "predict", town, "-o", town.with_name("map.tif"), "--overwrite", "--device=cpu"
    )
    gmb_times = measure_interleaved({"gmb predict, B4": partial(predict, "--model", b4_checkpoint)}, round_count=3)
    loop_seconds = measure_seconds(
        partial(peers.predict_with_baseline_loop, peers.build_baseline_segformer("b4"), rasterio.open(town).read())
    )
    geoai_seconds = (
        float(run_subprocess(geoai, peers.__file__, town, town.with_name("geoai.tif")).split()[-1]) if geoai else None
    )
    times = ({"geoai, B4": geoai_seconds} if geoai_seconds else {}) | {"bare loop, B4": loop_seconds} | gmb_times
    rows: list[dict[str, Cell]] = [
        {
            "tool": name,
            "seconds": seconds,
            "against the loop": loop_seconds / seconds,
            "against geoai": geoai_seconds and geoai_seconds / seconds,
        }
        for name, seconds in times.items()
    ]
    print_table("The town, 2560 × 10240. Only gmb's times include starting Python and loading the model", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--b4", type=Path, help="a GMBFormer-B4 (default: random weights)")
    parser.add_argument("--geoai", help="the Python of an environment with geoai-py")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if not (b4_checkpoint := options.b4):
            torch.manual_seed(0)
            gmb.save_model(gmb.build_model("gmbformer-b4", 3), b4_checkpoint := directory / "b4.safetensors")
        town = write_town_scene(directory / "town.tif")
        patch = rasterio.open(town).read(window=((0, 512), (0, 512)))
        if torch.cuda.is_available():
            benchmark_gpu_batch(b4_checkpoint, patch)
        benchmark_cpu_window(b4_checkpoint, patch)
        benchmark_full_scene(b4_checkpoint, town, options.geoai)


if __name__ == "__main__":
    main()
