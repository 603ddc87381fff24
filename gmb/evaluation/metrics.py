"""Segmentation metrics from a confusion matrix that is summed over all images."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from gmb.classes import NO_DATA
from gmb.config import BaseConfig


class ResultModel(BaseConfig):
    """An immutable result whose JSON keys are its fields' aliases."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ClassMetrics(ResultModel):
    """One class's metrics in percent. An undefined metric is None. The keys are MMSegmentation's."""

    iou: Annotated[float | None, Field(alias="IoU")]
    accuracy: Annotated[float | None, Field(alias="Acc")]
    dice: Annotated[float | None, Field(alias="Dice")]
    f1: Annotated[float | None, Field(alias="Fscore")]
    precision: Annotated[float | None, Field(alias="Precision")]
    recall: Annotated[float | None, Field(alias="Recall")]


class SegmentationMetrics(ResultModel):
    """Metrics in percent. An undefined metric is None, and is excluded from the means over classes."""

    overall_accuracy: Annotated[float | None, Field(alias="aAcc")]
    miou: Annotated[float | None, Field(alias="mIoU")]
    mean_accuracy: Annotated[float | None, Field(alias="mAcc")]
    mean_dice: Annotated[float | None, Field(alias="mDice")]
    mean_f1: Annotated[float | None, Field(alias="mFscore")]
    mean_precision: Annotated[float | None, Field(alias="mPrecision")]
    mean_recall: Annotated[float | None, Field(alias="mRecall")]
    kappa: float | None
    classes: dict[str, ClassMetrics]
    pixel_count: Annotated[int, Field(alias="pixels")]

    @classmethod
    def from_confusion_matrix(cls, counts: NDArray, class_names: Sequence[str], **fields: object) -> Self:
        """Compute the metrics of `counts`, of shape (true class, predicted class). `fields` are a subclass's."""
        correct = np.diag(counts)
        true = counts.sum(axis=1)
        predicted = counts.sum(axis=0)
        total = counts.sum()
        with np.errstate(invalid="ignore"):
            precision = 100 * correct / predicted
            recall = 100 * correct / true
            per_class = {
                "IoU": 100 * correct / (true + predicted - correct),
                "Acc": recall,
                "Dice": 200 * correct / (true + predicted),
                "Fscore": 2 * precision * recall / (precision + recall),
                "Precision": precision,
                "Recall": recall,
            }
            agreement = correct.sum() / total
            chance_agreement = (predicted / total) @ (true / total)
            kappa = (agreement - chance_agreement) / (1 - chance_agreement)
        return cls.model_validate(
            {
                "aAcc": replace_nan(100 * agreement),
                **{f"m{key}": compute_defined_mean(values) for key, values in per_class.items()},
                "kappa": replace_nan(100 * kappa),
                "classes": {
                    name: {key: replace_nan(values[index]) for key, values in per_class.items()}
                    for index, name in enumerate(class_names)
                },
                "pixels": int(total),
                **fields,
            }
        )


class EvaluationResult(SegmentationMetrics):
    """A model's metrics on a split with at least one labeled pixel. Runs store it for their best checkpoint."""

    overall_accuracy: Annotated[float, Field(alias="aAcc")]
    miou: Annotated[float, Field(alias="mIoU")]
    mean_dice: Annotated[float, Field(alias="mDice")]
    model_name: Annotated[str, Field(alias="model")]
    split: str


def compute_confusion_matrix(labels: NDArray, predictions: NDArray, class_count: int) -> NDArray[np.int64]:
    """Count pixels by (true class, predicted class), except those that are `NO_DATA` in either array."""
    is_valid = (labels != NO_DATA) & (predictions != NO_DATA)
    pairs = labels[is_valid].astype(np.intp) * class_count + predictions[is_valid]
    return np.bincount(pairs, minlength=class_count**2).reshape(class_count, class_count)


def compute_defined_mean(values: NDArray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def replace_nan(value: float) -> float | None:
    """Return None for NaN, which JSON cannot represent."""
    return None if np.isnan(value) else float(value)
