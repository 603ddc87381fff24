"""Model metadata, stored beside the weights. Does not import torch, so a cached backend starts quickly."""

from typing import Any

from pydantic import ConfigDict, Field, JsonValue, PositiveFloat

from gmb.classes import NO_DATA
from gmb.models.registry import Architecture, ChannelCount, FrozenModel

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
MAX_ANNOTATIONS = 512


class CorrectionConfig(FrozenModel):
    """The dimensions of one correction head: a set of annotations that were fitted together."""

    count: int = Field(ge=1, le=MAX_ANNOTATIONS)
    stage: int = Field(ge=1, le=4)
    """The one-based encoder stage that supplies the deep features."""
    deep_width: ChannelCount
    fine_width: ChannelCount
    reach: PositiveFloat
    """Kernel bandwidth: the drop in cosine similarity at which an annotation's effect falls to 1/e."""


def _make_optional_field(key: str) -> Any:
    """Declare a field that is stored under `key`, and omitted if it is None."""
    return Field(default=None, validation_alias=key, serialization_alias=key, exclude_if=lambda value: value is None)


class ModelOrigin(FrozenModel):
    """How a model was trained, or where it was imported from. Unknown keys are preserved.

    Checkpoints are distributed, so no field may contain a local path.
    """

    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True)

    dataset_name: str | None = _make_optional_field("data")
    label_schema_name: str | None = _make_optional_field("labels")
    training_fingerprints: tuple[str, ...] | None = _make_optional_field("training images")
    validation_fingerprints: tuple[str, ...] | None = _make_optional_field("validation images")
    recipe: dict[str, JsonValue] | None = _make_optional_field("recipe")
    """The `TrainingConfig`, with the keys of the version that trained the model."""
    step: int | None = _make_optional_field("step")
    val_miou: float | None = _make_optional_field("val mIoU")
    imported_from: str | None = _make_optional_field("imported from")
    imported_steps: str | None = _make_optional_field("steps")
    """The training iteration that an MMSegmentation checkpoint records."""


class ModelCard(FrozenModel):
    """Everything that defines a model except its weights. Field names are JSON keys in the checkpoint."""

    architecture: Architecture
    classes: tuple[str, ...] = Field(min_length=2, max_length=NO_DATA)
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
    ndvi_mean_std: tuple[float, PositiveFloat] = (0, 255)
    """Normalization of the NDVI input channel, which is encoded as (NDVI + 1) / 2 × 255."""
    pixel_sizes: tuple[PositiveFloat, PositiveFloat] | None = None
    """Minimum and maximum pixel size of the training data, in metres."""
    writes: int | None = 0
    """Number of crops or cells written to the bank. None for an imported checkpoint, which does not record it."""
    familiarity_width: ChannelCount | None = None
    """Feature width of the out-of-distribution detector. None if the model has no detector."""
    lessons: tuple[CorrectionConfig, ...] = ()
    origin: ModelOrigin = ModelOrigin()
    about: dict[str, str] = Field(default_factory=dict)
    """Documentation by topic: training data and licences, metrics, and limitations."""

    @property
    def supports_bfloat16(self) -> bool:
        """False with correction heads: bfloat16 cannot separate the features of nearby annotations."""
        return self.architecture.family_spec.supports_bfloat16 and not self.lessons

    @property
    def display_name(self) -> str:
        parts = [self.architecture.display_name]
        memory = self.architecture.memory
        if memory is not None and memory.reads and self.writes == 0:
            parts.append("bank never written")
        annotation_count = sum(config.count for config in self.lessons)
        if annotation_count:
            parts.append("taught 1 example" if annotation_count == 1 else f"taught {annotation_count} examples")
        return ", ".join(parts)
