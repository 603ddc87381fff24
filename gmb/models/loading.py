"""Load a model from any supported source and format."""

from pathlib import Path

from pydantic import ValidationError

from gmb.errors import ModelError, format_validation_error
from gmb.models.checkpoint.serialization import load_checkpoint
from gmb.models.converters.huggingface import load_huggingface_model
from gmb.models.converters.mmseg import load_mmseg_checkpoint
from gmb.models.dinov2_hub import prefetch_encoder
from gmb.models.hub import DEFAULT_MODEL, locate_model
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.paths import StrPath


def load_model(model: StrPath = DEFAULT_MODEL, progress: ProgressCallback = ignore_progress) -> SegmentationModel:
    """Load a model in eval mode.

    Args:
        model: A bundled model's name, a checkpoint, a run directory, a `transformers` directory or `hf://OWNER/NAME`.
        progress: Receives the progress of a DINOv2 download.
    """
    loaded = read_model(locate_model(model))
    prefetch_encoder(loaded.card, progress)
    return loaded


def read_model(path: Path) -> SegmentationModel:
    """Read the model at the local `path`, without any download."""
    try:
        if path.is_dir():
            return load_huggingface_model(path)
        with path.open("rb") as file:
            # Safetensors begins with an eight-byte length and JSON. Stored checkpoints can have any extension.
            is_safetensors = file.read(9)[8:] == b"{" or path.suffix.lower() == ".safetensors"
        return load_checkpoint(path) if is_safetensors else load_mmseg_checkpoint(path)
    except ValidationError as error:
        raise ModelError(f"{path} describes no model that gmb can build: {format_validation_error(error)}.") from error
