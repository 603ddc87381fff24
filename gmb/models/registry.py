"""Architecture definitions, and the registry of their names. Does not import torch."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from gmb.errors import ModelError
from gmb.models.specs import FamilySpec, MemoryRuleSpec, SizeSpec, VariantSpec

ChannelCount = Annotated[int, Field(ge=1, le=4096)]
BoundedCount = Annotated[int, Field(ge=1, le=128)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]
GateName = Literal["ndvi", "green-leaf", "ndwi", "ndbi", "open", "shut"]

MEMORY_STAGE = 3
"""The one-based encoder stage that reads and writes the memory."""
MEMORY_RULES = {
    "published": MemoryRuleSpec(
        name_suffix="",
        label="published memory",
        default_heads=8,
        write_unit="crops",
        gate_destination="the memory",
        has_fusion_layer=True,
    ),
    "voting": MemoryRuleSpec(
        name_suffix="vote",
        label="voting memory",
        default_heads=1,
        write_unit="cells",
        gate_destination="the slots kept for them",
        has_fusion_layer=False,
    ),
}
MEMORY_SETTINGS = ("slots", "momentum", "gate", "threshold", "reads", "gate_pixel_size", "grow_below", "extra_stages")
"""The fields of `MemoryConfig` that are also training settings."""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class MemoryConfig(FrozenModel):
    """Hyperparameters of a memory module."""

    rule: Literal["published", "voting"] = "published"
    slots: int = Field(default=64, ge=1, le=65536)
    heads: BoundedCount = 8
    momentum: UnitFloat = 0.99
    threshold: float = Field(default=0.2, ge=-1, le=1)
    """Minimum mean of the gate's spectral index (-1 to 1) for a crop to be written."""
    gate: GateName = "ndvi"
    """`green-leaf` needs only RGB. `open` passes every crop, and `shut` passes none."""
    reads: bool = True
    """If false, the bank is not read and only the fusion layer remains, as an experimental control."""
    gate_pixel_size: PositiveFloat | None = None
    """Pixel size in metres to which the gate's spectral index is downsampled."""
    grow_below: UnitFloat | None = None
    """A write activates a new slot (up to `slots`) if its cosine similarity to every active slot is below this."""
    extra_stages: tuple[Literal[1, 2, 4], ...] = ()
    """Encoder stages that get a separate memory, in addition to `MEMORY_STAGE`."""

    @property
    def rule_spec(self) -> MemoryRuleSpec:
        return MEMORY_RULES[self.rule]

    def apply_gate(self, means: Iterable[float]) -> list[bool]:
        """Return whether each crop passes the gate, given its mean spectral index."""
        return [self.gate == "open" or (self.gate != "shut" and mean >= self.threshold) for mean in means]


VOTING_MEMORY_CONFIG = MemoryConfig(rule="voting", heads=1)


class Architecture(FrozenModel):
    """The structure of a network. Each tuple has one value per encoder stage."""

    family: str = "segformer"
    widths: tuple[ChannelCount, ChannelCount, ChannelCount, ChannelCount]
    depths: tuple[BoundedCount, BoundedCount, BoundedCount, BoundedCount]
    heads: tuple[BoundedCount, BoundedCount, BoundedCount, BoundedCount] = (1, 2, 5, 8)
    reductions: tuple[BoundedCount, BoundedCount, BoundedCount, BoundedCount] = (8, 4, 2, 1)
    kernels: tuple[BoundedCount, BoundedCount, BoundedCount, BoundedCount] = (7, 3, 3, 3)
    mlp_ratios: tuple[BoundedCount, BoundedCount, BoundedCount, BoundedCount] = (4, 4, 4, 4)
    norm_epsilon: PositiveFloat = 1e-6
    drop_path: UnitFloat = 0.1
    ndvi_input: bool = False
    decoder: Literal["mmsegmentation", "transformers"] = "mmsegmentation"
    decoder_width: ChannelCount = 256
    memory: MemoryConfig | None = None

    @field_validator("family")
    @classmethod
    def _validate_family(cls, family: str) -> str:
        if family not in FAMILIES:
            raise ValueError(f"the family {family!r} is unknown to this version of gmb; a later version may support it")
        return family

    @model_validator(mode="after")
    def _validate_head_counts(self) -> Self:
        pairs = list(zip(self.widths, self.heads, strict=True))
        if self.memory:
            stages = (MEMORY_STAGE, *self.memory.extra_stages)
            if max(stages) > self.family_spec.stage_count:
                raise ValueError(f"{self.family} has only {self.family_spec.stage_count} stages")
            pairs += [(self.widths[stage - 1], self.memory.heads) for stage in stages]
        for width, heads in pairs:
            if width % heads:
                raise ValueError(f"a width of {width} cannot be split into {heads} heads")
        return self

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @property
    def input_channel_count(self) -> int:
        return 4 if self.ndvi_input else 3

    @property
    def size_name(self) -> str:
        """A key of `family_spec.sizes`, such as `b4`, or `custom` for dimensions that are not registered."""
        for name, size in self.family_spec.sizes.items():
            if (size.widths, size.depths) == (self.widths, self.depths):
                return name
        return "custom"

    @property
    def name(self) -> str:
        stems = self.family_spec.name_stems
        if self.memory is None:
            parts = [stems.get(None, self.family)]
        elif self.memory.rule in stems:
            parts = [stems[self.memory.rule]]
        else:
            parts = [self.family, "memory", self.memory.rule_spec.name_suffix]
        if self.ndvi_input:
            parts.append("ndvi")
        if self.decoder == "transformers":
            parts.append("original")
        return "-".join(filter(None, [*parts, self.size_name]))

    @property
    def display_name(self) -> str:
        """The name, followed by each way in which the memory differs from the published one."""
        if self.memory is None:
            return self.name
        rule_spec = self.memory.rule_spec
        defaults = MemoryConfig(rule=self.memory.rule, heads=rule_spec.default_heads)
        details = [] if rule_spec.name_suffix in self.name else [rule_spec.label]
        details += [
            f"{key} {'+'.join(map(str, value)) if isinstance(value, tuple) else value}"
            for key, value in self.memory
            if value != dict(defaults)[key]
        ]
        return f"{self.name} ({', '.join(details)})" if details else self.name


# Neither paper gives its baselines' learning rates, so each family has its customary optimizer.
_ADAMW: dict[str, str | float] = {"start": "imagenet", "learning_rate": 6e-5, "warm_up": 1500, "gradient_limit": 0}
_SGD: dict[str, str | float] = _ADAMW | {"optimiser": "sgd", "warm_up": 0, "decay_power": 0.9}

_MIT_HEADS = (1, 2, 5, 8)
_MIT_WIDTHS = (64, 128, 320, 512)
_MIT_SIZES = {
    "b0": SizeSpec((32, 64, 160, 256), (2, 2, 2, 2), heads=_MIT_HEADS),
    "b1": SizeSpec(_MIT_WIDTHS, (2, 2, 2, 2), heads=_MIT_HEADS),
    "b2": SizeSpec(_MIT_WIDTHS, (3, 4, 6, 3), heads=_MIT_HEADS),
    "b3": SizeSpec(_MIT_WIDTHS, (3, 4, 18, 3), heads=_MIT_HEADS),
    "b4": SizeSpec(_MIT_WIDTHS, (3, 8, 27, 3), heads=_MIT_HEADS),
    "b5": SizeSpec(_MIT_WIDTHS, (3, 6, 40, 3), heads=_MIT_HEADS),
}
_MIT_REPOSITORIES = {size_name: f"nvidia/mit-{size_name}" for size_name in _MIT_SIZES}
_RESNET_SIZES = {
    "": SizeSpec((256, 512, 1024, 2048), (3, 4, 6, 3)),
    "small": SizeSpec((64, 128, 256, 512), (1, 1, 2, 1), 64),
}
_RESNET_REPOSITORIES = {"": "microsoft/resnet-50"}

_NO_MEMORY = VariantSpec({})
_PROTOTYPE_MEMORY = VariantSpec({"memory": MemoryConfig()})
_VOTING_MEMORY = VariantSpec({"memory": VOTING_MEMORY_CONFIG})


FAMILIES = {
    "segformer": FamilySpec(
        module_name="segformer",
        sizes=_MIT_SIZES,
        variants=(
            _PROTOTYPE_MEMORY,
            _VOTING_MEMORY,
            _NO_MEMORY,
            VariantSpec({"ndvi_input": True}),
            VariantSpec({"decoder": "transformers"}, ("b0", "b1")),
            VariantSpec({"decoder": "transformers", "decoder_width": 768}, ("b2", "b3", "b4", "b5")),
        ),
        name_stems={"published": "gmbformer", "voting": "gmbformer-vote"},
        imagenet_repositories=_MIT_REPOSITORIES,
        paper_optimizer=_ADAMW | {"head_factor": 10},
    ),
    "dino": FamilySpec(
        module_name="dino",
        sizes={"": SizeSpec((32, 64, 256, 384), (2, 1, 1, 12), 64)},
        variants=(_VOTING_MEMORY, _NO_MEMORY, _PROTOTYPE_MEMORY),
        name_stems={None: "segformer-dino", "voting": "gmbformer-dino", "published": "gmbformer-published-dino"},
        stage_count=3,
        has_frozen_encoder=True,
        paper_optimizer=_ADAMW | {"start": "random", "head_factor": 10},
        quick_overrides={
            "steps": 800,
            "pool": 2000,
            "coarse_loss": True,
            "learning_rate": 3e-3,
            "weight_decay": 0.05,
            "warm_up": 30,
            "smallest_scale": 0.5,
        },
    ),
    "gformer": FamilySpec(
        module_name="gformer",
        sizes={
            "": SizeSpec(_MIT_WIDTHS, (3, 8, 24, 3), 512, _MIT_HEADS),
            **{name: size._replace(decoder_width=size.widths[3]) for name, size in _MIT_SIZES.items()},
        },
        variants=(_NO_MEMORY, _PROTOTYPE_MEMORY),
        imagenet_repositories=_MIT_REPOSITORIES,
        paper="gformer",
        paper_optimizer=_SGD
        | {"start": "random", "learning_rate": 0.5, "weight_decay": 4e-5, "decay_span": 0.8, "decay_floor": 0.004},
    ),
    "swin-upernet": FamilySpec(
        module_name="swin_upernet",
        sizes={
            "": SizeSpec((128, 256, 512, 1024), (2, 2, 18, 2), 512, (4, 8, 16, 32)),
            "small": SizeSpec((32, 64, 128, 256), (2, 2, 2, 2), 64, (1, 2, 4, 8)),
        },
        variants=(VariantSpec({"drop_path": 0.3}),),
        supports_dynamic_shapes=False,
        has_global_pooling=True,
        has_transformers_backbone=True,
        imagenet_repositories={"": "microsoft/swin-base-patch4-window7-224"},
        paper_optimizer=_ADAMW,
    ),
    "mask2former": FamilySpec(
        module_name="mask2former",
        sizes=_RESNET_SIZES,
        supports_dynamic_shapes=False,
        supports_bfloat16=False,
        has_transformers_backbone=True,
        has_custom_loss=True,
        has_custom_initialization=True,  # which deformable attention depends on
        imagenet_repositories=_RESNET_REPOSITORIES,
        paper_optimizer={
            **_ADAMW,
            "learning_rate": 1e-5,
            "head_factor": 10,
            "weight_decay": 0.05,
            "warm_up": 0,
            "decay_power": 0.9,
            "gradient_limit": 0.01,
        },
        quick_overrides={"learning_rate": 3e-4},
    ),
    "deeplabv3": FamilySpec(
        module_name="deeplab",
        sizes=_RESNET_SIZES | {"": _RESNET_SIZES[""]._replace(decoder_width=512)},
        has_global_pooling=True,
        has_transformers_backbone=True,
        imagenet_repositories=_RESNET_REPOSITORIES,
        paper_optimizer=_SGD | {"learning_rate": 0.01, "weight_decay": 5e-4, "decay_floor": 0.01},
    ),
    "deeplabv3plus": FamilySpec(
        module_name="deeplab",
        sizes=_RESNET_SIZES,
        supports_bfloat16=False,
        has_global_pooling=True,
        has_transformers_backbone=True,
        imagenet_repositories=_RESNET_REPOSITORIES,
        paper="gformer",
        paper_optimizer=_SGD | {"learning_rate": 0.007, "weight_decay": 4e-5},
    ),
    "unet": FamilySpec(
        module_name="unet",
        sizes={
            "": SizeSpec((128, 256, 512, 1024), (2, 2, 2, 2), 64),
            "small": SizeSpec((32, 64, 128, 256), (2, 2, 2, 2), 16),
        },
        output_stride=1,
        paper="gformer",
        paper_optimizer=_SGD | {"start": "random", "learning_rate": 0.01, "weight_decay": 5e-4, "decay_floor": 0.01},
    ),
}


def _iter_architectures() -> Iterator[Architecture]:
    for family, spec in FAMILIES.items():
        for variant in spec.variants:
            for size_name in variant.size_names or spec.sizes:
                yield Architecture.model_validate(
                    {"family": family, **spec.sizes[size_name]._asdict(), **variant.fields}
                )


ARCHITECTURES = {architecture.name: architecture for architecture in _iter_architectures()}


def get_architecture(name: str) -> Architecture:
    """Look up a name such as `gmbformer-b4`, in any letter case. Raise `ModelError` if it is not registered."""
    if name.lower() not in ARCHITECTURES:
        raise ModelError(f"Unknown architecture {name!r}. Choose one of: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name.lower()]
