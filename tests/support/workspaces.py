"""Workspaces whose jobs really run."""

from contextlib import contextmanager

from gmb.training.config import make_training_config, parse_overrides
from gmb.training.run_directory import RunConfig
from gmb.workspace import run_service
from gmb.workspace.workspace import Workspace
from tests.support.factories import TINY_TRAINING_OPTIONS, wait_until


@contextmanager
def open_workspace(directory):
    """Yield a workspace, and stop its jobs afterwards."""
    workspace = Workspace.from_directory(directory)
    try:
        yield workspace
    finally:
        for job in workspace.queue.get_active_jobs().values():
            job.request_stop()
        wait_until(lambda: not workspace.queue.get_active_jobs())


def launch_tiny_run(workspace, dataset, name, **overrides):
    tiny_overrides = parse_overrides(option.removeprefix("--set=") for option in TINY_TRAINING_OPTIONS)
    recipe = make_training_config("quick", tiny_overrides | overrides)
    return run_service.launch_run(workspace, RunConfig(dataset=str(dataset), recipe=recipe), name)
