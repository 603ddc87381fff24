"""A Dask cluster of real processes on the loopback interface."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Client


class LocalCluster:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._directory = Path(stack.enter_context(TemporaryDirectory()))
        scheduler_file = self._directory / "scheduler.json"
        self.scheduler_process = self._start_process("scheduler", "--port=0", f"--scheduler-file={scheduler_file}")
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            time.sleep(0.05)
        self.scheduler_url: str = json.loads(scheduler_file.read_text())["address"]

    def add_worker(self, *options: str, **environment: str) -> subprocess.Popen[bytes]:
        """Start a single-threaded worker, and return its process once it has joined."""
        with Client(self.scheduler_url, set_as_default=False) as client:
            previous_workers = set(client.nthreads())
            worker = self._start_process(
                "worker", self.scheduler_url, "--nthreads=1", "--no-nanny", *options, **environment
            )
            while not set(client.nthreads()) - previous_workers:
                time.sleep(0.05)
        return worker

    def _start_process(self, role: str, *options: str, **environment: str) -> subprocess.Popen[bytes]:
        loopback_options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        default_environment = {"DASK_LOGGING__DISTRIBUTED": "error", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "dask", role, *options, *loopback_options]
        process = subprocess.Popen(command, cwd=self._directory, env=os.environ | default_environment | environment)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextmanager
def start_local_cluster() -> Iterator[LocalCluster]:
    with ExitStack() as stack:
        yield LocalCluster(stack)
