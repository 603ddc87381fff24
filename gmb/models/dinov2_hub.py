"""Fetch the DINOv2 weights from a pinned download or a local directory. Does not import torch."""

import io
import os
from pathlib import Path
from typing import Any

from gmb.errors import ModelError
from gmb.models.hub import DINOV2_ENV_VAR, convert_hub_errors, get_cached_file_digest
from gmb.models.metadata import ModelCard
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import get_file_signature
from gmb.storage.paths import expand_user

DINOV2_REPO_ID = "facebook/dinov2-small"
DINOV2_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
DINOV2_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
_WEIGHTS_FILENAME = "model.safetensors"


def prefetch_encoder(card: ModelCard, progress: ProgressCallback) -> None:
    """Fetch the frozen encoder, if `card` has one, so that a download reports progress and fails early."""
    if card.architecture.family_spec.has_frozen_encoder:
        fetch_dinov2_weights(progress)


def fetch_dinov2_weights(progress: ProgressCallback = ignore_progress) -> Path:
    """Return the path of the weights after verifying their checksum: other weights would silently give wrong maps."""
    directory = os.environ.get(DINOV2_ENV_VAR)
    path = expand_user(directory) / _WEIGHTS_FILENAME if directory else _download_weights(progress)
    if not path.is_file():
        raise ModelError(
            f"{DINOV2_ENV_VAR} is {directory}, which has no {_WEIGHTS_FILENAME}. Copy it there from {DINOV2_REPO_ID}."
        )
    if get_cached_file_digest(get_file_signature(path)) != DINOV2_SHA256:
        raise ModelError(
            f"{path} is not the {_WEIGHTS_FILENAME} of {DINOV2_REPO_ID}, or is corrupt. Delete it, and download again."
        )
    return path


def _download_weights(progress: ProgressCallback) -> Path:
    from tqdm import tqdm

    class ProgressBar(tqdm):
        def __init__(self, **options: Any) -> None:
            options["file"] = io.StringIO()
            super().__init__(**options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(f"Downloading {DINOV2_REPO_ID}, once", int(self.n), int(self.total or 0))

    remedy = f"To work offline, set {DINOV2_ENV_VAR} to a directory that contains its {_WEIGHTS_FILENAME}."
    with convert_hub_errors(f"This model needs the encoder {DINOV2_REPO_ID}", remedy):
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(DINOV2_REPO_ID, _WEIGHTS_FILENAME, revision=DINOV2_REVISION, tqdm_class=ProgressBar)
        )
