"""The checkpoint header: the format version and the model card. Does not import torch."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from gmb.errors import ModelError, format_validation_error
from gmb.models.metadata import ModelCard

CHECKPOINT_FORMAT_VERSION = 1


def make_checkpoint_header(card: ModelCard) -> dict[str, str]:
    return {"gmb_format": str(CHECKPOINT_FORMAT_VERSION), "gmb_card": card.model_dump_json()}


def read_model_card(path: Path) -> ModelCard:
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated, or is not a checkpoint ({error}).") from error
    if "gmb_format" not in header:
        raise ModelError(
            f"{path} contains tensors but no model card. "
            "For a transformers model, pass the directory that contains its config.json."
        )
    if header["gmb_format"] != str(CHECKPOINT_FORMAT_VERSION):
        raise ModelError(
            f"{path} has checkpoint format {header['gmb_format']}, but this version of gmb reads format "
            f"{CHECKPOINT_FORMAT_VERSION}. Upgrade gmbformer."
        )
    try:
        return ModelCard.model_validate_json(header.get("gmb_card", ""))
    except ValidationError as error:
        raise ModelError(f"{path} has an invalid model card: {format_validation_error(error)}.") from error
