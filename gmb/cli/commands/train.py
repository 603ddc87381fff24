"""`gmb train`: train a model on a labelled dataset."""

import logging
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gmb.cli.console import print_result
from gmb.cli.options import add_config_arguments, add_dataset_arguments, add_overwrite_argument
from gmb.config import ReaderConfig
from gmb.jobs.queue import format_command_line
from gmb.progress import ProgressCallback
from gmb.storage.hashing import get_file_signature
from gmb.storage.paths import parse_path
from gmb.storage.process_state import ExecutionState
from gmb.training.config import TrainingConfig, make_training_config, parse_overrides
from gmb.training.presets import RECIPE_NAMES
from gmb.training.run_directory import RunConfig, RunDirectory, RunStatus

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument("--out", required=True, type=parse_path, metavar="RUN", help="the output directory of the run")
    parser.add_argument("--seed", metavar="N", help=TrainingConfig.model_fields["seed"].description)
    add_overwrite_argument(parser)


def add_training_arguments(parser: ArgumentParser) -> None:
    add_dataset_arguments(parser)
    parser.add_argument("--arch", metavar="A", help="such as gmbformer-b4 or segformer-b0 (default: gmbformer-b0)")
    parser.add_argument("--recipe", default="quick", metavar="R", help=f"{', '.join(RECIPE_NAMES)} (default: quick)")
    parser.add_argument("--steps", metavar="N", help=TrainingConfig.model_fields["steps"].description)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change any setting below")
    add_config_arguments(parser, "how the images are read", ReaderConfig)
    parser.formatter_class = RawDescriptionHelpFormatter
    lines = (f"  {name:18}{field.description}" for name, field in TrainingConfig.model_fields.items())
    parser.epilog = "\n".join(["settings:", *lines]).replace("%", "%%")


def parse_run_config(options: Namespace) -> RunConfig:
    flags = [f"{key}={value}" for key in ("arch", "steps", "seed") if (value := vars(options).get(key)) is not None]
    overrides = parse_overrides([*flags, *options.set])
    return RunConfig(
        dataset=str(parse_path(options.dataset)),
        labels=options.labels,
        reading=ReaderConfig.from_matching_fields(vars(options)),
        recipe_name=options.recipe,
        recipe=make_training_config(options.recipe, overrides),
        explicit_keys=tuple(overrides),
    )


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    run_config = parse_run_config(options)
    run_config.recipe.check_has_memory()
    from gmb.training.launch import run_training

    with print_summary_on_interrupt(RunDirectory(options.out)):
        print_run_summary(
            RunDirectory(options.out),
            run_training(run_config, options.out, overwrite=options.overwrite, progress=progress),
        )


@contextmanager
def print_summary_on_interrupt(run: RunDirectory) -> Iterator[None]:
    """Print the outcome of a run that a signal stopped, before the signal's exception ends the command."""
    previous_signature = _get_status_signature(run)
    try:
        yield
    except KeyboardInterrupt, SystemExit:
        if _get_status_signature(run) != previous_signature:  # else the status is that of an earlier run
            print_run_summary(run, run.get_status())
        raise


def _get_status_signature(run: RunDirectory) -> object:
    return get_file_signature(run.status_path) if run.status_path.exists() else None


def print_resume_command(directory: Path) -> None:
    logger.info(f"Continue with: {format_command_line(['resume', directory])}")


def print_run_summary(run: RunDirectory, status: RunStatus) -> None:
    if status.best:
        print_result(
            f"{run.best_checkpoint_path}: {status.model}, {status.best.miou:.2f} mIoU on val at step {status.best_step}"
        )
    if status.state in (ExecutionState.STOPPED, ExecutionState.INTERRUPTED):
        print_resume_command(run.path)
