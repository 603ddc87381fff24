"""The losses of a batch, in one module so that `DistributedDataParallel` can wrap them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from gmb.models.layers import one_hot_encode, upsample_like
from gmb.models.network import SegmentationModel
from gmb.models.precision import enable_autocast
from gmb.training import distributed
from gmb.training.config import TrainingConfig
from gmb.training.distillation import compute_feature_loss, compute_probability_loss, make_class_merge_matrix
from gmb.training.losses import compute_segmentation_losses
from gmb.training.sampler import Batch

_COARSE_STRIDE = 4


class TrainingLoss(nn.Module):
    """Computes the losses, each scaled so that its mean over the ranks is the loss of the global batch."""

    def __init__(
        self,
        model: SegmentationModel,
        teacher: SegmentationModel | None,
        config: TrainingConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model = model
        self._teacher = teacher
        self._config = config
        self._device = device
        self._dtype = dtype
        self._class_merge_matrix = (
            make_class_merge_matrix(teacher.card, model.card).to(device) if teacher else torch.empty(0)
        )
        self._class_weights = torch.tensor(config.get_class_weights(len(model.card.classes)), device=device)

    def forward(self, batch: Batch, seed: int) -> dict[str, Tensor]:
        model = self.model
        config = self._config
        pixels, labels, gate_index, valid_mask, teacher_pixels = (
            torch.from_numpy(layer).to(self._device) for layer in batch
        )
        images = model.normalize_pixels(pixels)
        targets = one_hot_encode(labels, len(model.card.classes))
        coarse_targets = memory_targets = avg_pool2d(targets, _COARSE_STRIDE)
        with enable_autocast(self._device, self._dtype):
            stages = model.encoder(images)
            if model.card.architecture.family_spec.has_custom_loss:
                return {"loss": model.decoder.compute_loss(stages, labels)}
            if self._teacher:
                teacher_stages = self._teacher.encoder(self._teacher.normalize_pixels(teacher_pixels[..., :3]))
                probabilities = (
                    upsample_like(self._teacher.decode_features(teacher_stages).float(), coarse_targets)
                    .contiguous()
                    .softmax(dim=1)
                )
                probabilities = torch.einsum("st,nthw->nshw", self._class_merge_matrix, probabilities).float()
                probabilities *= valid_mask[:, None, ::_COARSE_STRIDE, ::_COARSE_STRIDE]
                memory_targets = coarse_targets + (1 - coarse_targets.sum(dim=1, keepdim=True)) * probabilities
            self._write_memories(stages, gate_index, memory_targets, seed)
            logits = model.decode_features(stages)
        logits = logits.float().contiguous()
        targets = coarse_targets if config.coarse_loss else targets
        cross_entropy, dice = compute_segmentation_losses(upsample_like(logits, targets), targets, self._class_weights)
        losses = {"cross_entropy": (1.0, cross_entropy), "dice": (config.dice_weight, dice)}
        if self._teacher:
            losses["teacher"] = config.teacher_weight, compute_probability_loss(logits, probabilities)
            losses["features"] = config.feature_weight, compute_feature_loss(stages[2], teacher_stages[2])
        total = torch.stack([weight * loss for weight, loss in losses.values()]).sum()
        return {"loss": total} | {name: loss for name, (_, loss) in losses.items()}

    def _write_memories(self, stages: list[Tensor], gate_index: Tensor, labels: Tensor, seed: int) -> None:
        """Write the global batch on every rank with the same seed, since no gradient synchronizes the banks."""
        if memories := self.model.memories_by_stage:
            global_stages = [
                distributed.all_gather(features) if stage_index in memories else features
                for stage_index, features in enumerate(stages)
            ]
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                self.model.write_memories(
                    global_stages, distributed.all_gather(gate_index), distributed.all_gather(labels)
                )
