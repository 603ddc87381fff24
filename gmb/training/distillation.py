"""Knowledge distillation from a teacher's class probabilities and features."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gmb.class_mapping import ClassMapping
from gmb.errors import ModelError, Parameter, RunError
from gmb.models.layers import upsample_like
from gmb.models.loading import load_model
from gmb.models.metadata import ModelCard
from gmb.models.network import SegmentationModel
from gmb.progress import ProgressCallback, ignore_progress
from gmb.training import distributed
from gmb.training.config import TrainingConfig

_RIDGE_FACTOR = 0.01


def load_teacher(
    config: TrainingConfig, student: ModelCard, progress: ProgressCallback = ignore_progress
) -> SegmentationModel | None:
    """Load the frozen teacher and check that it is compatible with `student`. Return None if there is none."""
    if config.teacher is None:
        return None
    try:
        teacher = load_model(config.teacher, progress)
    except ModelError as error:
        raise RunError(t"Failed to load the teacher. {error}") from error
    make_class_merge_matrix(teacher.card, student)
    if teacher.card.architecture.ndvi_input:
        raise RunError(f"teacher={config.teacher} takes NDVI, but a teacher receives only RGB. Choose another.")
    return teacher.requires_grad_(requires_grad=False)


def make_class_merge_matrix(teacher: ModelCard, student: ModelCard) -> Tensor:
    """Return the (student classes, teacher classes) matrix that sums the teacher's probabilities per student class."""
    mapping = ClassMapping.from_source(teacher.classes, student.classes)
    if mapping is None:
        raise RunError(
            t"The teacher has the classes {', '.join(teacher.classes)}, and the labels have "
            t"{', '.join(student.classes)}. Use the teacher's class names with {Parameter('labels')}."
        )
    return torch.eye(len(student.classes))[:, mapping.indices[0]]


def compute_probability_loss(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Compute the cross-entropy against the teacher's `probabilities`, which are all 0 at nodata pixels."""
    total = -(upsample_like(logits, probabilities).log_softmax(dim=1) * probabilities).sum()
    return total / distributed.all_reduce_mean(probabilities.sum()).clamp(1e-6)


def compute_feature_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the fraction of the teacher's feature variance that a linear map of the student's leaves unexplained.

    The map is fitted to each batch by ridge regression, so there is no projection layer to train or save.
    """
    inputs = _center_and_flatten(student.float())
    targets = _center_and_flatten(interpolate(teacher.float(), student.shape[2:], mode="area"))
    with torch.no_grad():  # the gradient with respect to the optimal projection is zero
        gram = distributed.all_reduce_mean(inputs.T @ inputs)
        ridge = (_RIDGE_FACTOR * gram.diagonal().mean() + 1e-6) * torch.eye(len(gram), device=gram.device)
        projection = torch.linalg.solve(gram + ridge, distributed.all_reduce_mean(inputs.T @ targets))
    residual = (inputs @ projection - targets).square().sum()
    return residual / distributed.all_reduce_mean(targets.square().sum()).clamp(1e-6)


def _center_and_flatten(features: Tensor) -> Tensor:
    """Subtract the channel means of the global batch, and reshape (N, C, H, W) to (N * H * W, C)."""
    means = distributed.all_reduce_mean(features.mean(dim=(0, 2, 3), keepdim=True))
    return (features - means).permute(0, 2, 3, 1).flatten(0, 2)
