"""The entry point of a background job's process. It runs any `gmb` command, and writes the progress to a file."""

import sys
from pathlib import Path

from gmb.cli.console import open_console
from gmb.cli.main import dispatch_command
from gmb.jobs.execution import execute_job
from gmb.jobs.queue import Job
from gmb.runtime import configure_gc

if __name__ == "__main__":
    configure_gc()
    with open_console():
        execute_job(Job(Path(sys.argv[1])), dispatch_command)
