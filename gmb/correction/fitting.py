"""Fit the logit shifts of a correction head. The network's weights do not change."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from gmb.models.correction_head import CorrectionHead

_RIDGE = 0.1
"""Limits each annotation's wide shift to 1 / `_RIDGE`, which bounds the effect of a wrong annotation."""
_ITERATION_COUNT = 200
_MARGIN = 1.5
"""The logit margin of the annotated class at its pixel, large enough to survive another backend's rounding."""
_OVERSHOOT = 1.3


class PointFeatures(NamedTuple):
    """The features of one pixel. Each row is one of the logit cells from which its prediction is interpolated."""

    interpolation_weights: Tensor
    logits: Tensor
    deep_features: Tensor
    context_features: Tensor
    fine_features: Tensor

    @property
    def feature_vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.deep_features, self.context_features, self.fine_features


def fit_correction_head(head: CorrectionHead, points: Sequence[PointFeatures], class_indices: Sequence[int]) -> Tensor:
    """Fit `head` in place, so that each of the K `points` is predicted as its class.

    Returns:
        A mask (K) of the points that still miss their class, because another class has the same features.
    """
    nearest_cells = [
        [features[int(point.interpolation_weights.argmax())] for features in point.feature_vectors] for point in points
    ]
    deep, context, fine = map(torch.stack, zip(*nearest_cells, strict=True))
    head.deep_keys = normalize(deep)
    head.around_keys = normalize(context)
    head.fine_keys = normalize(fine)
    head.peaks = deep.norm(dim=1)
    head.classes = torch.tensor(class_indices, dtype=torch.int64)
    wide, narrow = torch.stack([_interpolate_kernels(head, point) for point in points], dim=1)  # each K, K
    logits = torch.stack([point.interpolation_weights @ point.logits for point in points])  # K, classes
    targets = one_hot(head.classes, logits.shape[1]).float()
    head.wide = _fit_logistic_regression(wide, logits, targets)
    logits = logits + wide @ head.wide
    head.narrow = _enforce_margin(narrow, logits, targets)
    return _compute_margin(logits + narrow @ head.narrow, targets) < _MARGIN / 10


def _interpolate_kernels(head: CorrectionHead, point: PointFeatures) -> Tensor:
    """Return the wide and the narrow kernel between `point` and every annotation: (2, K)."""
    similarities = (features @ keys.T for features, keys in zip(point.feature_vectors, head.key_vectors, strict=True))
    return point.interpolation_weights @ torch.stack(head.compute_kernels(*similarities))


def _compute_margin(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits * targets).sum(dim=1) - logits.masked_fill(targets > 0, -torch.inf).amax(dim=1)


def _fit_logistic_regression(kernel: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Fit a kernel logistic regression on top of `logits`, as the fixed point of shifts = residuals / ridge."""
    shifts = torch.zeros_like(logits)
    damping = 1 / (1 + kernel.sum(dim=1, keepdim=True) / (2 * _RIDGE))
    for _ in range(_ITERATION_COUNT):
        shifts += damping * ((targets - (logits + kernel @ shifts).softmax(dim=1)) / _RIDGE - shifts)
    return shifts


def _enforce_margin(kernel: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the shifts that raise each point's margin to at least `_MARGIN`."""
    shifts = torch.zeros_like(logits)
    inverse = torch.linalg.pinv(kernel + 0.001 * torch.eye(len(kernel)))
    for _ in range(8):
        margin = _compute_margin(logits + kernel @ shifts, targets)
        shifts += inverse @ (targets * (_OVERSHOOT * (_MARGIN - margin).relu())[:, None])
    return shifts
