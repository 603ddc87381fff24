"""Training hyperparameters. The command line, the form and the saved run all derive from `TrainingConfig`."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from gmb.config import BaseConfig, DeviceConfig
from gmb.errors import ConfigError, Parameter, format_validation_error
from gmb.geo.bands import SPECTRAL_INDICES
from gmb.models.hub import migrate_model_name, resolve_existing_path
from gmb.models.registry import MEMORY_SETTINGS, Architecture, MemoryConfig, get_architecture
from gmb.training.presets import get_recipe_overrides

START_KEYWORDS = ("random", "imagenet")
_DEFAULT_GATE_THRESHOLDS = {"green-leaf": 0.04, "ndwi": 0.0, "ndbi": 0.0}
"""The green leaf threshold passes 10% of FLAIR's training crops, as an NDVI threshold of 0.2 does."""
GFORMER_CLASS_WEIGHTS = (3.894, 5.553, 3.829, 5.526)
"""The GFormer paper's weights for background, low vegetation, forest and farmland."""


class TrainingConfig(DeviceConfig):
    """Hyperparameters of a training run. The defaults are the `quick` recipe."""

    arch: str = Field("gmbformer-b0", description="the architecture")
    start: str = Field(
        "random", min_length=1, description="initial weights: random, imagenet, a model's path or hf://OWNER/NAME"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="random seed for the initial weights and the crops")
    steps: int = Field(2000, ge=1, le=10**8, description="number of training steps")
    batch: int = Field(8, ge=1, le=1024, description="batch size, summed over all processes")
    crop: int = Field(256, ge=64, le=2048, multiple_of=32, description="crop size in pixels")
    validate_every: int | None = Field(None, ge=1, description="steps between validations (default: steps / 5)")

    optimiser: Literal["adamw", "sgd"] = Field("adamw", description="adamw, or sgd with a momentum of 0.9")
    learning_rate: float = Field(1e-3, gt=0, le=10, description="the encoder's peak learning rate")
    head_factor: float = Field(1, gt=0, description="learning rate multiplier for the decoder and the memory")
    weight_decay: float = Field(0.01, ge=0, le=1, description="weight decay, except in normalization layers")
    warm_up: int = Field(100, ge=0, description="learning rate warm-up steps, capped at steps / 2")
    decay_power: float = Field(1, ge=0, le=10, description="exponent of the learning rate decay; 1 is linear")
    decay_span: float = Field(1, gt=0, le=1, description="fraction of the steps at which the decay ends")
    decay_floor: float = Field(0, ge=0, le=1, description="final learning rate, as a fraction of the peak")
    gradient_limit: float = Field(1, ge=0, description="maximum gradient norm; 0 disables clipping")
    dice_weight: float = Field(0.5, ge=0, description="weight of the Dice loss, relative to cross-entropy")
    dropout: bool = Field(default=True, description="enable the architecture's dropout and stochastic depth")
    batch_statistics: bool = Field(default=True, description="update batch norm statistics; false freezes them")
    coarse_loss: bool = Field(default=False, description="compute the loss at 1/4 resolution, which is faster")
    class_weights: str = Field("equal", description="in cross-entropy: equal, gformer, or one for each class, as 1+2+2")

    smallest_scale: float = Field(1 / 3, ge=0.05, le=8, description="minimum scale factor of a crop")
    largest_scale: float = Field(4 / 3, ge=0.05, le=8, description="maximum scale factor of a crop")
    log_scales: bool = Field(default=False, description="sample scale factors log-uniformly, for more coarse crops")
    class_cap: float = Field(1, gt=0, le=1, description="resample a crop if one class exceeds this fraction of it")
    turns: bool = Field(default=True, description="rotate crops by multiples of 90°, in addition to flips")
    colours: Literal["none", "paper", "sensors", "strong"] = Field("sensors", description="the color augmentation")
    pool: int | None = Field(
        None,
        ge=1,
        le=10**8,
        description="size of a fixed pool of crops, whose frozen features are cached (default: no pool)",
    )
    feature_cache: float = Field(4, ge=0, description="size limit of the disk cache for frozen features, in GB")

    teacher: str | None = Field(None, description="a model to distil, such as greenspace-dino (default: none)")
    teacher_weight: float = Field(1, ge=0, description="weight of the loss on the teacher's probabilities")
    feature_weight: float = Field(2, ge=0, description="weight of the loss on the teacher's features")
    unlabelled: str | None = Field(None, description="a raster or a directory of rasters for the teacher to label")

    decoder_width: int | None = Field(None, ge=8, le=4096, description="channels (default: the architecture's)")
    slots: int = Field(64, ge=1, le=65536, description="number of slots S in the memory bank")
    momentum: float = Field(0.99, ge=0, le=1, description="momentum α of a slot's moving average")
    gate: Literal["auto", "ndvi", "green-leaf", "ndwi", "ndbi", "open", "shut"] = Field(
        "auto", description="the index that gates memory writes; auto is NDVI if available, else the green leaf index"
    )
    threshold: float | None = Field(
        None, ge=-1, le=1, description="minimum mean index τ for a crop to pass the gate (default: 0.2 for NDVI)"
    )
    reads: bool = Field(default=True, description="read the bank; false leaves only the fusion layer, as a control")
    gate_pixel_size: float | None = Field(
        None, gt=0, description="pixel size of the gate's index in metres, such as 10 for Sentinel-2 (default: native)"
    )
    grow_below: float | None = Field(
        None,
        ge=0,
        le=1,
        description="activate a slot when a write's cosine similarity to all slots is lower (default: all active)",
    )
    extra_stages: str | None = Field(
        None,
        pattern=r"^[124]([+ ]+[124])*$",
        description="stages with a memory besides the third, as 2+4 (default: none)",
    )
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads (default: one per core)")

    @field_validator("*", mode="before")
    @classmethod
    def _parse_none(cls, value: object, info: ValidationInfo) -> object:
        is_optional = cls.model_fields[str(info.field_name)].default is None
        return None if is_optional and str(value).casefold() in ("none", "auto", "") else value

    @field_validator("*", mode="before")
    @classmethod
    def _reject_ambiguous_number(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        types = {annotation, *get_args(annotation)}
        if not isinstance(value, str):
            return value
        if int in types and re.search(r"\d[.,]\d", value):
            raise ValueError(f"{value} is ambiguous: write an integer with digits only, such as 2000")
        # A grid splits 0,01 into 0 and 01.
        if types & {int, float} and re.match(r"\s*[+-]?0\d|.*,", value):
            raise ValueError(f"{value} is ambiguous: use a decimal point, and no comma or leading zero")
        return value

    @field_validator("start")
    @classmethod
    def _resolve_start(cls, name: str) -> str:
        return name if name in START_KEYWORDS else resolve_existing_path(name)

    @field_validator("teacher", "unlabelled")
    @classmethod
    def _resolve_path(cls, name: str | None) -> str | None:
        return name and resolve_existing_path(name)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if get_architecture(self.arch).family_spec.has_global_pooling and self.batch < 2:
            raise ValueError(f"{self.arch} needs a batch of at least 2")
        if self.smallest_scale > self.largest_scale:
            raise ValueError(f"smallest_scale={self.smallest_scale} is above largest_scale={self.largest_scale}")
        if self.unlabelled and not self.teacher:
            raise ValueError("unlabelled imagery needs a teacher to label it")
        if self.teacher and get_architecture(self.arch).family_spec.has_custom_loss:
            raise ValueError(f"{self.arch} uses a custom loss, and takes no teacher")
        return self

    @property
    def validation_interval(self) -> int:
        """The number of steps between validations."""
        return self.validate_every or max(1, -(-self.steps // 5))

    def get_learning_rate_factor(self, step: int) -> float:
        """Return the multiplier at the zero-based `step`: linear warm-up, then polynomial decay."""
        warm_up = min(self.warm_up, self.steps // 2)
        if step < warm_up:
            return (step + 1) / warm_up
        remaining_fraction = max(0, 1 - (step - warm_up) / max(1, self.decay_span * self.steps - warm_up))
        return self.decay_floor + (1 - self.decay_floor) * float(remaining_fraction**self.decay_power)

    def get_class_weights(self, class_count: int) -> tuple[float, ...]:
        """Parse `class_weights` into one positive weight per class."""
        if re.search(r"\d,\d", self.class_weights) and re.search(r"\d *[+; ] *\d", self.class_weights):
            raise ConfigError(f"class_weights={self.class_weights} is ambiguous. Write it as in 1+2.5+2.")
        presets = {"equal": (1.0,) * class_count, "gformer": GFORMER_CLASS_WEIGHTS[:class_count]}
        try:
            weights = presets.get(self.class_weights) or tuple(map(float, re.split(r"[+,; ]+", self.class_weights)))
        except ValueError:
            weights = ()
        if len(weights) != class_count or not all(0 < weight < math.inf for weight in weights):
            raise ConfigError(
                f"class_weights={self.class_weights} does not give a weight above 0 to each of the "
                f"{class_count} classes."
            )
        return weights

    def resolve_architecture(self, indices: Collection[str] = tuple(SPECTRAL_INDICES)) -> Architecture:
        """Return the architecture `arch` with this configuration's memory and decoder settings.

        Args:
            indices: The spectral indices that are available for every image of the dataset.
        """
        base = get_architecture(self.arch)
        gate = self.gate
        if gate == "auto":
            gate = "ndvi" if "ndvi" in indices else "green-leaf"
        if base.ndvi_input:
            self._check_index_available("ndvi", indices)
        memory = None
        if base.memory:
            self._check_index_available(gate, indices)
            threshold = self.threshold
            if threshold is None:
                threshold = _DEFAULT_GATE_THRESHOLDS.get(gate, MemoryConfig().threshold)
            extra_stages = sorted(set(map(int, re.findall(r"\d", self.extra_stages or ""))))
            memory = dict(base.memory) | self.model_dump(include=set(MEMORY_SETTINGS))
            memory |= {"gate": gate, "threshold": threshold, "extra_stages": extra_stages}
        overrides = {"memory": memory, "decoder_width": self.decoder_width or base.decoder_width}
        try:
            return Architecture.model_validate(dict(base) | overrides)
        except ValidationError as error:
            raise ConfigError(f"Invalid setting. {format_validation_error(error)}.") from error

    def _check_index_available(self, index_name: str, indices: Collection[str]) -> None:
        if index_name not in SPECTRAL_INDICES or index_name in indices:
            return
        alternatives = ", or a band ndvi, or add an ndvi/ directory" if index_name == "ndvi" else ""
        raise ConfigError(
            t"{self.arch} with these settings needs {index_name.upper()}, and not every image of the dataset has it. "
            t"Name the bands {' and '.join(SPECTRAL_INDICES[index_name])} with {Parameter('bands')}{alternatives}."
        )

    def check_has_memory(self) -> None:
        """Raise if a memory setting is overridden and `arch` has no memory.

        This is not a validator, because a study's baseline inherits the memory settings of the other variants.
        """
        memory_keys = [key for key in MEMORY_SETTINGS if key in self.get_overrides()]
        if memory_keys and not get_architecture(self.arch).memory:
            raise ConfigError(f"{memory_keys[0]} belongs to the memory, and {self.arch} has none. Use a gmbformer.")


def make_training_config(recipe_name: str = "quick", overrides: Mapping[str, Any] | None = None) -> TrainingConfig:
    """Build the configuration of the recipe `recipe_name`, with `overrides` applied."""
    overrides = dict(overrides or {})
    check_config_keys(overrides, TrainingConfig)
    return TrainingConfig.validate_values(
        get_recipe_overrides(recipe_name, overrides.get("arch", TrainingConfig().arch)) | overrides
    )


def list_overridden_keys(config: TrainingConfig, recipe_name: str) -> list[str]:
    """List the keys other than `arch` in which `config` differs from the recipe `recipe_name`."""
    defaults = {key: field.default for key, field in TrainingConfig.model_fields.items()} | get_recipe_overrides(
        recipe_name, config.arch
    )
    return [key for key, value in config if key != "arch" and value != defaults[key]]


def migrate_model_names(settings: Mapping[str, Any]) -> dict[str, object]:
    """Convert the bare hub ids in settings that version 0.1.0 stored."""
    migrated = dict(settings)
    for key in ("start", "teacher"):
        if isinstance(settings.get(key), str):
            migrated[key] = migrate_model_name(settings[key])
    return migrated


def check_config_keys(keys: Iterable[str], config_class: type[BaseConfig]) -> None:
    """Raise `ConfigError` for the first of `keys` that is not a field of `config_class`."""
    for key in keys:
        if key not in config_class.model_fields:
            close_matches = difflib.get_close_matches(key, config_class.model_fields, 1)
            hint = (
                f"Did you mean {close_matches[0]}?"
                if close_matches
                else f"The settings are: {', '.join(config_class.model_fields)}."
            )
            raise ConfigError(f"There is no setting {key!r}. {hint}")


def parse_overrides(assignments: Iterable[str]) -> dict[str, str]:
    """Parse `KEY=VALUE` strings. A key may be repeated only with the same value."""
    overrides: dict[str, str] = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise ConfigError(f"A setting is written KEY=VALUE, such as slots=32. Got {assignment!r}.")
        key = key.strip().casefold().replace("-", "_")
        value = value.strip()
        if overrides.setdefault(key, value) != value:
            raise ConfigError(f"{key} is set twice, to {overrides[key]} and to {value}. Give it one value.")
    return overrides
