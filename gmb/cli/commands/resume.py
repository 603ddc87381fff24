"""`gmb resume`: resume an unfinished run or study."""

from argparse import ArgumentParser, Namespace

from gmb.cli.commands.ablate import execute_study
from gmb.cli.commands.train import print_run_summary, print_summary_on_interrupt
from gmb.cli.options import add_scheduler_argument
from gmb.cluster import open_cluster
from gmb.errors import RunError
from gmb.experiments.study import Study
from gmb.progress import ProgressCallback
from gmb.storage.paths import parse_path
from gmb.training.run_directory import RunDirectory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=parse_path, metavar="RUN", help="the directory of a run or a study")
    add_scheduler_argument(parser)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    if (study := Study(options.directory)).config_path.exists():
        with open_cluster(options.scheduler, progress) as cluster:
            execute_study(study, progress, cluster)
        return
    if options.scheduler:
        raise RunError(
            f"--scheduler distributes a study's runs, and {options.directory} is no study. For one run use torchrun."
        )
    run = RunDirectory(options.directory)
    run.read_config()  # report an invalid directory before importing torch
    from gmb.training.launch import resume_training

    with print_summary_on_interrupt(run):
        print_run_summary(run, resume_training(run, progress))
