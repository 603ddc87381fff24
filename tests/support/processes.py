"""Find and pause the processes that a test has started."""

from contextlib import suppress

import psutil

_PAUSING_SCRIPT = """
import pathlib, sys, time
from gmb.cli.main import main
from gmb.training.trainer import Trainer

train_step = Trainer.train_step

def pause_or_train(trainer, step, batch):
    if step == {step}:
        pathlib.Path({marker!r}).touch()
        time.sleep(600)
    return train_step(trainer, step, batch)

Trainer.train_step = pause_or_train
sys.exit(main())
"""


def find_descendant_process(argument):
    """Return a process started by this one, directly or not, that has `argument` on its command line, or None."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if str(argument) in process.cmdline():
                return process
    return None


def write_pausing_script(marker_path, step):
    """Write a stand-in for `gmb` that creates `marker_path` after `step` training steps, and blocks until killed."""
    script_path = marker_path.with_suffix(".py")
    script_path.write_text(_PAUSING_SCRIPT.format(step=step, marker=str(marker_path)))
    return script_path
