"""Cross-entropy and Dice losses. Unlike in the authors' release, ignored pixels contribute to neither."""

from torch import Tensor

from gmb.training import distributed


def compute_segmentation_losses(
    logits: Tensor, targets: Tensor, class_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy and the Dice loss.

    Args:
        logits: Shape (N, classes, H, W).
        targets: The fraction of each pixel that each class covers, in the same shape. All 0 at ignored pixels.
        class_weights: Shape (classes,). Applies only to the cross-entropy.
    """
    valid_fraction = targets.sum(dim=1, keepdim=True)
    log_probabilities = logits.float().log_softmax(dim=1)
    weighted_targets = targets if class_weights is None else targets * class_weights[:, None, None]
    cross_entropy = -(log_probabilities * weighted_targets).sum() / distributed.all_reduce_mean(
        weighted_targets.sum()
    ).clamp(min=1e-6)

    # Milletari et al. (2016), with smoothing 1, for each sample and class.
    probabilities = log_probabilities.exp() * valid_fraction
    intersection = (probabilities * targets).sum(dim=(2, 3))
    denominator = (probabilities.square() + targets).sum(dim=(2, 3))
    return cross_entropy, (1 - (2 * intersection + 1) / (denominator + 1)).mean()
