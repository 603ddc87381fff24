"""`gmb teach`: correct a model with point annotations, and save it as a new checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_model_argument, add_overwrite_argument
from gmb.config import ReaderConfig, WindowConfig
from gmb.models.hub import check_checkpoint_suffix, list_model_files
from gmb.progress import ProgressCallback
from gmb.storage.outputs import reserve_outputs
from gmb.storage.paths import parse_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scene", metavar="SCENE", help="a raster, or a directory of rasters")
    points_help = "a vector file of points or polygons, or a CSV table, whose field class holds a class's name or code"
    parser.add_argument("points", type=Path, metavar="POINTS", help=points_help)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="MODEL", help="the checkpoint to write")
    add_model_argument(parser)
    add_overwrite_argument(parser)
    add_config_arguments(parser, "how the scene is read", ReaderConfig)
    add_config_arguments(parser, "how it is split into windows", WindowConfig)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.correction.annotations import read_annotations
    from gmb.correction.corrector import FewShotCorrector
    from gmb.geo.scene import Scene
    from gmb.geo.vector_io import list_vector_files
    from gmb.models.checkpoint.serialization import write_checkpoint
    from gmb.models.loading import load_model

    output = parse_path(options.output)
    points = parse_path(options.points)
    with Scene(options.scene, ReaderConfig.from_matching_fields(vars(options))) as scene:
        inputs = [*scene.source_files, *list_vector_files(points), *list_model_files(options.model)]
        with reserve_outputs([output], inputs, overwrite=options.overwrite):
            check_checkpoint_suffix(output)
            model = load_model(options.model, progress)
            annotations = read_annotations(points, scene, model.card.classes)
            corrector = FewShotCorrector(model, scene, WindowConfig.from_matching_fields(vars(options)), progress)
            corrected_model = corrector.build_corrected_model(annotations, progress)
            write_checkpoint(corrected_model, output)
    print_result(f"{output}: {corrected_model.card.display_name}")
