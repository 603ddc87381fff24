"""Time each feature as a command and, where there is one, as a Python call: `python -m benchmarks.commands`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import geopandas
import shapely

import gmb
from benchmarks.mapping import write_town_scene
from benchmarks.timing import (
    FLAIR_DIRECTORY,
    GMB_EXECUTABLE,
    measure_peak_memory,
    measure_seconds,
    print_table,
    run_subprocess,
)
from gmb.geo.scene import Scene
from gmb.tables import Cell
from gmb.workspace.workspace import SAMPLE_SCENE_PATH


def time_command(case: str, *arguments: object, call: Callable[[], object] | None = None) -> dict[str, Cell]:
    peaks = []
    seconds = measure_seconds(lambda: peaks.append(measure_peak_memory(case.partition(",")[0], *arguments)))
    return {"gmb": case, "command": seconds, "peak MB": peaks[0], "Python": measure_seconds(call) if call else None}


def benchmark_scene_commands(name: str, scene: Path, directory: Path) -> list[dict[str, Cell]]:
    map_path = directory / "a.tif"
    report_path = directory / "a.html"
    points_path = directory / "a.gpkg"
    with Scene(scene) as opened_scene:
        grid = opened_scene.grid
    points = shapely.points(
        [grid.transform @ (grid.width * index / 30, grid.height * index / 31) for index in range(1, 30)]
    )
    geopandas.GeoDataFrame({"class": "tree"}, range(29), geometry=points, crs=grid.crs).to_file(points_path)
    predict = partial(gmb.predict, scene, map_path, overwrite=True)
    measure_areas = partial(gmb.measure_areas, map_path, [report_path], grid=250, overwrite=True)
    predict(area=(0, 0, 64, 64))  # compiles the model for these windows
    measure_areas()
    return [
        time_command(f"predict, {name}", scene, "-o", map_path, "--overwrite", call=predict),
        time_command(
            f"area, a report on {name}", map_path, "--grid=250", "-o", report_path, "--overwrite", call=measure_areas
        ),
        time_command(
            f"teach, 29 points on {name}", scene, points_path, "-o", directory / "a.safetensors", "--overwrite"
        ),
    ]


def main() -> None:
    print(f"gmb --help: {measure_seconds(partial(run_subprocess, GMB_EXECUTABLE, '--help')):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        scenes = {
            "the sample": SAMPLE_SCENE_PATH,
            "the town": write_town_scene(directory / "town.tif"),
            "ten towns": write_town_scene(directory / "towns.tif", 2, 5),
        }
        rows = [row for label, scene in scenes.items() for row in benchmark_scene_commands(label, scene, directory)]
    run_subprocess(GMB_EXECUTABLE, "compare", FLAIR_DIRECTORY, "--labels=flair")  # compiles both models for its strips
    rows += [
        time_command(f"{command}, FLAIR's val", FLAIR_DIRECTORY, "--labels=flair")
        for command in ("evaluate", "compare", "memory")
    ]
    print_table("Seconds", rows)


if __name__ == "__main__":
    main()
