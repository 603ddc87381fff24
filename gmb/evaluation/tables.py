"""Format evaluation results as tables."""

from gmb.evaluation.comparison_result import ComparisonResult
from gmb.evaluation.metrics import SegmentationMetrics
from gmb.tables import Cell, Table

_OVERALL_TITLES = {
    "miou": "mIoU",
    "overall_accuracy": "accuracy (aAcc)",
    "mean_accuracy": "mAcc",
    "mean_dice": "mDice",
    "mean_f1": "mean F1",
    "mean_precision": "mPrecision",
    "mean_recall": "mRecall",
    "kappa": "kappa",
    "mean_boundary_iou": "mean boundary IoU",
}
_CLASS_TITLES = {"iou": "IoU", "boundary_iou": "boundary IoU", "precision": "precision", "recall": "recall", "f1": "F1"}
_CLASS_COLUMNS = ("IoU", "Dice", "Precision", "Recall")


def build_class_table(metrics: SegmentationMetrics) -> Table:
    """Return one row per class, and a row of means."""
    values = metrics.model_dump()
    rows = [
        {"class": name} | {key: class_values[key] for key in _CLASS_COLUMNS}
        for name, class_values in values["classes"].items()
    ]
    return Table([*rows, {"class": "mean"} | {key: values[f"m{key}"] for key in _CLASS_COLUMNS}])


def build_metrics_table(comparison: ComparisonResult) -> Table:
    """Return one row per metric, with both models' values and their difference."""
    rows = []
    for field, title in _OVERALL_TITLES.items():
        values = [getattr(model, field) for model in comparison.models]
        rows.append(_build_row(comparison, title, values, comparison.interval if field == "miou" else None))
    for field, title in _CLASS_TITLES.items():
        for class_name in comparison.classes:
            values = [getattr(model.classes[class_name], field) for model in comparison.models]
            rows.append(_build_row(comparison, f"{title}, {class_name}", values))
    return Table(rows)


def build_confusion_table(comparison: ComparisonResult) -> Table:
    """Return both models' confusion matrices, in pixels."""
    columns = [f"mapped as {name}" for name in comparison.classes]
    return Table(
        [
            {"model": model.name, "labelled": class_name, **dict(zip(columns, counts, strict=True))}
            for model in comparison.models
            for class_name, counts in zip(comparison.classes, model.confusion_matrix, strict=True)
        ]
    )


def _build_row(
    comparison: ComparisonResult, title: str, values: list[float | None], interval: tuple[float, float] | None = None
) -> dict[str, Cell]:
    first, second = values
    lower_bound, upper_bound = interval or (None, None)
    return {
        "metric (%)": title,
        f"A: {comparison.models[0].name}": first,
        f"B: {comparison.models[1].name}": second,
        "A - B": None if first is None or second is None else first - second,
        "95% from": lower_bound,
        "95% to": upper_bound,
    }
