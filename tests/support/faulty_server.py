"""An HTTP server on loopback that fails on request. It runs in its own process, as GDAL can hold the GIL."""

import json
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class FaultyHandler(BaseHTTPRequestHandler):
    """Serves ranges of the files in a directory.

    `faults.json` there maps a file name to a fault and the first byte offset that has it. A fault is an HTTP status,
    "drop" to close the connection within the body, or "stall" to send nothing.
    """

    def do_GET(self):
        directory = Path(sys.argv[1])
        path = directory / urlsplit(self.path).path.lstrip("/")
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        content = path.read_bytes() if path.is_file() else b""
        start = int(byte_range[1]) if byte_range else 0
        body = content[start : int(byte_range[2]) + 1] if byte_range else content
        fault, first_offset = json.loads((directory / "faults.json").read_text()).get(path.name, (None, 0))
        if start < first_offset:
            fault = None
        if fault == "stall":
            time.sleep(60)
            return
        if fault not in (None, "drop") or not path.is_file():
            self.send_error(fault or 404)
            return
        self.send_response(206 if byte_range else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(body)))
        if byte_range:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 8] if fault == "drop" else body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


class QuietServer(ThreadingHTTPServer):
    def handle_error(self, *arguments):
        """GDAL closes a connection without reading an error page."""


if __name__ == "__main__":
    QuietServer(("127.0.0.1", int(sys.argv[2])), FaultyHandler).serve_forever()
