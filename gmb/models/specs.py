"""The record types of the model family and memory rule tables in `registry.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

type TrainingOverrides = Mapping[str, str | float | bool]
"""Values for fields of `TrainingConfig`."""


class SizeSpec(NamedTuple):
    """One size of a family. The fields are those of `Architecture`."""

    widths: tuple[int, int, int, int]
    depths: tuple[int, int, int, int]
    decoder_width: int = 256
    heads: tuple[int, int, int, int] = (1, 1, 1, 1)


class VariantSpec(NamedTuple):
    """Values for other fields of `Architecture`, registered at the sizes `size_names`, or else at every size."""

    fields: Mapping[str, object]
    size_names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class FamilySpec:
    """The sizes, capabilities and training defaults of a model family."""

    module_name: str
    """The module in `gmb.models.families` that defines `build_encoder_decoder`."""
    sizes: Mapping[str, SizeSpec]
    """By size name, such as `b4` or `small`. The key "" is the published size, whose name has no suffix."""
    variants: tuple[VariantSpec, ...] = (VariantSpec({}),)
    name_stems: Mapping[str | None, str] = field(default_factory=dict)
    """By `MemoryConfig.rule` (None: no memory), the prefix that replaces the family in a name, such as `gmbformer`."""

    output_stride: int = 4
    """Input pixels per logit, along each axis."""
    stage_count: int = 4
    """Number of encoder stages that can have a memory."""
    supports_dynamic_shapes: bool = True
    """Whether one exported graph accepts windows of any shape."""
    supports_bfloat16: bool = True
    """Whether bfloat16 agrees with float32 on 99.8% of pixels, as measured by `benchmarks/precision.py`."""
    has_global_pooling: bool = False
    """The decoder batch-normalizes globally pooled features, so training needs a batch size of at least 2."""
    has_frozen_encoder: bool = False
    """The encoder runs a frozen DINOv2, which is downloaded separately, and defines `use_feature_cache`."""
    has_transformers_backbone: bool = False
    """`encoder.backbone` is a `transformers` model, into which pretrained weights load directly."""
    has_custom_loss: bool = False
    """The decoder defines `compute_loss(stages, labels)`, which replaces the cross-entropy and Dice losses."""
    has_custom_initialization: bool = False
    """The decoder keeps the initial weights that its constructor sets."""

    imagenet_repositories: Mapping[str, str] = field(default_factory=dict)
    """Hugging Face ids of pretrained encoders, by size name."""
    paper: Literal["gmbformer", "gformer"] = "gmbformer"
    """The paper whose schedule and augmentation the recipe (named training preset) `paper` follows."""
    paper_optimizer: TrainingOverrides
    """Initial weights and optimizer settings in the recipes `paper` and `gformer-paper`."""
    quick_overrides: TrainingOverrides = field(default_factory=dict)
    """Settings in the recipe `quick`, and in the recipes that extend it."""


@dataclass(frozen=True, kw_only=True)
class MemoryRuleSpec:
    """The properties of a memory's update rule that are needed without importing torch."""

    name_suffix: str
    """Added to the name of an architecture with this memory."""
    label: str
    """Appended to `Architecture.display_name` if the architecture's name lacks `name_suffix`."""
    default_heads: int
    """The default number of attention heads."""
    write_unit: Literal["crops", "cells"]
    """What one write stores: the mean feature of a training crop, or one feature map position (a cell)."""
    gate_destination: str
    """For log messages: the slots that receive the writes that pass the spectral index threshold (the gate)."""
    has_fusion_layer: bool
    """Whether a convolution merges the memory's readout into the encoder features."""
