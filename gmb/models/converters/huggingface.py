"""Load a SegFormer saved by `transformers`, with its decoder, labels and normalization."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import SegformerConfig, SegformerForSemanticSegmentation
from transformers.utils import logging

from gmb.classes import BINARY_CLASSES
from gmb.errors import ModelError
from gmb.models.checkpoint.serialization import (
    WRAPPER_PATTERN,
    build_meta_model,
    load_state_strict,
    raise_on_mismatch,
    to_checkpoint_key,
)
from gmb.models.converters.sigmoid_head import add_background_class, expand_sigmoid_head
from gmb.models.families.segformer import SEGFORMER_CONFIG_KEYS, make_segformer_config
from gmb.models.metadata import IMAGENET_MEAN, IMAGENET_STD, ModelCard, ModelOrigin
from gmb.models.network import SegmentationModel
from gmb.models.registry import Architecture

_RENAMES = (
    (r"^segformer\.stages\.", "encoder."),
    (r"^decode_head\.linear_projections\.(\d)\.proj", r"decoder.project.\1.0"),
    (r"^decode_head\.linear_fuse", "decoder.fuse"),
    (r"^decode_head\.batch_norm", "decoder.norm"),
    (r"^decode_head\.classifier", "decoder.classify"),
)


def load_huggingface_model(directory: Path) -> SegmentationModel:
    card = _read_card(directory, with_labels=True)
    if (
        len(_read_json(directory / "config.json").get("id2label", card.classes)) == 1
    ):  # trained with binary cross-entropy
        tensors = expand_sigmoid_head(_read_tensors(directory, card, "", label_count=1), threshold=0.5)
    else:
        tensors = _read_tensors(directory, card, "", label_count=len(card.classes))
    return load_state_strict(card, tensors, directory)


def read_huggingface_encoder(directory: Path, target_card: ModelCard) -> tuple[ModelCard, dict[str, Tensor]]:
    """Read only the encoder of a model for any task, such as the ImageNet classifier `nvidia/mit-b4`."""
    if target_card.architecture.family_spec.has_transformers_backbone:
        with torch.device("meta"):
            backbone = SegmentationModel(target_card).encoder.backbone
        tensors = _load_pretrained_tensors(
            type(backbone), backbone.config, directory, target_card, "", allows_surplus=True
        )
        mean, std = _read_normalization(directory / "preprocessor_config.json")
        card = ModelCard.model_validate(dict(target_card) | {"mean": mean, "std": std})
        return card, {to_checkpoint_key(f"encoder.backbone.{name}"): tensor for name, tensor in tensors.items()}
    card = _read_card(directory, with_labels=False)
    tensors = _read_tensors(directory, card, "segformer.", label_count=len(card.classes))
    return card, {name: tensor for name, tensor in tensors.items() if name.startswith("encoder.")}


def _read_card(directory: Path, *, with_labels: bool) -> ModelCard:
    settings: dict[str, Any] = (
        SegformerConfig().to_dict() | {"model_type": None} | _read_json(directory / "config.json")
    )
    if settings["model_type"] != "segformer":
        raise ModelError(f"{directory} contains a model of type {settings['model_type']!r}, not a SegFormer.")
    for key, supported in (("strides", [4, 2, 2, 2]), ("hidden_act", "gelu"), ("num_channels", 3)):
        if json.dumps(settings[key]) != json.dumps(supported):
            raise ModelError(f"{directory} sets {key} to {settings[key]}. Only {supported} is supported.")
    fields = {field: settings[key] for field, key in SEGFORMER_CONFIG_KEYS.items()}
    try:
        labels = [name for _, name in sorted((int(index), name) for index, name in settings["id2label"].items())]
        mean, std = _read_normalization(directory / "preprocessor_config.json")
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"The labels or the normalization in {directory} cannot be read: {error}.") from error
    return ModelCard.model_validate(
        {
            "architecture": Architecture(**fields, norm_epsilon=1e-5, decoder="transformers"),
            "classes": add_background_class(labels) if with_labels else BINARY_CLASSES,
            "mean": mean,
            "std": std,
            "origin": ModelOrigin(imported_from="transformers"),
        }
    )


def _read_tensors(directory: Path, card: ModelCard, required_prefix: str, label_count: int) -> dict[str, Tensor]:
    """Return the tensors by checkpoint key. Raise if one whose name starts with `required_prefix` does not match."""
    build_meta_model(card, directory)  # `transformers` would allocate whatever is declared
    config = make_segformer_config(card.architecture)
    config.num_labels = label_count
    tensors = {}
    for name, tensor in _load_pretrained_tensors(
        SegformerForSemanticSegmentation, config, directory, card, required_prefix
    ).items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        is_projection = re.fullmatch(r"decoder\.project\.\d\.0\.weight", name)
        tensors[to_checkpoint_key(name)] = tensor[:, :, None, None] if is_projection else tensor
    fuse = tensors["decoder.fuse.weight"]  # `transformers` concatenates the deepest stage first
    tensors["decoder.fuse.weight"] = fuse.unflatten(1, (4, -1)).flip(1).flatten(1, 2)
    return tensors


def _load_pretrained_tensors(
    model_class: Any,
    config: Any,
    directory: Path,
    card: ModelCard,
    required_prefix: str,
    *,
    allows_surplus: bool = False,
) -> dict[str, Tensor]:
    """Load the weights with a `config` built by gmb: the directory's config could name remote code or kernels."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = model_class.from_pretrained(
            directory,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            key_mapping={WRAPPER_PATTERN: ""},
        )
    except Exception as error:  # safetensors, pickle and the file system each have their own errors
        raise ModelError(f"The weights in {directory} cannot be read: {str(error).partition('. ')[0]}.") from error
    mismatches = {
        "missing tensors": report["missing_keys"],
        "surplus tensors": [] if allows_surplus else report["unexpected_keys"],
        "tensors of the wrong shape": [name for name, *_ in report["mismatched_keys"]],
    }
    mismatches = {
        problem: sorted(name for name in names if name.startswith(required_prefix))
        for problem, names in mismatches.items()
    }
    raise_on_mismatch(mismatches, directory, card)
    return dict(model.state_dict())


def _read_normalization(path: Path) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation of each RGB channel, on the scale from 0 to 255."""
    settings = _read_json(path) if path.is_file() else {}
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean: Any = settings.get("image_mean", np.divide(IMAGENET_MEAN, 255))
    std: Any = settings.get("image_std", np.divide(IMAGENET_STD, 255))
    if not settings.get("do_normalize", True):
        mean = 0
        std = 1
    return (np.broadcast_to(mean, 3) / scale).tolist(), (np.broadcast_to(std, 3) / scale).tolist()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
