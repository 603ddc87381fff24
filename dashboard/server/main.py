"""Serve the dashboard on the loopback interface. `gmb app` runs this module."""

import argparse
import os
import socket
import sys
import threading
import time
import tomllib
import webbrowser
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import streamlit as st
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from streamlit.web.bootstrap import load_config_options

from dashboard.components.messages import show_user_error
from dashboard.server.auth import AccessTokens, AuthMiddleware
from dashboard.server.preload import preload_modules
from dashboard.server.routes import ROUTES
from gmb.geo.gdal_environment import ignore_missing_georeference, limit_block_cache
from gmb.runtime import configure_gc
from gmb.storage.paths import RESOURCE_DIRECTORY

_DEFAULT_PORT = 8501
_BLOCK_CACHE_BYTES = 2**28


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workspace")
    parser.add_argument("--port", type=int)
    parser.add_argument("--no-browser", action="store_true")
    options = parser.parse_args()
    os.environ["GMB_WORKSPACE"] = options.workspace
    configure_gc()
    listener = _create_listener(options.port)
    port = listener.getsockname()[1]
    access_tokens = AccessTokens()
    # Passed as options, which take precedence over the user's global Streamlit configuration.
    config_path = RESOURCE_DIRECTORY / ".streamlit" / "config.toml"
    streamlit_options = dict(_flatten_options(tomllib.loads(config_path.read_text("utf-8"))))
    load_config_options(streamlit_options | {"server_port": port})
    app = st.App(
        Path(__file__).parents[1] / "app.py",
        routes=ROUTES,
        on_script_error=show_user_error,
        middleware=[Middleware(AuthMiddleware, access_tokens=access_tokens), Middleware(_disable_compression)],
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))

    def supervise_server() -> None:
        while not server.started:
            time.sleep(0.02)
        print(f"http://127.0.0.1:{port}/?token={access_tokens.session_token}", flush=True)
        if not options.no_browser:
            browser_url = f"http://127.0.0.1:{port}/?token={access_tokens.single_use_token}"
            threading.Thread(target=webbrowser.open, args=[browser_url], daemon=True).start()
        threading.Thread(target=preload_modules, daemon=True).start()
        os.read(sys.stdin.fileno(), 1)  # returns when the parent process closes the pipe
        server.should_exit = True

    threading.Thread(target=supervise_server, daemon=True).start()
    try:
        # rasterio suppresses this warning internally, but not safely across threads.
        with limit_block_cache(_BLOCK_CACHE_BYTES), ignore_missing_georeference():
            server.run([listener])
    finally:
        os._exit(0 if server.started else 1)  # a running prediction must not keep the process alive


def _flatten_options(section: dict[str, Any], *path: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten_options(value, *path, key)
        else:
            yield "_".join((*path, key)), value


def _disable_compression(app: ASGIApp) -> ASGIApp:
    """Wrap `app` to disable gzip, which costs more time than it saves on loopback."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            del MutableHeaders(scope=scope)["accept-encoding"]
        await app(scope, receive, send)

    return handle_request


def _create_listener(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _create_listener(0)
        raise SystemExit(f"gmb: Port {port} cannot be used ({error}). Choose another with --port.") from error


if __name__ == "__main__":
    main()
