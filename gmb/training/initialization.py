"""Initial weights: random, ImageNet or from another checkpoint."""

import zlib

import numpy as np
import torch
from torch import Tensor, nn

from gmb.errors import ModelError, RunError, TrainingParameter, format_list
from gmb.models.checkpoint.serialization import get_checkpoint_tensors, to_checkpoint_key
from gmb.models.converters.huggingface import read_huggingface_encoder
from gmb.models.hub import HUB_SCHEME, locate_model
from gmb.models.loading import load_model
from gmb.models.memory.base import MemoryModule
from gmb.models.metadata import ModelCard
from gmb.models.network import SegmentationModel
from gmb.models.registry import Architecture

_FIRST_CONVOLUTION = "encoder.0.embed.conv.weight"
_CLASS_DEPENDENT_PREFIXES = ("decoder.classify", "decoder.criterion")


def initialize_model(card: ModelCard, start: str, seed: int) -> SegmentationModel:
    """Build a model from `start`: `random`, `imagenet` or a model name. A failed load raises `RunError`."""
    if start == "random":
        return _build_random_model(card, seed)
    source = _get_imagenet_source(card.architecture) if start == "imagenet" else start
    try:
        source_card, tensors = _read_weights(source, card)
    except ModelError as error:
        raise RunError(
            t"Failed to load the initial weights. {error} "
            t"Give a local copy with {TrainingParameter('start', 'DIRECTORY')}, "
            t"or ask for random weights with {TrainingParameter('start', 'random')}."
        ) from error
    model = _build_random_model(card.model_copy(update={"mean": source_card.mean, "std": source_card.std}), seed)
    if source_card.classes != card.classes:
        if model.memory is not None:  # a memory that lacks one of its tensors stays random
            suffixes = tuple(f".{name}" for name in model.memory.class_dependent_buffers)
            tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(suffixes)}
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_CLASS_DEPENDENT_PREFIXES)}
    _copy_weights(model, tensors, source)
    return model


def _get_imagenet_source(architecture: Architecture) -> str:
    repository = architecture.family_spec.imagenet_repositories.get(architecture.size_name)
    if repository is None:
        raise RunError(
            t"No ImageNet weights are published for {architecture.name}. Use {TrainingParameter('start', 'random')}."
        )
    return f"{HUB_SCHEME}{repository}"


def _read_weights(source: str, target_card: ModelCard) -> tuple[ModelCard, dict[str, Tensor]]:
    path = locate_model(source)
    if path.is_dir():
        return read_huggingface_encoder(path, target_card)
    model = load_model(path)
    return model.card, get_checkpoint_tensors(model)


@torch.no_grad()
def _copy_weights(model: SegmentationModel, tensors: dict[str, Tensor], source: str) -> None:
    """Copy the encoder, which must match. Copy the decoder and each memory only if all its tensors match."""
    targets = {to_checkpoint_key(name): tensor for name, tensor in model.state_dict().items()}
    source_stem = tensors.get(_FIRST_CONVOLUTION)
    target_stem = targets.get(_FIRST_CONVOLUTION)
    if source_stem is not None and target_stem is not None and source_stem[:, 0].shape == target_stem[:, 0].shape:
        # Add or drop the NDVI input channel.
        tensors[_FIRST_CONVOLUTION] = torch.cat(
            [source_stem[:, : target_stem.shape[1]], target_stem[:, source_stem.shape[1] :]], dim=1
        )
    for prefix in ("encoder.", "decoder.", "memory.", "memory_at."):
        names = {name for name in targets.keys() | tensors.keys() if name.startswith(prefix)}
        names -= {name for name in names if name.startswith(_CLASS_DEPENDENT_PREFIXES) and name not in tensors}
        mismatched = sorted(
            name
            for name in names
            if name not in targets or name not in tensors or targets[name].shape != tensors[name].shape
        )
        if mismatched and prefix == "encoder.":
            raise RunError(
                f"{source} has another encoder than {model.card.architecture.name}: {format_list(mismatched, 3)}."
            )
        for name in () if mismatched else names:
            targets[name].copy_(tensors[name])


@torch.no_grad()
def _build_random_model(card: ModelCard, seed: int) -> SegmentationModel:
    """Seed each tensor by `seed` and its name, so that layers common to two architectures start equal."""

    def fill_normal(name: str, tensor: Tensor, std: float) -> None:
        rng = np.random.default_rng([seed, zlib.crc32(to_checkpoint_key(name).encode())])
        input_major = tensor.transpose(0, 1)  # so that a fourth input channel leaves the first three as they are
        input_major.copy_(torch.from_numpy(rng.standard_normal(input_major.shape, np.float32) * std))

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)  # for the tensors that keep their constructor's initialization
        model = SegmentationModel(card)
    skipped_layers = set(model.decoder.modules()) if card.architecture.family_spec.has_custom_initialization else set()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in skipped_layers:
            fan_out = layer.weight[:, 0].numel() // (layer.groups if isinstance(layer, nn.Conv2d) else 1)
            uses_fixed_std = isinstance(layer, nn.Linear) or layer is model.decoder.classify
            fill_normal(f"{name}.weight", layer.weight, 0.02 if uses_fixed_std else (2 / fan_out) ** 0.5)
            if layer.bias is not None:
                layer.bias.zero_()
        elif isinstance(layer, MemoryModule):
            fill_normal(f"{name}.bank", layer.bank, 1)
            layer.bank.copy_(nn.functional.normalize(layer.bank, dim=1))
    return model
