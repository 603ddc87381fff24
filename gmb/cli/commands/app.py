"""`gmb app`: run the dashboard server."""

import os
import signal
import subprocess
from argparse import ArgumentParser, Namespace

from gmb.errors import GmbError
from gmb.progress import ProgressCallback
from gmb.runtime import build_module_command
from gmb.storage.paths import RESOURCE_DIRECTORY


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, metavar="N", help="default: 8501, or any free port if that is in use")
    parser.add_argument("--workspace", metavar="DIR", help="where scenes, maps and runs are stored")
    parser.add_argument("--no-browser", action="store_true", help="only print the URL")


def run_command(options: Namespace, progress: ProgressCallback) -> None:
    from gmb.workspace.workspace import Workspace

    workspace = Workspace.from_directory(options.workspace)
    command = build_module_command("dashboard.server.main", workspace.root)
    if options.port is not None:
        command.append(f"--port={options.port}")
    if options.no_browser:
        command.append("--no-browser")
    python_path = os.pathsep.join(filter(None, (str(RESOURCE_DIRECTORY), os.environ.get("PYTHONPATH"))))
    # The server exits when its standard input closes, so it cannot outlive this process.
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": python_path}, stdin=subprocess.PIPE) as server:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: server.stdin and server.stdin.close())
        if (exit_code := server.wait()) < 0:
            raise GmbError(
                f"The dashboard was terminated by {signal.Signals(-exit_code).name}. Background jobs continue."
            )
        raise SystemExit(exit_code)
