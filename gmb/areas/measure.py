"""The `gmb.measure_areas` entry point."""

from collections.abc import Iterable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from gmb.areas.accuracy_assessment import ReferenceSample
from gmb.areas.config import AreaConfig, AssessmentConfig
from gmb.areas.export import check_export_format, export_report
from gmb.areas.results import AreaReport
from gmb.areas.zonal_statistics import compute_zonal_statistics, list_polygon_files
from gmb.geo.source_files import list_source_files
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.outputs import reserve_outputs
from gmb.storage.paths import StrPath, parse_path
from gmb.storage.temporary import create_temporary_directory


class _MeasurementConfig(AssessmentConfig, AreaConfig):
    pass


def measure_areas(
    source: StrPath,
    outputs: StrPath | Iterable[StrPath] = (),
    *,
    work: StrPath | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> AreaReport:
    """Measure the area of each class in each zone of a classified raster.

    Args:
        source: The classified raster.
        outputs: Files to export. The suffix selects the format.
        work: A directory that caches the zonal statistics for later calls.
        overwrite: Whether to replace existing `outputs`.
        progress: Receives the progress of each stage.
        **settings: Fields of `AreaConfig` and `AssessmentConfig`.
    """
    values = dict(_MeasurementConfig.validate_values(settings))
    path = parse_path(source)
    config = AreaConfig.from_matching_fields(values)
    assessment = AssessmentConfig.from_matching_fields(values)
    output_paths = [parse_path(output) for output in ([outputs] if isinstance(outputs, str | PathLike) else outputs)]
    for output in output_paths:
        check_export_format(output)
    with ExitStack() as stack:
        stack.enter_context(
            reserve_outputs(output_paths, _list_input_files(path, config, assessment), overwrite=overwrite)
        )
        sample = ReferenceSample.from_file(assessment.check) if assessment.check else None
        work_directory = parse_path(work) if work else stack.enter_context(create_temporary_directory())
        statistics = compute_zonal_statistics(path, config, work_directory, progress)
        if assessment.reference:
            sample = statistics.draw_points(
                statistics.create_empty_sample(assessment.seed), assessment.points, progress
            )
            reference_paths = assessment.reference, assessment.earlier_reference
            sample = statistics.label_from_reference(
                sample, reference_paths, assessment.reference_labels, work_directory, progress
            )
        area_report = AreaReport(statistics, sample)
        for output in output_paths:
            progress("Writing the results", 0, 0)
            export_report(area_report, output)
    return area_report


def _list_input_files(source: Path, config: AreaConfig, assessment: AssessmentConfig) -> list[Path]:
    rasters = (source, config.earlier, assessment.reference, assessment.earlier_reference)
    files = [file for raster in rasters if raster for file in list_source_files(raster)]
    return [*files, *list_polygon_files(config), *filter(None, [assessment.check])]
