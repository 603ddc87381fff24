"""The named recipes, as overrides of the `TrainingConfig` defaults."""

from typing import Any

from gmb.errors import ConfigError
from gmb.models.hub import HIGHEST_ACCURACY_MODEL
from gmb.models.registry import get_architecture

RECIPE_NAMES = ("quick", "transfer", "distil", "paper", "gformer-paper")
"""`transfer` is for generalization to other sensors, and `distil` adds a teacher to it.
`paper` follows the paper that evaluates the architecture. `gformer-paper` applies GFormer's to any architecture."""

_GMBFORMER = {
    "steps": 320_000,
    "batch": 2,
    "crop": 512,
    "validate_every": 32_000,
    "smallest_scale": 0.5,
    "largest_scale": 2,
    "class_cap": 0.75,
    "turns": False,
    "colours": "paper",
}
_GFORMER = {
    "steps": 100_000,
    "batch": 32,
    "smallest_scale": 1,
    "largest_scale": 1,
    "colours": "none",
    "dice_weight": 0,
    "class_weights": "gformer",
}

_PAPER_SCHEDULES: dict[str, dict[str, Any]] = {"gmbformer": _GMBFORMER, "gformer": _GFORMER}
_TRANSFER = {"steps": 5000, "pool": 6000, "colours": "strong", "coarse_loss": True, "smallest_scale": 1 / 3}
_QUICK_EXTENSIONS: dict[str, dict[str, Any]] = {
    "quick": {},
    "transfer": _TRANSFER,
    "distil": _TRANSFER | {"teacher": HIGHEST_ACCURACY_MODEL},
}


def get_recipe_overrides(name: str, architecture_name: str) -> dict[str, object]:
    """Return the settings in which the recipe `name` differs from the defaults, for one architecture."""
    if name not in RECIPE_NAMES:
        raise ConfigError(f"There is no recipe {name!r}. Choose one of: {', '.join(RECIPE_NAMES)}.")
    family_spec = get_architecture(architecture_name).family_spec
    if name in _QUICK_EXTENSIONS:
        return {**family_spec.quick_overrides, **_QUICK_EXTENSIONS[name]}
    paper = "gformer" if name == "gformer-paper" else family_spec.paper
    return {**_PAPER_SCHEDULES[paper], **family_spec.paper_optimizer}
