"""`gmb ablate`: train the variants of a study over several seeds, and compare them."""

import logging
from argparse import ArgumentParser, Namespace

from gmb.cli.commands.train import add_training_arguments, parse_run_config, print_resume_command
from gmb.cli.console import print_result
from gmb.cli.options import add_overwrite_argument, add_scheduler_argument
from gmb.cluster import Cluster, open_cluster
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import RunError
from gmb.experiments.plans import PLAN_DESCRIPTIONS, StudyPlan, parse_grid
from gmb.experiments.results import build_results_table
from gmb.experiments.study import DEFAULT_SEED_COUNT, Study, StudyConfig, validate_study_prerequisites
from gmb.models.registry import get_architecture
from gmb.progress import ProgressCallback
from gmb.storage.paths import parse_path
from gmb.storage.process_state import ExecutionState
from gmb.training.preflight import open_training_dataset

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument("--out", required=True, type=parse_path, metavar="DIR", help="the output directory")
    parser.add_argument(
        "--plan", help=f"{', '.join(PLAN_DESCRIPTIONS)} (default, where there is no grid: paper, or twin for DINO)"
    )
    grid_help = "train every combination of these values; the first is the baseline"
    parser.add_argument("--grid", action="append", default=[], metavar="KEY=VALUE,VALUE", help=grid_help)
    parser.add_argument("--controls", action="store_true", help="add a frozen random bank, and the fusion layer alone")
    parser.add_argument(
        "--seeds", default=DEFAULT_SEED_COUNT, metavar="N", help="runs of each variant (default: %(default)s)"
    )
    add_scheduler_argument(parser)
    add_overwrite_argument(parser)


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    run_config = parse_run_config(options)
    study = Study(options.out)
    default_plan = "twin" if get_architecture(run_config.recipe.arch).family_spec.has_frozen_encoder else "paper"
    plan = StudyPlan(
        name=options.plan or (None if options.grid else default_plan),
        grid=parse_grid(options.grid),
        controls=options.controls,
    )
    study_config = StudyConfig.from_plan(run_config, plan, options.seeds)
    with open_cluster(options.scheduler, progress) as cluster:
        dataset = open_training_dataset(run_config, progress)  # report invalid data before writing anything
        if options.overwrite and study.config_path.exists():
            validate_study_prerequisites(study_config, dataset, progress, is_local=cluster is None)
        study.check_directory_available()
        with study.acquire_lock():
            study.initialize_directory(study_config, overwrite=options.overwrite, dataset_files=dataset.source_files)
            execute_study(study, progress, cluster, dataset)


def execute_study(
    study: Study, progress: ProgressCallback, cluster: Cluster | None, dataset: SegmentationDataset | None = None
) -> None:
    try:
        study.execute_runs(progress, dataset, cluster)
    except KeyboardInterrupt, SystemExit:
        print_resume_command(study.directory)
        raise
    print_result(build_results_table(study.compute_results()).to_text())
    logger.info(f"The table is in {study.results_path}.")
    states = study.list_run_states()
    if failed_count := states.count(ExecutionState.FAILED):
        raise RunError(f"{failed_count} of {len(states)} runs failed. See the note column.")
