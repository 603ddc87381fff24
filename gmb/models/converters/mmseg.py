"""Load MMSegmentation checkpoints, without importing mm* packages or executing code from the file."""

import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from gmb.classes import get_default_class_names
from gmb.errors import ModelError
from gmb.models.checkpoint.serialization import load_state_strict, strip_wrappers
from gmb.models.converters.mmseg_config import iter_type_names, parse_mmseg_config
from gmb.models.converters.sigmoid_head import add_background_class, expand_sigmoid_head
from gmb.models.metadata import ModelCard, ModelOrigin
from gmb.models.network import SegmentationModel
from gmb.models.registry import Architecture, MemoryConfig

# mmengine saves its log history beside the weights. These are the objects that it is made of.
_LOG_OBJECTS = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_RENAMES = (
    (r"^backbone\.layers\.(\d)\.0\.projection", r"encoder.\1.embed.conv"),
    (r"^backbone\.layers\.(\d)\.0\.norm", r"encoder.\1.embed.norm"),
    (r"^backbone\.layers\.(\d)\.1\.", r"encoder.\1.blocks."),
    (r"^backbone\.layers\.(\d)\.2\.", r"encoder.\1.norm."),
    (r"\.norm1\.", ".attention_norm."),
    (r"\.norm2\.", ".mix_norm."),
    (r"\.attn\.attn\.out_proj\.", ".output."),
    (r"\.attn\.sr\.", ".reduce.conv."),
    (r"\.attn\.norm\.", ".reduce.norm."),
    (r"\.ffn\.layers\.0\.", ".expand."),
    (r"\.ffn\.layers\.1\.", ".depthwise."),
    (r"\.ffn\.layers\.4\.", ".contract."),
    (r"^decode_head\.convs\.(\d)\.conv", r"decoder.project.\1.0"),
    (r"^decode_head\.convs\.(\d)\.bn", r"decoder.project.\1.1"),
    (r"^decode_head\.fusion_conv\.conv", "decoder.fuse"),
    (r"^decode_head\.fusion_conv\.bn", "decoder.norm"),
    (r"^decode_head\.conv_seg", "decoder.classify"),
    (r"^decode_head\.gmb\.memory_bank", "memory.bank"),
    (r"^decode_head\.gmb\.gate", "memory.gate"),
    (r"^decode_head\.gmb\.q_proj", "memory.query"),
    (r"^decode_head\.gmb\.k_proj", "memory.key"),
    (r"^decode_head\.gmb\.v_proj", "memory.value"),
    (r"^decode_head\.gmb\.out_proj", "memory.fuse"),
)
_DEFAULT_THRESHOLD = 0.3  # of MMSegmentation's BaseDecodeHead, for out_channels=1
_MAX_UNPACKED_BYTES = 4 * 10**9
_FIRST_CONVOLUTION = "encoder.0.embed.conv.weight"


class _PickleStub:
    """An inert replacement for the objects in mmengine's log history."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def load_mmseg_checkpoint(path: Path) -> SegmentationModel:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > _MAX_UNPACKED_BYTES:
            raise ModelError(
                f"{path} unpacks to {size / 1e9:.0f} GB, and the limit is {_MAX_UNPACKED_BYTES / 1e9:.0f}."
            )
    checkpoint = _unpickle(path)
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    if not (isinstance(meta, dict) and isinstance(meta.get("cfg"), str) and "state_dict" in checkpoint):
        raise ModelError(
            f"{path} has no MMSegmentation config and state_dict, so its architecture and normalization are unknown. "
            "Use a checkpoint that training wrote."
        )
    try:
        config = parse_mmseg_config(meta["cfg"])
        _check_supported(config["model"], path)
        tensors = _convert_tensors(checkpoint["state_dict"])
        if len(tensors["decoder.classify.weight"]) == 1:
            threshold = config["model"]["decode_head"].get("threshold")
            tensors = expand_sigmoid_head(tensors, _DEFAULT_THRESHOLD if threshold is None else threshold)
        card = _build_card(tensors, config, meta, path)
    except ValidationError:
        raise
    except KeyError as error:
        raise ModelError(f"{path} is not a complete GMBFormer or SegFormer: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"The config in {path} does not describe its tensors: {error}.") from error
    if _was_trained_on_bgr(config):
        first_weight = tensors[_FIRST_CONVOLUTION]
        tensors[_FIRST_CONVOLUTION] = torch.cat([first_weight[:, :3].flip(1), first_weight[:, 3:]], dim=1)
        card = card.model_copy(update={"mean": card.mean[::-1], "std": card.std[::-1]})
    if card.architecture.memory:
        tensors["memory.writes"] = torch.zeros(card.architecture.memory.slots)
    return load_state_strict(card, tensors, path)


def _unpickle(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([(_PickleStub, name) for name in _LOG_OBJECTS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many exception types for corrupt input
        forbidden_global = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL ([\w.]+)", str(error))
        if forbidden_global:
            raise ModelError(
                f"{path} was rejected: it references {forbidden_global[1]}, which could run code."
            ) from error
        raise ModelError(f"{path} is truncated, or is not a checkpoint.") from error


def _check_supported(model: dict[str, Any], path: Path) -> None:
    backbone = model["backbone"]
    head = model["decode_head"]
    if "MixVisionTransformer" not in str(backbone["type"]) or "Segformer" not in str(head["type"]):
        raise ModelError(f"{path} is a {backbone['type']} with a {head['type']}, not a GMBFormer or a SegFormer.")
    # These settings do not affect tensor shapes, so another value would silently give wrong predictions.
    for part, key, supported in (
        (backbone, "strides", [4, 2, 2, 2]),
        (backbone, "act_cfg", {"type": "GELU"}),
        (head, "align_corners", False),
        (head, "interpolate_mode", "bilinear"),
        (head, "act_cfg", {"type": "ReLU"}),
    ):
        if part.get(key, supported) != supported:
            raise ModelError(f"{path} sets {key} to {part[key]}. Only {supported} is supported.")


def _convert_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is not a tensor")
        name = strip_wrappers(name)
        if name.startswith("auxiliary_head."):  # only the training loss uses it
            continue
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        block, separator, kind = name.partition(".attn.attn.in_proj_")
        if separator:
            for role, part in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[f"{block}.{role}.{kind}"] = part
        else:
            is_linear = name.endswith(("expand.weight", "contract.weight"))
            tensors[name] = tensor.flatten(1) if is_linear else tensor
    return tensors


def _build_card(tensors: dict[str, Tensor], config: dict[str, Any], meta: dict[str, Any], path: Path) -> ModelCard:
    model = config["model"]
    architecture = _infer_architecture(tensors, model["backbone"], model["decode_head"])
    preprocessor = model.get("data_preprocessor") or config["data_preprocessor"]
    mean = preprocessor.get("mean") or [0] * 4
    std = preprocessor.get("std") or [1] * 4
    names = (meta.get("dataset_meta") or {}).get("classes") or ()
    if isinstance(names, str):  # ("tree") written for ("tree",)
        names = (names,)
    return ModelCard(
        architecture=architecture,
        classes=add_background_class(names) or get_default_class_names(len(tensors["decoder.classify.weight"])),
        mean=mean[:3],
        std=std[:3],
        ndvi_mean_std=(mean[3], std[3]) if architecture.ndvi_input else (0, 255),
        writes=None,
        origin=ModelOrigin(
            imported_from=f"MMSegmentation checkpoint {path.name}", imported_steps=str(meta.get("iter", "unknown"))
        ),
    )


def _infer_architecture(tensors: dict[str, Tensor], backbone: dict[str, Any], head: dict[str, Any]) -> Architecture:
    """Infer the sizes from the tensor shapes, and the rest from the config, with MMSegmentation's defaults."""
    stages = range(4)
    embeddings = [tensors[f"encoder.{stage}.embed.conv.weight"].shape for stage in stages]
    reducers = [tensors.get(f"encoder.{stage}.blocks.0.reduce.conv.weight") for stage in stages]
    blocks = [match.groups() for name in tensors if (match := re.match(r"encoder\.(\d)\.blocks\.(\d+)", name))]
    memory = None
    if "GMB" in head["type"]:
        memory = MemoryConfig(
            slots=len(tensors["memory.bank"]),
            heads=head.get("memory_heads", 8),
            momentum=head.get("momentum", 0.99),
            threshold=round(2 * head.get("ndvi_thresh", 0.6) - 1, 6),
        )
    return Architecture.model_validate(
        {
            "widths": [shape[0] for shape in embeddings],
            "kernels": [shape[2] for shape in embeddings],
            "depths": backbone.get("num_layers")
            or [max(int(block) for block_stage, block in blocks if int(block_stage) == stage) + 1 for stage in stages],
            "heads": backbone.get("num_heads", [1, 2, 4, 8]),
            "reductions": [1 if weight is None else weight.shape[2] for weight in reducers],
            "mlp_ratios": [
                len(tensors[f"encoder.{stage}.blocks.0.expand.weight"]) // embeddings[stage][0] for stage in stages
            ],
            "norm_epsilon": backbone.get("norm_cfg", {"eps": 1e-6}).get("eps", 1e-5),
            "drop_path": backbone.get("drop_path_rate", 0),
            "ndvi_input": embeddings[0][1] == 4,
            "decoder_width": len(tensors["decoder.fuse.weight"]),
            "memory": memory,
        }
    )


def _was_trained_on_bgr(config: dict[str, Any]) -> bool:
    """Detect the channel order: MMSegmentation's loader returns BGR, and the GMBFormer RGBA loader returns RGB."""
    preprocessor = config["model"].get("data_preprocessor") or config["data_preprocessor"]
    swaps = bool(preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr"))
    transform_names = set(iter_type_names(config.get("train_dataloader")))
    if "LoadImageFromFile" in transform_names:
        return not swaps
    return "LoadRGBAImageFromFile" in transform_names and swaps
