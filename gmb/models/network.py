"""The segmentation model: an encoder, a decoder and, in GMBFormer, a memory between them."""

from collections.abc import Sequence
from importlib import import_module

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from gmb.classes import get_default_class_names
from gmb.errors import ModelError, format_validation_error
from gmb.models.correction_head import CorrectionHead
from gmb.models.layers import one_hot_encode, upsample_like
from gmb.models.memory.base import MemoryModule
from gmb.models.memory.prototype import PrototypeMemory
from gmb.models.memory.voting import VotingMemory
from gmb.models.metadata import ModelCard
from gmb.models.ood import OodDetector, concatenate_stage_features
from gmb.models.registry import MEMORY_STAGE, MemoryConfig, get_architecture

_MEMORY_CLASSES: dict[str, type[MemoryModule]] = {"published": PrototypeMemory, "voting": VotingMemory}


class SegmentationModel(nn.Module):
    """Map normalized images (N, 3, H, W) to logits (N, classes, H, W). In training, NDVI gates the memory writes."""

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card = card
        architecture = card.architecture
        memory_config = architecture.memory
        family = import_module(f"gmb.models.families.{architecture.family_spec.module_name}")
        self.encoder, self.decoder = family.build_encoder_decoder(architecture, len(card.classes))
        self.memory = _build_memory(card, memory_config, MEMORY_STAGE) if memory_config else None
        self.memory_at = nn.ModuleDict(
            {str(stage): _build_memory(card, memory_config, stage) for stage in memory_config.extra_stages}
            if memory_config
            else {}
        )
        self.familiarity = OodDetector(card.familiarity_width) if card.familiarity_width else None
        self.lessons = nn.ModuleList(CorrectionHead(config, len(card.classes)) for config in card.lessons)

    @property
    def memories_by_stage(self) -> dict[int, MemoryModule]:
        """The memory modules, keyed by the zero-based index of their encoder stage."""
        memories = {str(MEMORY_STAGE): self.memory, **self.memory_at}
        return {int(stage) - 1: memory for stage, memory in memories.items() if isinstance(memory, MemoryModule)}

    def forward(self, images: Tensor, ndvi: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        """Return full-resolution logits. Training a voting memory also needs `labels`: class indices (N, H, W)."""
        stages = self.encoder(images)
        if self.training:
            self.write_memories(
                stages, ndvi, None if labels is None else one_hot_encode(labels, len(self.card.classes))
            )
        return upsample_like(self.decode_features(stages), images)

    def forward_inference(self, images: Tensor) -> Tensor:
        """Return the logits at the decoder's output stride.

        A model with an out-of-distribution detector appends its score as one more channel; above 1 is an outlier.
        """
        stages = self.encoder(images)
        logits = self.decode_features(stages)
        if self.familiarity is None:
            return logits
        return torch.cat([logits, upsample_like(self.familiarity(concatenate_stage_features(stages)), logits)], dim=1)

    def write_memories(self, stages: Sequence[Tensor], gate_index: Tensor | None, labels: Tensor | None) -> None:
        for index, memory in self.memories_by_stage.items():
            # Skipping the write would silently leave the bank at its random initialization.
            if gate_index is None:
                raise ModelError("Training GMBFormer needs the crops' NDVI: call model(images, ndvi).")
            memory.write_slots(stages[index], gate_index, labels)

    def decode_features(self, stages: Sequence[Tensor]) -> Tensor:
        memories = self.memories_by_stage
        logits = self.decoder(
            [memories[index](stage) if index in memories else stage for index, stage in enumerate(stages)]
        )
        for index, memory in memories.items():
            if (votes := memory.compute_votes(stages[index])) is not None:
                logits = logits + upsample_like(votes, logits)
        for correction_head in self.lessons:
            logits = correction_head(stages, logits)
        return logits

    def get_current_card(self) -> ModelCard:
        """Return the model card with the memory's current write count."""
        write_count = 0 if self.memory is None else int(self.memory.writes.sum())
        return self.card.model_copy(update={"writes": write_count}) if write_count else self.card

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert uint8 pixels (N, H, W, channels) to the normalized input of `forward`."""
        card = self.card
        channels = card.architecture.input_channel_count
        mean = torch.tensor((*card.mean, card.ndvi_mean_std[0])[:channels], device=pixels.device)
        std = torch.tensor((*card.std, card.ndvi_mean_std[1])[:channels], device=pixels.device)
        return (pixels.permute(0, 3, 1, 2).float() - mean[:, None, None]) / std[:, None, None]


def _build_memory(card: ModelCard, memory_config: MemoryConfig, stage: int) -> MemoryModule:
    width = card.architecture.widths[stage - 1]
    return _MEMORY_CLASSES[memory_config.rule](width, memory_config, len(card.classes))


def build_model(architecture: str, classes: int | Sequence[str] = 2) -> SegmentationModel:
    """Build a model with random weights, in eval mode.

    Args:
        architecture: A registered name, such as `gmbformer-b4`.
        classes: The class count, or the class names.
    """
    class_names = get_default_class_names(classes) if isinstance(classes, int) else tuple(classes)
    try:
        return SegmentationModel(ModelCard(architecture=get_architecture(architecture), classes=class_names)).eval()
    except ValidationError as error:
        raise ModelError(f"Cannot build {architecture}: {format_validation_error(error)}.") from error
