"""Open, configure and preview the scenes of a workspace."""

import weakref
from contextlib import suppress

from PIL import Image

from gmb.config import PredictionConfig, ReaderConfig
from gmb.errors import GmbError
from gmb.geo.bands import COMMON_BAND_ORDERS
from gmb.geo.scene import Scene
from gmb.rendering.layers import SceneLayer
from gmb.rendering.tiles import Layer, render_thumbnail
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.signatures import get_scene_signature
from gmb.workspace.workspace import Workspace

_MAX_OPEN_SCENES = 16
_MAX_THUMBNAILS = 256


class _SceneOwner:
    """A cache value that closes its scene's files on eviction, even if a map layer still refers to the scene."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        weakref.finalize(self, scene.close)


def open_scene(workspace: Workspace, entry: CatalogEntry) -> Scene:
    """Return an entry's scene, which the workspace keeps open until a source file, a sidecar or a setting changes."""

    def create_owner() -> _SceneOwner:
        scene = Scene(entry.source_paths, entry.reader_config)
        scene.describe_reader()  # raises now if the pixels cannot be interpreted
        return _SceneOwner(scene)

    key = (get_scene_signature(entry.source_paths), entry.reader_config.model_dump_json())
    return workspace.resources.get_or_create("scene", key, create_owner, max_size=_MAX_OPEN_SCENES).scene


def close_scenes(workspace: Workspace) -> None:
    workspace.resources.clear_values("scene")


def build_scene_layer(scene: Scene, overview: Scene | None, *, show_ndvi: bool = False) -> Layer:
    """Build the map layer of a scene's RGB or NDVI."""
    return SceneLayer(scene, overview, show_ndvi=show_ndvi)


def render_scene_thumbnail(workspace: Workspace, entry: CatalogEntry) -> Image.Image:
    layer = SceneLayer(open_scene(workspace, entry))
    return workspace.resources.get_or_create(
        "thumbnail", layer.cache_key, lambda: render_thumbnail(layer), max_size=_MAX_THUMBNAILS
    )


def render_band_order_previews(entry: CatalogEntry) -> dict[str, Image.Image]:
    """Return a thumbnail for each common band order that fits the scene."""
    previews = {}
    for band_order in COMMON_BAND_ORDERS:
        with suppress(GmbError), Scene(entry.source_paths, ReaderConfig(bands=band_order)) as scene:
            previews[band_order] = render_thumbnail(SceneLayer(scene))
    return previews


def update_scene_config(entry: CatalogEntry, **changes: object) -> None:
    """Validate and store changes to the `PredictionConfig` of a scene."""
    entry.update_manifest(settings=PredictionConfig.validate_values(entry.manifest.settings.get_overrides() | changes))


def set_band_order(entry: CatalogEntry, band_order: str) -> None:
    """Store `band_order`, or raise if the scene does not open with it."""
    Scene(entry.source_paths, ReaderConfig(bands=band_order)).close()
    update_scene_config(entry, bands=band_order)
