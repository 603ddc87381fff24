"""The `gmb` command. A command's module is imported only when it runs, which keeps `gmb --help` fast."""

import argparse
import atexit
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import gmb
from gmb.cli.console import open_console
from gmb.errors import GmbError, format_error
from gmb.progress import ProgressCallback
from gmb.runtime import configure_gc

COMMAND_DESCRIPTIONS = {
    "app": "start the dashboard",
    "predict": "predict the class map of a scene, or of several as one mosaic",
    "area": "measure hectares per class and zone, and their change",
    "teach": "correct a model with labeled points or polygons, without training",
    "train": "train a model on a labeled dataset",
    "resume": "resume a run or a study",
    "evaluate": "evaluate a model on a labeled dataset",
    "compare": "evaluate two models, with a confidence interval for the difference",
    "cost": "measure the size, speed and memory of models on this machine",
    "memory": "diagnose a model's memory on a labeled dataset",
    "ablate": "train variants of a model over several seeds, and compare them",
    "overview": "write a downsampled copy of a scene, as gmb reads it",
}


class _StoreOnce(argparse.Action):
    """Replaces argparse's default action, which keeps the last of several values and drops the others."""

    value: object = None

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        if self.value not in (None, values):
            parser.error(f"{option} takes one value, and was given both {self.value} and {values}")
        self.value = values
        setattr(namespace, self.dest, values)


def run_program() -> None:
    """Run `main`, and exit without tearing the interpreter down, which takes two seconds once torch is loaded."""
    status = None

    @atexit.register  # first, so that it runs after the handlers of all libraries
    def exit_immediately() -> None:
        if status is not None:
            sys.stdout.flush()
            os._exit(status)

    status = main()
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    configure_gc()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows may not encode every character
    # By default SIGTERM skips `finally` blocks, which remove temporary files.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with open_console() as progress:
            dispatch_command(sys.argv[1:] if arguments is None else arguments, progress)
    except (GmbError, OSError) as error:
        print(f"gmb: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gmb: interrupted.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def dispatch_command(arguments: Sequence[str], progress: ProgressCallback) -> None:
    """Parse `arguments`, and run the command that they name."""
    options = build_parser(arguments[0] if arguments else "").parse_args(arguments)
    _import_command(arguments[0]).run_command(options, progress)


def build_parser(command_name: str) -> argparse.ArgumentParser:
    """Build the parser. Only the subcommand `command_name` gets its options."""
    parser = argparse.ArgumentParser("gmb", description=gmb.__doc__, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=f"gmb {gmb.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMAND_DESCRIPTIONS.items():
        command_parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == command_name:
            command_parser.register("action", None, _StoreOnce)
            _import_command(name).add_arguments(command_parser)
    return parser


def _import_command(name: str) -> ModuleType:
    return import_module(f"gmb.cli.commands.{name}")
