"""`gmb compare`: evaluate two models on the same labeled images."""

import logging
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from gmb.cli.commands.evaluate import add_evaluation_arguments, list_input_files, open_evaluation_dataset
from gmb.cli.options import add_json_file_argument, add_model_list_arguments, get_models_by_name, reserve_json_output
from gmb.config import DeviceConfig, WindowConfig
from gmb.errors import ConfigError, OutputError, Parameter
from gmb.progress import ProgressCallback
from gmb.storage.paths import parse_path
from gmb.storage.temporary import create_temporary_directory

if TYPE_CHECKING:
    from gmb.datasets.dataset import SegmentationDataset

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_list_arguments(parser)
    merge_help = "how different classes match, such as 'tree=green space,low vegetation=green space'"
    parser.add_argument("--merge", default="", metavar="CLASS=CLASS,...", help=merge_help)
    parser.add_argument(
        "--maps", type=parse_path, metavar="DIR", help="directory in which predicted maps are stored and reused"
    )
    add_json_file_argument(parser)
    add_evaluation_arguments(parser)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.class_mapping import parse_merges
    from gmb.evaluation.comparison import compare_models
    from gmb.evaluation.tables import build_metrics_table
    from gmb.inference.backends.base import open_backend

    values = vars(options)
    model_specs = get_models_by_name(options)
    merges = parse_merges(options.merge)
    if len(model_specs) != 2:
        raise ConfigError(t"Give {Parameter('model')} twice, or omit it to compare the bundled pair.")
    progress("Loading the models", 0, 0)
    backends = {
        name: open_backend(model, DeviceConfig.from_matching_fields(values), progress)
        for name, model in model_specs.items()
    }
    dataset = open_evaluation_dataset(options, next(iter(backends.values())).card.classes, progress)
    if options.maps:
        _check_maps_directory(options.maps, dataset)
    with (
        reserve_json_output(options, list_input_files(dataset, model_specs.values())) as write_output,
        nullcontext(options.maps) if options.maps else create_temporary_directory() as maps_directory,
    ):
        comparison = compare_models(
            dataset,
            options.split,
            backends,
            Path(maps_directory),
            WindowConfig.from_matching_fields(values),
            merges,
            progress,
        )
        model_lines = "\n".join(f"{model.name}: {model.model_name}" for model in comparison.models)
        write_output(
            comparison.model_dump(),
            "\n\n".join([model_lines, build_metrics_table(comparison).to_text(), comparison.summary]),
        )
    for caveat in comparison.caveats:
        logger.info(caveat)


def _check_maps_directory(directory: Path, dataset: SegmentationDataset) -> None:
    """Raise if `directory` is inside the dataset's input directories, where maps would be read as inputs."""
    if directory.exists() and not directory.is_dir():
        raise OutputError(t"{Parameter('maps')} expects a directory, but {directory} is a file.")
    paths = (
        path
        for sample_paths in dataset.layout.sample_paths
        for path in (sample_paths.image_path, sample_paths.label_path, sample_paths.ndvi_path)
        if path
    )
    input_directories = {parent.resolve() for parent in {path.parent for path in paths} - {dataset.root}}
    if input_directories & {directory.resolve(), *directory.resolve().parents}:
        raise OutputError(
            t"{Parameter('maps', directory)} is among the images or labels of the dataset. Choose another directory."
        )
