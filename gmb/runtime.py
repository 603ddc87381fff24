"""Configure and start gmb's Python processes."""

import gc
import subprocess
import sys

from gmb.errors import GmbError


def configure_gc() -> None:
    """Collect garbage less often, which cuts a third from the import time of torch and transformers.

    Only entry points call this. The library leaves its caller's collector unchanged.
    """
    gc.set_threshold(20_000)


def build_module_command(module_name: str, *arguments: object) -> list[str]:
    """Return the command that runs a module as a script, without the working directory on `sys.path`."""
    return [sys.executable, "-P", "-m", module_name, *map(str, arguments)]


def run_in_subprocess(module_name: str, *arguments: object, error_type: type[GmbError], description: str) -> str:
    """Run a module as a script in a new interpreter, and return its standard output.

    Raises:
        GmbError: An `error_type` that starts with "`description` failed", if the exit status is not 0.
    """
    command = build_module_command(module_name, *arguments)
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode < 0:
        raise error_type(f"{description} failed: signal {-process.returncode} killed it. It may be out of memory.")
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise error_type(f"{description} failed: {last_line[-300:]}")
    return process.stdout
