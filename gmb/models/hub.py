"""Resolve a model name to local files, downloading them if needed. Does not import torch."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from gmb.errors import ModelError, OutputError
from gmb.storage.hashing import compute_file_digest, compute_short_digest, get_file_signature
from gmb.storage.paths import RESOURCE_DIRECTORY, StrPath, expand_user, parse_path

DEFAULT_MODEL = "greenspace-gmbformer"
BUNDLED_MODEL_PAIR = (DEFAULT_MODEL, "greenspace-segformer")
HIGHEST_ACCURACY_MODEL = "greenspace-dino"
BEST_CHECKPOINT_FILENAME = "best.safetensors"
HUB_SCHEME = "hf://"
DINOV2_ENV_VAR = "GMB_DINOV2"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TRANSFORMERS_CONFIGS = ("config.json", "preprocessor_config.json")
_TRANSFORMERS_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def get_bundled_models() -> dict[str, Path]:
    """Return the checkpoint path of each bundled model, the default model first."""
    return {
        name: RESOURCE_DIRECTORY / "assets" / "models" / f"{name}.safetensors"
        for name in (*BUNDLED_MODEL_PAIR, HIGHEST_ACCURACY_MODEL)
    }


def locate_model(model: StrPath) -> Path:
    """Return the checkpoint file or `transformers` directory of a bundled name, a path, a run or `hf://OWNER/NAME`."""
    name = os.fspath(model)
    if isinstance(model, str) and name in get_bundled_models():
        return get_bundled_models()[name]
    if name.startswith(HUB_SCHEME):
        return _download_snapshot(name.removeprefix(HUB_SCHEME))
    path = expand_user(name)
    if path.name in _TRANSFORMERS_WEIGHTS and path.with_name("config.json").is_file():
        return path.parent
    if path.is_file() or (path / "config.json").is_file():
        return path
    if (path / BEST_CHECKPOINT_FILENAME).is_file():
        return path / BEST_CHECKPOINT_FILENAME
    if path.is_dir():
        raise ModelError(
            f"The directory {path} contains no model: it has neither {BEST_CHECKPOINT_FILENAME} nor config.json."
        )
    raise ModelError(
        f"There is no model {name}. Pass a checkpoint, a run directory, {HUB_SCHEME}OWNER/NAME for a model on "
        f"Hugging Face, or a bundled model: {', '.join(get_bundled_models())}."
    )


def resolve_existing_path(name: StrPath) -> str:
    """Return `name` as an absolute path if it exists, and unchanged otherwise."""
    path = parse_path(name)
    if name and name not in get_bundled_models() and path.exists():
        return str(path)
    return str(name)


def list_model_files(model: StrPath) -> list[Path]:
    """List every local file that loading `model` can read. Accepts what `locate_model` accepts."""
    files = _list_checkpoint_files(locate_model(model))
    if encoder_directory := os.environ.get(DINOV2_ENV_VAR):
        files.append(parse_path(encoder_directory) / "model.safetensors")
    return files


def compute_model_digest(path: Path) -> str:
    """Hash the content of the model's files, so that the digest changes when the model is retrained."""
    return compute_short_digest(
        *(get_cached_file_digest(get_file_signature(file)) for file in _list_checkpoint_files(path))
    )


def _list_checkpoint_files(path: Path) -> list[Path]:
    """List the existing files of a located model, without the DINOv2 encoder, whose checksum is fixed."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = [path / name for name in _TRANSFORMERS_CONFIGS + _TRANSFORMERS_WEIGHTS]
    for weights_name in _TRANSFORMERS_WEIGHTS:
        index_path = path / f"{weights_name}.index.json"
        if index_path.is_file():
            files += [index_path, *_list_shards(index_path)]
    return [file for file in files if file.is_file()]


def _list_shards(index_path: Path) -> list[Path]:
    try:
        weight_map = json.loads(index_path.read_bytes())["weight_map"]
        return sorted({index_path.parent / name for name in weight_map.values()})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{index_path} is truncated, or is not an index of weight shards: {error!r}.") from error


def check_checkpoint_suffix(path: Path) -> None:
    """Raise if the extension of the output `path` names a format other than safetensors."""
    if path.suffix.lower() not in ("", ".safetensors"):
        raise OutputError(
            f"{path} has the extension {path.suffix}, but gmb writes checkpoints in safetensors format. "
            f"Name it {path.stem}.safetensors."
        )


@lru_cache(maxsize=64)
def get_cached_file_digest(signature: tuple[str, int, int]) -> str:
    return compute_file_digest(Path(signature[0]))


def migrate_model_name(name: str) -> str:
    """Add `hf://` to a bare hub id that version 0.1.0 stored. Makes no request.

    A relative path has the same form, so `name` counts as an id only if the hub's local cache has that repository.
    """
    if not _HUB_ID.fullmatch(name) or Path(name).exists():
        return name
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a valid repository id
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return f"{HUB_SCHEME}{name}"
    return name


@contextmanager
def convert_hub_errors(requirement: str, remedy: str = "") -> Iterator[None]:
    """Wrap every request to the hub: disables the client's telemetry, and converts its errors to `ModelError`."""
    from huggingface_hub import constants

    # The client reads the environment variable once, on import, which `transformers` or the caller may have done.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except Exception as error:  # the hub's and its HTTP client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"{requirement}, but the request to Hugging Face failed: {cause} {remedy}".strip()) from error


def _download_snapshot(hub_id: str) -> Path:
    if not _HUB_ID.fullmatch(hub_id):
        raise ModelError(f"{HUB_SCHEME}{hub_id} does not have the form {HUB_SCHEME}OWNER/NAME.")
    for weights in _TRANSFORMERS_WEIGHTS:
        with convert_hub_errors(f"{HUB_SCHEME}{hub_id} must be downloaded"):
            from huggingface_hub import snapshot_download

            directory = Path(snapshot_download(hub_id, allow_patterns=[*_TRANSFORMERS_CONFIGS, weights]))
        if (directory / weights).is_file():
            return directory
    raise ModelError(f"{hub_id} on Hugging Face has no {' or '.join(_TRANSFORMERS_WEIGHTS)}.")
