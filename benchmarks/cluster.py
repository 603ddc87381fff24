"""Benchmark one Dask worker against two, each pinned to one core: `python -m benchmarks.cluster`."""

import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks.mapping import write_town_scene
from benchmarks.timing import measure_interleaved, measure_peak_memory, print_table
from gmb.tables import Cell
from tests.support.local_cluster import LocalCluster, start_local_cluster


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        start_local_cluster() as small_cluster,
        start_local_cluster() as large_cluster,
    ):
        cores = psutil.Process().cpu_affinity()
        processes = {
            cluster: [psutil.Process(cluster.scheduler_process.pid)] for cluster in (small_cluster, large_cluster)
        }
        for cluster, core in ((small_cluster, 0), (large_cluster, 0), (large_cluster, 1)):
            processes[cluster].append(worker := psutil.Process(cluster.add_worker().pid))
            worker.cpu_affinity([cores[core]])
        output = Path(name, "map.tif")
        small_scene = write_town_scene(Path(name, "town.tif"))
        large_scene = write_town_scene(Path(name, "towns.tif"), 2, 5)
        peaks: dict[str, int] = {}

        def run_prediction(name: str, cluster: LocalCluster, *arguments: object) -> None:
            for other_cluster, members in processes.items():
                for process in members:  # even an idle process uses 3% of a core
                    if other_cluster is cluster:
                        process.resume()
                    else:
                        process.suspend()
            peaks[name] = measure_peak_memory(
                "predict", *arguments, "-o", output, "--overwrite", "--scheduler", cluster.scheduler_url
            )

        for cluster in processes:
            run_prediction("to warm up", cluster, large_scene, "--area", 0, 0, 1024, 1024)
        cases = {
            "two, on a tenth": (large_cluster, small_scene),
            "one worker": (small_cluster, large_scene),
            "two workers": (large_cluster, large_scene),
        }
        times = measure_interleaved(
            {key: partial(run_prediction, key, *arguments) for key, arguments in cases.items()},
            round_count=3,
            has_warmup=False,
        )
        rows: list[dict[str, Cell]] = [
            {"": key, "seconds": seconds, "client's peak MB": peaks[key]} for key, seconds in times.items()
        ]
        speedup = times["one worker"] / times["two workers"]
        scene_megabytes = large_scene.stat().st_size / 1e6
        print_table(
            f"262 million pixels ({scene_megabytes:.0f} MB; its map {output.stat().st_size / 1e6:.1f}): {speedup:.2f}×",
            rows,
        )


if __name__ == "__main__":
    main()
