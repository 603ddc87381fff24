"""Real servers on loopback: Dask, HTTP and S3."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.factories import wait_until

_HTTP_SERVER_SCRIPT = """
import sys, uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
uvicorn.run(Starlette(routes=[Mount("/", StaticFiles(directory=sys.argv[1]))]), port={}, log_level="critical")
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_python_process(*arguments, **environment):
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_server(*arguments):
    """Run a Python server and yield its port, which replaces `{}` in `arguments`."""
    port = find_free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with run_python_process(*(str(argument).replace("{}", str(port)) for argument in arguments)):
        wait_until(is_listening)
        yield port


def serve_http(directory):
    """Serve `directory` over HTTP with range requests, which GDAL requires."""
    return start_server("-c", _HTTP_SERVER_SCRIPT, directory)


def serve_s3():
    return start_server("-m", "moto.server", "--host=127.0.0.1", "--port={}")


def serve_with_faults(directory):
    """Serve `directory` over HTTP with the injected faults of its `faults.json`. See `faulty_server.py`."""
    return start_server(Path(__file__).with_name("faulty_server.py"), directory, "{}")
