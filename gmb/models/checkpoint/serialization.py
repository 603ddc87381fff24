"""Save and load checkpoints: one safetensors file with the weights and the model card."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from gmb.errors import ModelError, format_list
from gmb.models.checkpoint.header import make_checkpoint_header, read_model_card
from gmb.models.hub import check_checkpoint_suffix
from gmb.models.metadata import ModelCard
from gmb.models.network import SegmentationModel
from gmb.storage.atomic import write_atomically
from gmb.storage.hashing import compute_short_digest
from gmb.storage.outputs import reserve_outputs
from gmb.storage.paths import StrPath, parse_path

MAX_PARAMETER_COUNT = 500_000_000
# `transformers` renames its modules between versions, so files use the names on the right.
_STORED_NAMES = {
    "patch_embeddings.proj": "embed.conv",
    "patch_embeddings.layer_norm": "embed.norm",
    "attention.sequence_reduction.sequence_reduction": "reduce.conv",
    "attention.sequence_reduction.layer_norm": "reduce.norm",
    "attention.q_proj": "query",
    "attention.k_proj": "key",
    "attention.v_proj": "value",
    "attention.o_proj": "output",
    "layernorm_before": "attention_norm",
    "layernorm_after": "mix_norm",
    "mlp.fc1": "expand",
    "mlp.dwconv.dwconv": "depthwise",
    "mlp.fc2": "contract",
    "layer_norm": "norm",
}
WRAPPER_PATTERN = r"(?<![^.])(?:(?:module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.)+"
"""What DataParallel, torch.compile, activation checkpointing and FSDP insert in tensor names, at any depth."""


def strip_wrappers(name: str) -> str:
    return re.sub(WRAPPER_PATTERN, "", name)


def to_checkpoint_key(name: str) -> str:
    name = strip_wrappers(name)
    for module_name, stored_name in _STORED_NAMES.items():
        name = name.replace(module_name, stored_name)
    return name


def get_checkpoint_tensors(model: SegmentationModel) -> dict[str, Tensor]:
    return {to_checkpoint_key(name): tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}


def save_model(model: SegmentationModel, path: StrPath, *, half: bool = False, overwrite: bool = False) -> None:
    """Write one safetensors file with the weights and the card. `half` stores the weight matrices in float16."""
    path = parse_path(path)
    check_checkpoint_suffix(path)
    with reserve_outputs([path], [], overwrite=overwrite):
        write_checkpoint(model, path, half=half)


def write_checkpoint(model: SegmentationModel, path: Path, *, half: bool = False) -> None:
    """Replace `path` atomically, with no checks. The caller holds the lock on `path`."""
    tensors = {
        name: tensor.half() if half and name.endswith(".weight") and tensor.ndim > 1 else tensor
        for name, tensor in get_checkpoint_tensors(model).items()
    }
    with write_atomically(path) as temporary_path:
        # `save_file` would create the file readable only by its owner.
        temporary_path.write_bytes(save(tensors, make_checkpoint_header(model.get_current_card())))


def load_checkpoint(path: Path) -> SegmentationModel:
    card = read_model_card(path)
    return load_state_strict(card, {strip_wrappers(name): tensor for name, tensor in load_file(path).items()}, path)


def build_meta_model(card: ModelCard, source: Path) -> SegmentationModel:
    """Build the model on the meta device, without allocating weights, and enforce `MAX_PARAMETER_COUNT`."""
    with torch.device("meta"):
        model = SegmentationModel(card)
    if (count := sum(tensor.numel() for tensor in model.state_dict().values())) > MAX_PARAMETER_COUNT:
        raise ModelError(f"{source} declares {count:,} weights, and the limit is {MAX_PARAMETER_COUNT:,}.")
    return model


def load_state_strict(card: ModelCard, tensors: Mapping[str, Tensor], source: Path) -> SegmentationModel:
    """Build the model of `card` from `tensors`, by checkpoint key. Raise unless every tensor matches."""
    model = build_meta_model(card, source)
    expected = model.state_dict()
    names = {to_checkpoint_key(name): name for name in expected}
    common_keys = [name for name in names if name in tensors]
    mismatches = {
        "missing tensors": [name for name in names if name not in tensors],
        "surplus tensors": [name for name in tensors if name not in names],
        "tensors of the wrong shape": [
            name for name in common_keys if tensors[name].shape != expected[names[name]].shape
        ],
    }
    raise_on_mismatch(mismatches, source, card)
    non_finite = [name for name in common_keys if not tensors[name].isfinite().all()]
    raise_on_mismatch({"tensors that hold NaN or infinity": non_finite}, source, card)
    # Copy, so that the model does not keep a memory map of a file that may be replaced.
    weights = {name: tensors[key].to(expected[name].dtype, copy=True) for key, name in names.items()}
    model.load_state_dict(weights, assign=True)
    if any(buffer.is_meta for buffer in model.buffers()):  # Swin computes its position indices in `__init__`
        model = SegmentationModel(card)
        model.load_state_dict(weights, assign=True)
    return model.eval()


def raise_on_mismatch(mismatches: Mapping[str, list[str]], source: Path, card: ModelCard) -> None:
    """Raise `ModelError` if `mismatches`, which lists tensor names by kind of mismatch, has any name."""
    if descriptions := [f"{kind} ({format_list(names)})" for kind, names in mismatches.items() if names]:
        raise ModelError(
            f"{source} does not match the architecture {card.architecture.name}. It has {' and '.join(descriptions)}."
        )


def compute_weights_digest(model: SegmentationModel) -> str:
    digest = hashlib.sha256(model.get_current_card().model_dump_json().encode())
    for tensor in get_checkpoint_tensors(model).values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return compute_short_digest(digest.hexdigest())
