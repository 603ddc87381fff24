"""`gmb area`: measure class areas per zone."""

import json
import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from gmb.areas.config import AreaConfig, AssessmentConfig, ClassificationConfig, ZoneConfig
from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_overwrite_argument
from gmb.errors import Parameter
from gmb.progress import ProgressCallback

logger = logging.getLogger(__name__)

_REPEATABLE = ("exclude", "exclude_layer")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("map", metavar="MAP.tif", help="a map of classes")
    output_help = (
        "a .csv, .xlsx, .gpkg, .md or .tex table, an .html report, or the map as counted in a .tif; may be repeated"
    )
    parser.add_argument("-o", "--output", action="append", default=[], metavar="TABLE", help=output_help)
    parser.add_argument("--json", action="store_true", help="print a list with an object for each zone and class")
    parser.add_argument("--work", type=Path, metavar="DIR", help="cache the zonal statistics in this directory")
    add_overwrite_argument(parser)
    add_config_arguments(
        parser,
        "zones",
        ZoneConfig,
        *(name for name in ZoneConfig.model_fields if name not in _REPEATABLE),
    )
    group = parser.add_argument_group("exclusions")
    for name in _REPEATABLE:
        help_text = ZoneConfig.model_fields[name].description
        group.add_argument(Parameter(name).to_cli_option(), action="append", default=SUPPRESS, help=help_text)
    add_config_arguments(parser, "classes", ClassificationConfig)
    add_config_arguments(parser, "accuracy assessment", AssessmentConfig)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.areas.measure import measure_areas
    from gmb.areas.method_description import describe_method

    assessment = AssessmentConfig.from_matching_fields(vars(options))
    settings = AreaConfig.from_matching_fields(vars(options)).get_overrides() | assessment.get_overrides()
    area_report = measure_areas(
        options.map, options.output, work=options.work, overwrite=options.overwrite, progress=progress, **settings
    )
    total = area_report.total_result
    for topic, description in describe_method(area_report).items():
        logger.info("%s: %s", topic, description)
    if not total.mapped_area:
        logger.warning("Warning: no zone overlaps the mapped area. Check the zones' coordinate system and exclusions.")
    if point_count := area_report.estimate_additional_points(total, assessment.margin / 100):
        logger.info(f"A margin of ±{assessment.margin:g} percentage points needs about {point_count:,} more points.")
    if options.json:
        print_result(json.dumps(area_report.records(), indent=2))
        return
    if area_report.has_zones and not options.output:
        zone_table = area_report.build_indicator_table(area_report.zonal_statistics.primary_indicator)
        print_result(f"{zone_table.to_text()}\n")
    print_result(f"{total.name}: {total.describe_estimation()}")
    print_result(area_report.build_summary_table().to_text())
    if accuracy_table := area_report.build_accuracy_table():
        print_result(f"\n{accuracy_table.to_text()}")
