"""`gmb evaluate`: compute a model's metrics on a labeled dataset."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_dataset_arguments, add_model_argument
from gmb.config import DeviceConfig, ReaderConfig, WindowConfig
from gmb.models.hub import list_model_files
from gmb.progress import ProgressCallback

if TYPE_CHECKING:
    from gmb.datasets.dataset import SegmentationDataset
    from gmb.models.metadata import ModelCard

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_argument(parser)
    add_evaluation_arguments(parser)


def add_evaluation_arguments(parser: ArgumentParser, *device_fields: str) -> None:
    """Add the options that evaluation commands share. `device_fields` restricts the `DeviceConfig` options."""
    add_dataset_arguments(parser)
    parser.add_argument("--split", default="val", metavar="S", help="train, val, test or all (default: val)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_config_arguments(parser, "how the images are read", ReaderConfig)
    add_config_arguments(parser, "how they are split into windows", WindowConfig)
    add_config_arguments(parser, "how the model runs", DeviceConfig, *device_fields)


def open_evaluation_dataset(
    options: Namespace, class_names: Sequence[str], progress: ProgressCallback
) -> SegmentationDataset:
    """Open the dataset for a model with `class_names`, and log the size of the selected split."""
    from gmb.datasets.dataset import SegmentationDataset

    dataset = SegmentationDataset(
        options.dataset,
        options.labels,
        ReaderConfig.from_matching_fields(vars(options)),
        expected_classes=class_names,
        progress=progress,
    )
    logger.info(dataset.describe_split(options.split))
    return dataset


def report_data_leakage(options: Namespace, dataset: SegmentationDataset, card: ModelCard) -> None:
    """Log the overlap between splits, and the images that the model was trained or validated on."""
    from gmb.datasets.leakage import describe_split_leakage
    from gmb.evaluation.comparability import describe_data_leakage

    warnings = describe_split_leakage(dataset, options.split)
    warnings += describe_data_leakage("The model", card, dataset.get_split(options.split))
    for warning in warnings:
        logger.info(warning)


def list_input_files(dataset: SegmentationDataset, models: Iterable[str]) -> Iterator[Path]:
    """Yield the files of the dataset and the models. This is lazy, because listing opens every raster."""
    yield from dataset.source_files
    for model in models:
        yield from list_model_files(model)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.evaluation.evaluate import evaluate_model
    from gmb.evaluation.tables import build_class_table
    from gmb.inference.backends.base import open_backend

    values = vars(options)
    backend = open_backend(options.model, DeviceConfig.from_matching_fields(values), progress)
    dataset = open_evaluation_dataset(options, backend.card.classes, progress)
    report_data_leakage(options, dataset, backend.card)
    result = evaluate_model(dataset, backend, options.split, WindowConfig.from_matching_fields(values), progress)
    if options.json:
        print_result(json.dumps(result.model_dump(), indent=2))
        return
    print_result(f"{result.model_name} on {result.split}: {result.miou:.2f} mIoU, {result.overall_accuracy:.2f} aAcc")
    print_result(build_class_table(result).to_text())
