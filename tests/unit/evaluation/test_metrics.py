"""Segmentation metrics and their JSON form."""

import json

import numpy as np
import pytest

from gmb.evaluation.metrics import EvaluationResult, SegmentationMetrics

COUNTS = np.array([[6, 2, 0], [1, 1, 0], [0, 0, 0]])
CLASS_NAMES = ("background", "lawn", "tree")


def test_absent_class_is_excluded_from_the_means():
    metrics = SegmentationMetrics.from_confusion_matrix(COUNTS, CLASS_NAMES)
    assert metrics.classes["tree"].iou is None
    assert metrics.miou == pytest.approx(100 * (6 / 9 + 1 / 4) / 2)
    assert metrics.overall_accuracy == pytest.approx(70)
    assert metrics.kappa == pytest.approx(100 * (0.7 - 0.62) / (1 - 0.62))


def test_empty_confusion_matrix_has_no_metrics():
    assert SegmentationMetrics.from_confusion_matrix(0 * COUNTS, CLASS_NAMES).miou is None


def test_evaluation_result_serializes_with_the_stored_keys():
    result = EvaluationResult.from_confusion_matrix(COUNTS, CLASS_NAMES, model_name="U-Net", split="val")
    values = json.loads(result.model_dump_json())
    class_keys = ["IoU", "Acc", "Dice", "Fscore", "Precision", "Recall"]
    assert set(values) == {"model", "split", "aAcc", "kappa", "classes", "pixels", *(f"m{key}" for key in class_keys)}
    assert list(values["classes"]["lawn"]) == class_keys
    assert EvaluationResult.model_validate(values) == result
