"""Export an `AreaReport` in the file format that the output's suffix selects."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

from gmb.areas.class_raster import open_class_raster
from gmb.areas.method_description import describe_method
from gmb.areas.preprocessing import write_class_raster
from gmb.areas.results import AreaReport
from gmb.errors import OutputError
from gmb.geo.vector_sources import check_vector_path
from gmb.progress import ignore_progress
from gmb.storage.atomic import write_atomically
from gmb.storage.temporary import create_temporary_directory
from gmb.tables import Table, build_excel_workbook


def _write_excel(area_report: AreaReport, path: Path) -> None:
    method_table = Table([{"topic": topic, "method": text} for topic, text in describe_method(area_report).items()])
    worksheets = {
        "Zones": area_report.zone_table,
        "Total": area_report.build_summary_table(),
        "Accuracy": area_report.build_accuracy_table(),
        "Method": method_table,
    }
    path.write_bytes(build_excel_workbook({name: table for name, table in worksheets.items() if table}))


def _write_geopackage(area_report: AreaReport, path: Path) -> None:
    from geopandas import GeoDataFrame, GeoSeries
    from pyogrio.errors import DataLayerError, DataSourceError

    zones = area_report.zonal_statistics.zones
    grid = area_report.zonal_statistics.raster_info.grid
    table = area_report.zone_table
    geometries = (
        GeoSeries(grid.to_map_geometries(zones.shapes), crs=grid.crs)
        if zones.source_geometries is None
        else zones.source_geometries
    )
    features = GeoDataFrame(list(table.rows), geometry=geometries.to_numpy(), crs=geometries.crs)
    empty_column_types = {name: float for name in table.rows[0] if all(row[name] is None for row in table.rows)}
    try:
        with warnings.catch_warnings(action="ignore"):  # a map without a CRS triggers a warning
            features.astype(empty_column_types).to_file(
                path, "GPKG", layer="zones", layer_metadata=describe_method(area_report)
            )
    except (DataSourceError, DataLayerError) as error:
        raise OutputError(f"The GeoPackage cannot be written: {error}") from error


def _write_html(area_report: AreaReport, path: Path) -> None:
    from gmb.areas.report import render_html_report

    path.write_text(render_html_report(area_report), "utf-8")


def _write_geotiff(area_report: AreaReport, path: Path) -> None:
    info = area_report.zonal_statistics.raster_info
    if area_report.zonal_statistics.is_derived_raster:
        shutil.copyfile(info.path, path)
        return
    # The source may have any format, sidecars and class values, so it is encoded again.
    with create_temporary_directory() as directory, open_class_raster(info) as raster:
        encoded_path = directory / "map.tif"
        write_class_raster(encoded_path, raster, raster.read_classes, info.classes, info.metadata, ignore_progress)
        shutil.copyfile(encoded_path, path)


def _write_csv(area_report: AreaReport, path: Path) -> None:
    path.write_text(area_report.zone_table.to_csv(), "utf-8-sig")  # Excel needs the byte order mark


WRITERS: dict[str, Callable[[AreaReport, Path], object]] = {
    ".html": _write_html,
    ".csv": _write_csv,
    ".xlsx": _write_excel,
    ".gpkg": _write_geopackage,
    ".md": lambda area_report, path: path.write_text(area_report.zone_table.to_markdown(), "utf-8"),
    ".tex": lambda area_report, path: path.write_text(area_report.zone_table.to_latex(), "utf-8"),
    ".tif": _write_geotiff,
    ".tiff": _write_geotiff,
}


def check_export_format(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise OutputError(f"The name {path} must end in one of: {', '.join(WRITERS)}.")
    if path.suffix.lower() == ".gpkg":
        check_vector_path(path)


def export_report(area_report: AreaReport, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        WRITERS[path.suffix.lower()](area_report, temporary_path)
