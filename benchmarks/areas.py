"""Benchmark `gmb area` against plain exactextract: `python -m benchmarks.areas`."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely

import gmb
from benchmarks.timing import FLAIR_DIRECTORY, measure_interleaved, measure_peak_memory, print_table, run_subprocess
from gmb.classes import VEGETATION_CLASSES
from gmb.datasets.label_schema import LABEL_PRESETS
from gmb.inference.map_metadata import MapMetadata
from gmb.inference.prediction_raster import build_prediction_tags
from gmb.tables import Cell

_BASELINE_SCRIPT = """
import sys, geopandas, exactextract
zones = geopandas.read_file(sys.argv[2]).to_crs(2154)
exactextract.exact_extract(sys.argv[1], zones, ["unique", "frac", "count"])
"""


def write_map_and_zones(directory: Path, y_repeats: int, x_repeats: int, zone_count: int) -> tuple[Path, Path]:
    """Write the town's tiled labels as a map, and Voronoi zones over it in degrees with a vertex every 5 m."""
    strips = sorted(FLAIR_DIRECTORY.glob("*/labels/town_*.tif"), key=lambda path: path.name)
    class_lookup = np.array([LABEL_PRESETS["flair"].value_to_class.get(code, 255) for code in range(256)], np.uint8)
    values = np.tile(class_lookup[np.vstack([rasterio.open(path).read(1) for path in strips])], (y_repeats, x_repeats))
    profile = {"crs": "EPSG:2154", "transform": rasterio.open(strips[0]).transform, "nodata": 255, "dtype": "uint8"}
    with rasterio.open(
        directory / "map.tif", "w", "COG", *values.shape[::-1], 1, compress="deflate", **profile
    ) as file:
        file.write(values, 1)
        file.update_tags(**build_prediction_tags(VEGETATION_CLASSES, MapMetadata()))
        extent = shapely.box(*file.bounds)
    seeds = shapely.multipoints(np.random.default_rng(0).uniform(extent.bounds[:2], extent.bounds[2:], (zone_count, 2)))
    cells = shapely.segmentize(shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=extent)) & extent, 5)
    geopandas.GeoDataFrame(geometry=cells, crs=2154).to_crs(4326).to_file(directory / "zones.gpkg")
    return directory / "map.tif", directory / "zones.gpkg"


def benchmark_zonal_statistics(directory: Path, y_repeats: int, x_repeats: int, zone_count: int) -> None:
    map_path, zones_path = write_map_and_zones(directory, y_repeats, x_repeats, zone_count)
    peaks: dict[str, int] = {}

    def run_area_command(name: str, *options: object) -> None:
        peaks[name] = measure_peak_memory("area", map_path, "--zones", zones_path, "--json", *options)

    cases: dict[str, Callable[[], object]] = {
        "gmb area": partial(run_area_command, "gmb area"),
        "gmb area --least-patch 100": partial(run_area_command, "gmb area --least-patch 100", "--least-patch=100"),
        "exactextract": partial(run_subprocess, sys.executable, "-c", _BASELINE_SCRIPT, map_path, zones_path),
    }
    times = measure_interleaved(cases, round_count=1, has_warmup=y_repeats == 1)
    rows: list[dict[str, Cell]] = [
        {"": name, "seconds": seconds, "peak MB": peaks.get(name)} for name, seconds in times.items()
    ]
    print_table(f"{zone_count:,} zones on {26.2 * y_repeats * x_repeats:.0f} million pixels, as whole commands", rows)


def benchmark_change_detection(directory: Path) -> None:
    """Measure spurious change. There is no ground truth, but real change over these four years is small."""
    rows: list[dict[str, Cell]] = []
    for city in ("claremont", "long_beach"):
        totals = np.zeros(4)
        flipped_fractions = []
        for earlier_scene in sorted(FLAIR_DIRECTORY.with_name("naip").glob(f"2016/{city}_*.tif")):
            later_scene = earlier_scene.parents[1] / "2020" / earlier_scene.name.replace("2016", "2020")
            earlier, later = (
                gmb.predict(item, directory / item.name, overwrite=True).path for item in (earlier_scene, later_scene)
            )
            records = gmb.measure_areas(later, earlier=earlier).records()
            totals += np.array([record["hectares"] for record in records], float)
            flipped_fractions.append(np.mean((rasterio.open(earlier).read() > 0) != (rasterio.open(later).read() > 0)))
        gain, loss = (100 * totals[2:] / totals.sum()).tolist()
        rows.append(
            {
                "": city,
                "ha": totals.sum(),
                "% flipped": 100 * np.mean(flipped_fractions),
                "% gain": gain,
                "% loss": loss,
            }
        )
    print_table("NAIP from 2016 to 2020, as raw counts", rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        benchmark_zonal_statistics(Path(name), 1, 1, 100)
        benchmark_zonal_statistics(Path(name), 2, 5, 10)
        benchmark_zonal_statistics(Path(name), 2, 5, 1000)
        benchmark_change_detection(Path(name))


if __name__ == "__main__":
    main()
