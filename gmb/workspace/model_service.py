"""Open the models of a workspace, and preview them on the sample scene."""

from contextlib import suppress
from pathlib import Path

from PIL import Image

from gmb.config import DeviceConfig, WindowConfig
from gmb.geo.scene import Scene
from gmb.inference.backends.base import InferenceBackend, open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.checkpoint.header import read_model_card
from gmb.models.dinov2_hub import prefetch_encoder
from gmb.models.hub import BUNDLED_MODEL_PAIR, compute_model_digest
from gmb.models.metadata import ModelCard
from gmb.progress import ProgressCallback, ignore_progress
from gmb.rendering.previews import render_class_overlay, save_image
from gmb.storage.disk_cache import DiskCache, get_cache_directory
from gmb.storage.hashing import compute_short_digest, get_file_signature
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.scene_service import open_scene
from gmb.workspace.workspace import SAMPLE_SCENE_PATH, Workspace

_MAX_OPEN_BACKENDS = 3
_MAX_PREVIEW_BYTES = 2**26


def read_entry_card(model_entry: CatalogEntry) -> ModelCard:
    """Read the model card from the header of an entry's checkpoint."""
    return read_model_card(model_entry.source_paths[0])


def open_model_backend(
    workspace: Workspace,
    model_entry: CatalogEntry,
    device_config: DeviceConfig,
    progress: ProgressCallback = ignore_progress,
) -> InferenceBackend:
    """Return a model's inference backend, which the workspace keeps open. The first call may export the model."""
    checkpoint_path = model_entry.source_paths[0]
    prefetch_encoder(read_model_card(checkpoint_path), progress)
    device_config = DeviceConfig.from_matching_fields(device_config.get_overrides())  # drops a subclass's fields
    key = (compute_model_digest(checkpoint_path), device_config.model_dump_json())
    return workspace.resources.get_or_create(
        "backend", key, lambda: open_backend(checkpoint_path, device_config), max_size=_MAX_OPEN_BACKENDS
    )


def open_prediction_store(
    workspace: Workspace,
    scene_entry: CatalogEntry,
    model_entry: CatalogEntry,
    progress: ProgressCallback = ignore_progress,
) -> PredictionStore:
    """Open the predictions of a model on a scene, and compile the model for the scene's window shape."""
    config = scene_entry.manifest.settings
    predictor = SlidingWindowPredictor(
        open_scene(workspace, scene_entry),
        open_model_backend(workspace, model_entry, config, progress),
        WindowConfig.from_matching_fields(config.get_overrides()),
    )
    predictor.create_session()
    return PredictionStore(scene_entry, model_entry, predictor, workspace.queue)


def find_sample_preview(model_entry: CatalogEntry) -> Path | None:
    """Return the cached JPEG of a model's prediction on the sample scene, or None if it is missing or truncated."""
    path = _get_preview_path(model_entry)
    with suppress(OSError), Image.open(path) as image:
        image.load()
        return path
    return None


def is_quick_to_preview(model_entry: CatalogEntry) -> bool:
    """Return whether the model is small and needs no download."""
    return model_entry.id in BUNDLED_MODEL_PAIR


def create_sample_preview(
    workspace: Workspace, model_entry: CatalogEntry, progress: ProgressCallback = ignore_progress
) -> Path:
    """Predict the sample scene, cache the result as a JPEG, and return its path."""
    path = _get_preview_path(model_entry)
    backend = open_model_backend(workspace, model_entry, DeviceConfig(), progress)
    with Scene(SAMPLE_SCENE_PATH) as scene:
        save_image(render_class_overlay(SlidingWindowPredictor(scene, backend, WindowConfig(resample=False))), path)
    _get_preview_cache().evict_entries(protected_path=path)
    return path


def _get_preview_cache() -> DiskCache:
    return DiskCache(get_cache_directory() / "previews", _MAX_PREVIEW_BYTES)


def _get_preview_path(model_entry: CatalogEntry) -> Path:
    checkpoint_key = compute_short_digest(get_file_signature(model_entry.source_paths[0]))
    return _get_preview_cache().get_path(f"{checkpoint_key}.jpg")
