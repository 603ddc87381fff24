"""A study's results: means over seeds, and paired differences from the baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from gmb.experiments.plans import StudyVariant
from gmb.storage.process_state import ExecutionState
from gmb.tables import Cell, Table
from gmb.training.run_directory import RunStatus


@dataclass(frozen=True)
class VariantResult:
    variant: StudyVariant
    model_name: str
    miou_by_seed: dict[int, float]
    """The mIoU of each finished run, by seed offset."""
    mean_metrics: dict[str, float]
    mean_difference: float | None
    confidence_interval: tuple[float, float] | None
    notes: list[str]


def compute_paired_difference(
    scores: Mapping[int, float], baseline_scores: Mapping[int, float]
) -> tuple[float | None, tuple[float, float] | None]:
    """Return the mean paired difference over the common seeds, and its 95% Student's t confidence interval."""
    differences = [scores[seed] - baseline_scores[seed] for seed in scores if seed in baseline_scores]
    if len(differences) < 2:
        return (differences[0] if differences else None), None
    from scipy.special import stdtrit

    mean = fmean(differences)
    margin = float(stdtrit(len(differences) - 1, 0.975)) * stdev(differences) / len(differences) ** 0.5
    return mean, (mean - margin, mean + margin)


def compute_variant_results(
    variants: Sequence[StudyVariant], statuses: Sequence[Sequence[RunStatus]]
) -> list[VariantResult]:
    """Summarize each variant's runs. `statuses` is indexed by variant, then by seed offset."""
    results: list[VariantResult] = []
    for variant, variant_statuses in zip(variants, statuses, strict=True):
        scores = {
            seed: status.best
            for seed, status in enumerate(variant_statuses)
            if status.state == ExecutionState.FINISHED and status.best
        }
        miou_by_seed = {seed: best.miou for seed, best in scores.items()}
        values_by_metric: dict[str, list[float]] = {}
        for best in scores.values():
            per_class = {f"IoU {name}": metrics.iou for name, metrics in best.classes.items()}
            for name, value in ({"mIoU": best.miou, "mDice": best.mean_dice} | per_class).items():
                values_by_metric.setdefault(name, []).extend([] if value is None else [value])
        difference, interval = (
            compute_paired_difference(miou_by_seed, results[0].miou_by_seed) if results else (None, None)
        )
        notes = [] if results else ["baseline"]
        if difference is not None and interval is None:
            notes.append("one seed gives no interval")
        if len(scores) < len(variant_statuses):
            notes.append(f"{len(scores)} of {len(variant_statuses)} runs finished")
        notes += dict.fromkeys(
            f"failed: {status.error}" for status in variant_statuses if status.state == ExecutionState.FAILED
        )
        model = " / ".join(dict.fromkeys(best.model_name for best in scores.values()))
        means = {name: fmean(values) for name, values in values_by_metric.items() if values}
        results.append(VariantResult(variant, model, miou_by_seed, means, difference, interval, notes))
    return results


def build_results_table(results: Sequence[VariantResult]) -> Table:
    per_class = dict.fromkeys(name for result in results for name in result.mean_metrics if name.startswith("IoU "))
    published = dict.fromkeys(name for result in results for name in result.variant.paper)
    rows: list[dict[str, Cell]] = [
        {
            "variant": result.variant.name,
            "seeds": len(result.miou_by_seed),
            "mIoU": result.mean_metrics.get("mIoU"),
            "difference": result.mean_difference,
            "95% from": result.confidence_interval[0] if result.confidence_interval else None,
            "95% to": result.confidence_interval[1] if result.confidence_interval else None,
            **{name: result.mean_metrics.get(name) for name in ("mDice", *per_class)},
            **{f"paper's {name}": result.variant.paper.get(name) for name in published},
            "model": result.model_name,
            "note": "; ".join(result.notes),
        }
        for result in results
    ]
    return Table(rows)
