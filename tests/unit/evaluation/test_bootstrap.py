"""The paired bootstrap interval of a difference in mIoU."""

import numpy as np
import pytest

from gmb.evaluation.bootstrap import run_paired_bootstrap


def make_confusion_matrices(accuracies):
    """Return confusion matrices of shape (units, 2 models, 2, 2), each of a million pixels."""
    correct = np.round(np.array(accuracies) * 500_000).astype(int)
    return np.moveaxis(np.array([[correct, 500_000 - correct], [500_000 - correct, correct]]), (0, 1), (2, 3))


def test_bootstrap_is_paired():
    accuracies = np.linspace(0.6, 0.95, 12)
    result = run_paired_bootstrap(make_confusion_matrices(np.c_[accuracies + 0.01, accuracies]), "scenes")
    lower_bound, upper_bound = result.interval
    assert 0 < lower_bound < result.miou_difference < upper_bound < 2
    assert "excludes zero" in result.format_summary("A", "B")


def test_interval_includes_zero_when_one_scene_causes_the_difference():
    result = run_paired_bootstrap(make_confusion_matrices([(0.99, 0.7), *[(0.8, 0.81)] * 7]), "scenes")
    assert result.interval[0] < 0 < result.miou_difference
    assert "includes zero" in result.format_summary("A", "B")


def test_summary_does_not_depend_on_model_order():
    accuracies = np.linspace(0.6, 0.95, 12)
    matrices = make_confusion_matrices(np.c_[accuracies + 0.01, accuracies])
    expected = run_paired_bootstrap(matrices, "scenes").format_summary("A", "B")
    assert run_paired_bootstrap(matrices[:, ::-1], "scenes").format_summary("B", "A") == expected


@pytest.mark.slow
def test_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    results = [
        run_paired_bootstrap(make_confusion_matrices(rng.normal(0.8, 0.03, (8, 2))), "scenes") for _ in range(300)
    ]
    assert 0.91 < np.mean([result.interval[0] < 0 < result.interval[1] for result in results]) < 0.99
