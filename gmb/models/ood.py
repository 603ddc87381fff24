"""Out-of-distribution (OOD) detection: the distance of encoder features from those of the training data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from gmb.models.layers import upsample_like

_SHRINKAGE = 0.01
_INLIER_QUANTILE = 0.95
"""Fraction of the training cells that score below 1."""


def concatenate_stage_features(stages: Sequence[Tensor]) -> Tensor:
    """Concatenate the first three stages at the third's resolution. Each stage alone misses some kinds of outlier."""
    *shallow, deep = stages[:3]
    pooled = (avg_pool2d(stage, round(int(stage.shape[2]) / int(deep.shape[2])), ceil_mode=True) for stage in shallow)
    return torch.cat([*(upsample_like(stage, deep) for stage in pooled), deep], dim=1).float()


class OodDetector(nn.Module):
    """Compute the Mahalanobis distance (N, 1, H, W), scaled so that out-of-distribution cells score above 1."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.zeros(width, width))

    def forward(self, features: Tensor) -> Tensor:
        whitened = (features.permute(0, 2, 3, 1) - self.centre) @ self.whitening
        return whitened.float().square().sum(dim=3).sqrt()[:, None]

    @torch.no_grad()
    def fit_distribution(self, cells: Tensor) -> None:
        """Fit the detector to the features `cells` (count, C).

        One half estimates the covariance and the other the threshold, which the first half would underestimate.
        """
        covariance_sample, threshold_sample = cells.float().tensor_split(2)
        self.centre.copy_(covariance_sample.mean(dim=0))
        variances, eigenvectors = torch.linalg.eigh(covariance_sample.double().T.cov(correction=0))
        self.whitening.copy_(eigenvectors / (variances + _SHRINKAGE * variances.mean() + 1e-12).sqrt())
        self.whitening /= self(threshold_sample[:, :, None, None]).quantile(_INLIER_QUANTILE).clamp(1e-6)
