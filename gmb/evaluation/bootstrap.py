"""A paired bootstrap confidence interval for the difference in mIoU between two models."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_BOOTSTRAP_UNITS = 5
_RESAMPLE_COUNT = 4000


class BootstrapResult(NamedTuple):
    """A difference in mIoU. Its 95% confidence interval is None if there are too few units."""

    miou_difference: float
    """The first model's mIoU minus the second's, in percentage points."""
    interval: tuple[float, float] | None
    unit_count: int
    unit_name: str

    def format_summary(self, first_name: str, second_name: str) -> str:
        """Describe the difference and its confidence interval."""
        if self.miou_difference > 0:
            summary = f"{first_name} is {self.miou_difference:.2f} mIoU ahead of {second_name}"
        elif self.miou_difference < 0:
            summary = f"{second_name} is {-self.miou_difference:.2f} mIoU ahead of {first_name}"
        else:
            summary = f"{first_name} and {second_name} score the same"
        if self.interval is None:
            requirement = f"an interval needs {MIN_BOOTSTRAP_UNITS} {self.unit_name}, not {self.unit_count}"
            return f"{summary}. That may be chance: {requirement}."
        sign = 1 if self.miou_difference >= 0 else -1
        low, high = sorted(sign * bound for bound in self.interval)
        if low > 0 or high < 0:
            conclusion = "excludes zero, so the lead should hold in other places like these"
        else:
            conclusion = "includes zero, so other places like these could put either one ahead"
        return (
            f"{summary}. The 95% interval over {self.unit_count} {self.unit_name}, {low:.2f} to {high:.2f}, "
            f"{conclusion}. "
            "This compares two checkpoints: only a study over several seeds compares their architectures."
        )


def run_paired_bootstrap(confusion_matrices: NDArray, unit_name: str) -> BootstrapResult:
    """Resample the same units for both models, and return the interval of their mIoU difference.

    Args:
        confusion_matrices: Pixel counts, of shape (units, 2 models, true class, predicted class).
        unit_name: The plural name of the resampled units, such as `scenes`.
    """
    intersection = np.diagonal(confusion_matrices, axis1=2, axis2=3)
    union = confusion_matrices.sum(axis=2) + confusion_matrices.sum(axis=3) - intersection

    def compute_differences(weights: NDArray) -> NDArray:
        with np.errstate(invalid="ignore"):
            scores = np.nanmean(np.tensordot(weights, intersection, 1) / np.tensordot(weights, union, 1), axis=-1)
        return 100 * (scores[..., 0] - scores[..., 1])

    unit_count = len(confusion_matrices)
    difference = float(compute_differences(np.ones(unit_count)))
    if unit_count < MIN_BOOTSTRAP_UNITS:
        return BootstrapResult(difference, None, unit_count, unit_name)
    from scipy.special import ndtr, stdtrit

    rng = np.random.default_rng(0)
    resampled = np.concatenate(
        [
            compute_differences(rng.multinomial(unit_count, np.full(unit_count, 1 / unit_count), 100).astype(float))
            for _ in range(_RESAMPLE_COUNT // 100)
        ]
    )
    # Plain percentiles are too narrow for few units. These are widened as in Hesterberg (2015).
    tail = ndtr(-np.sqrt(unit_count / (unit_count - 1)) * stdtrit(unit_count - 1, 0.975))
    low, high = np.quantile(resampled, [tail, 1 - tail]).tolist()
    return BootstrapResult(difference, (low, high), unit_count, unit_name)
