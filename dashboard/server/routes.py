"""Routes for tiles, downloads and static files. A URL contains a key that a page registered, never a path."""

import threading
from pathlib import Path

from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from gmb.errors import GmbError
from gmb.rendering.tiles import MAX_ZOOM, Layer, render_tile
from gmb.storage.hashing import compute_short_digest

STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
# At most 1,024 layers. A layer that holds pixels or shapes in memory is weighted by their size.
_layers: LRUCache[str, Layer] = LRUCache(2**28, lambda layer: min(2**25, 2**18 + getattr(layer, "nbytes", 0)))
_downloads: LRUCache[str, tuple[Path, str]] = LRUCache(1024)
_lock = threading.Lock()


def create_tile_url(layer: Layer) -> str:
    """Register `layer`, and return its XYZ URL template."""
    with _lock:
        _layers[layer.cache_key] = layer
    return f"/gmb/tiles/{layer.cache_key}/{{z}}/{{x}}/{{y}}"


def create_download_url(path: Path, filename: str) -> str:
    """Register `path`, and return a URL that streams it from disk as `filename`."""
    key = compute_short_digest(str(path), filename)
    with _lock:
        _downloads[key] = path, filename
    return f"/gmb/downloads/{key}"


def _serve_tile(request: Request) -> Response:
    key, zoom, x, y = request.path_params.values()
    with _lock:
        layer = _layers.get(key)
    if layer is None or zoom > MAX_ZOOM or max(x, y) >= 2**zoom:
        return PlainTextResponse("Tile not found.", 404)
    try:
        content, media_type = render_tile(layer, zoom, x, y)
    except GmbError as error:
        return PlainTextResponse(str(error), 422)
    return Response(content, media_type=media_type, headers={"cache-control": "private, max-age=86400, immutable"})


def _serve_download(request: Request) -> Response:
    with _lock:
        path, filename = _downloads.get(request.path_params["key"], (None, ""))
    if path is None or not path.is_file():
        return PlainTextResponse("File not found.", 404)
    return FileResponse(path, filename=filename)


ROUTES = [
    Route("/gmb/tiles/{key}/{zoom:int}/{x:int}/{y:int}", _serve_tile),
    Route("/gmb/downloads/{key}", _serve_download),
    Mount("/gmb/static", StaticFiles(directory=STATIC_DIRECTORY)),
]
