"""Detect conditions that bias a model comparison."""

from collections.abc import Sequence

from gmb.datasets.samples import Sample
from gmb.errors import format_list
from gmb.models.metadata import ModelCard
from gmb.models.registry import MEMORY_SETTINGS

_IGNORED_SETTINGS = {"arch", *MEMORY_SETTINGS, "threads", "device", "feature_cache"}


def describe_training_differences(cards: Sequence[ModelCard]) -> list[str]:
    """Return a warning for each way in which two models were trained differently."""
    first, second = (card.origin for card in cards)
    if first.recipe is None or second.recipe is None:
        return ["At least one model does not record how it was trained, so their recipes may differ."]
    differences = [
        f"{key} {value} and {second.recipe[key]}"
        for key, value in first.recipe.items()
        if key not in _IGNORED_SETTINGS and value != second.recipe.get(key, value)
    ]
    caveats = [f"The recipes differ: {format_list(differences)}."] if differences else []
    if (
        first.training_fingerprints != second.training_fingerprints
        or first.label_schema_name != second.label_schema_name
    ):
        caveats.append("They were trained on different images or labels.")
    if any(card.lessons for card in cards):
        caveats.append("Taught examples inflate a model's scores in the area that they came from.")
    return caveats


def describe_data_leakage(name: str, card: ModelCard, samples: Sequence[Sample]) -> list[str]:
    """Return warnings if the model was trained or validated on any of `samples`."""
    fingerprints_by_usage = {
        "was trained on": card.origin.training_fingerprints,
        "had its checkpoint chosen on": card.origin.validation_fingerprints,
    }
    caveats = []
    for usage, fingerprints in fingerprints_by_usage.items():
        if fingerprints and (seen_count := sum(sample.fingerprint in fingerprints for sample in samples)):
            images = f"at least {seen_count} of these {len(samples)} images"
            caveats.append(f"{name} {usage} {images}, which inflates its scores.")
    return caveats
