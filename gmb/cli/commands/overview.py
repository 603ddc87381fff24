"""`gmb overview`: write a downsampled copy of a scene."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_overwrite_argument
from gmb.config import ReaderConfig
from gmb.progress import ProgressCallback


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scenes", nargs="+", metavar="SCENE", help="a raster or a directory of rasters")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.tif", help="the overview to write")
    add_overwrite_argument(parser)
    add_config_arguments(parser, "scene reading", ReaderConfig)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.geo.overview import write_overview

    reader_config = ReaderConfig.from_matching_fields(vars(options))
    write_overview(options.scenes, options.output, reader_config, overwrite=options.overwrite, progress=progress)
    print_result(str(options.output))
