"""Study plans: the papers' ablations and comparisons, two controls, or a grid over any settings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from gmb.config import BaseConfig
from gmb.errors import ConfigError, Parameter, format_list
from gmb.models.registry import ARCHITECTURES, MEMORY_SETTINGS, MemoryConfig, get_architecture
from gmb.training.config import TrainingConfig, check_config_keys, make_training_config, parse_overrides
from gmb.training.run_directory import RunConfig

MAX_VARIANTS = 256
_SAMPLING_KEYS = ("steps", "batch", "crop", "smallest_scale", "largest_scale", "colours", "pool")

# The variant's name, its family, its settings, and the paper's mIoU, mDice and IoU of green on Chengdu.
_ABLATIONS: list[tuple[str, str, dict[str, Any], tuple[float, float, float]]] = [
    ("M1 SegFormer, RGB", "segformer", {}, (87.40, 92.83, 84.75)),
    ("M2 SegFormer, NDVI as input", "segformer-ndvi", {}, (86.52, 91.97, 84.82)),
    ("M3 memory with no gate", "gmbformer", {"gate": "open"}, (87.37, 92.82, 85.64)),
    ("M4 full", "gmbformer", {}, (89.25, 94.31, 86.76)),
    ("τ = 0.1", "gmbformer", {"threshold": 0.1}, (87.61, 93.01, 85.96)),
    ("τ = 0.3", "gmbformer", {"threshold": 0.3}, (87.70, 93.10, 86.05)),
    ("τ = 0.5", "gmbformer", {"threshold": 0.5}, (87.53, 92.94, 85.88)),
    ("S = 32", "gmbformer", {"slots": 32}, (87.65, 93.05, 86.00)),
    ("S = 128", "gmbformer", {"slots": 128}, (87.74, 93.14, 86.09)),
    ("α = 0.9", "gmbformer", {"momentum": 0.9}, (88.06, 93.64, 86.28)),
    ("α = 0.999", "gmbformer", {"momentum": 0.999}, (87.58, 92.99, 85.93)),
]
_CONTROLS: dict[str, dict[str, Any]] = {
    "Bank frozen at its random start": {"gate": "shut"},
    "Fusing layer, no memory": {"gate": "shut", "reads": False},
}
# Each paper's comparison: the architecture, and its published mIoU (Chengdu's for GMBFormer).
_TABLES = {
    "gmbformer-table": {
        "segformer-b4": 87.40,
        "gmbformer-b4": 89.25,
        "swin-upernet": 87.41,
        "mask2former": 86.12,
        "deeplabv3": 84.50,
    },
    "gformer-table": {
        "segformer-original-b4": 81.47,
        "gformer": 86.48,
        "segformer-original-b5": 83.23,
        "deeplabv3plus": 83.25,
        "unet": 80.41,
    },
}
_SMALL_ARCHITECTURES = {"gformer": "gformer-b0", "segformer-original-b5": "segformer-original-b1"}
PLAN_DESCRIPTIONS = {
    "paper": "GMBFormer's eleven ablations",
    "gmbformer-table": "GMBFormer's comparison of five models",
    "gformer-table": "GFormer's comparison of five models",
    "twin": "The architecture without its memory, and with it",
    "both-ideas": "The memory and GFormer's decoder, apart and together",
}


class StudyVariant(BaseConfig):
    name: str
    settings: dict[str, Any]
    paper: dict[str, float] = {}  # noqa: RUF012
    """The published metrics of the same variant."""

    def build_training_config(self, base: RunConfig, seed_offset: int = 0) -> TrainingConfig:
        """Apply the overrides of `base` and of this variant to the named recipe. `seed_offset` is added to the seed."""
        overrides = (
            {"arch": base.recipe.arch}
            | base.get_recipe_overrides()
            | self.settings
            | {"seed": base.recipe.seed + seed_offset}
        )
        return make_training_config(base.recipe_name, overrides)


class StudyPlan(BaseConfig):
    name: str | None = None
    grid: dict[str, list[str]] = {}  # noqa: RUF012
    controls: bool = False

    def build_variants(self, run_config: RunConfig) -> list[StudyVariant]:
        """Return the plan's variants. The first is the baseline."""
        if bool(self.name) == bool(self.grid):
            raise ConfigError("A study follows either a plan or a grid with at least one setting.")
        base = get_architecture(run_config.recipe.arch)
        size = (
            "b0"
            if base.family_spec.has_frozen_encoder
            else {"": "b4", "small": "b0"}.get(base.size_name, base.size_name)
        )
        if self.name == "paper" and base.family != "segformer":
            raise ConfigError(f"The plan paper ablates GMBFormer, and not {base.name}. Choose a gmbformer or a grid.")
        variants = (
            _build_named_plan(run_config.recipe, self.name, size) if self.name else _build_grid(run_config, self.grid)
        )
        for key in run_config.get_recipe_overrides():
            if any(key in variant.settings for variant in variants):
                source = f"The plan {self.name}" if self.name else "The grid"
                raise ConfigError(f"{source} varies {key}, so it cannot also be set to one value. Remove one of them.")
        if self.controls:
            memory = base.memory or MemoryConfig()
            memory_arch = base.model_copy(update={"memory": memory, "ndvi_input": False}).name
            if memory_arch not in ARCHITECTURES:
                raise ConfigError(f"The controls ablate the memory, and {base.name} takes none.")
            controls = list(_CONTROLS.items())[: None if memory.rule_spec.has_fusion_layer else 1]
            variants += [
                StudyVariant(name=name, settings={"arch": memory_arch, **settings}) for name, settings in controls
            ]
        varied_keys = {key for variant in variants for key in variant.settings}
        configs = [variant.build_training_config(run_config) for variant in variants]
        if differing_keys := [
            key
            for key in _SAMPLING_KEYS
            if key not in varied_keys and len({getattr(config, key) for config in configs}) > 1
        ]:
            raise ConfigError(
                f"The recipes of these models differ in {format_list(differing_keys)}. Set each key to one value, "
                "or use the recipe gformer-paper, so that all variants train on the same crops."
            )
        return variants

    def to_cli_args(self) -> list[str]:
        axes = [f"--grid={key}={','.join(values)}" for key, values in self.grid.items()]
        return (axes or [f"--plan={self.name}"]) + (["--controls"] if self.controls else [])


def parse_grid(axes: Iterable[str]) -> dict[str, list[str]]:
    """Parse `KEY=VALUE,VALUE` strings into the values of each key."""
    grid: dict[str, list[str]] = {}
    for axis in axes:
        for key, values in parse_overrides([axis]).items():
            if ";" in values and "," in values:
                raise ConfigError(f"{key}={values} is ambiguous. Use decimal points, and commas between values.")
            grid.setdefault(key, []).extend(
                value.strip() for value in values.replace(";", ",").split(",") if value.strip()
            )
    return grid


def _build_named_plan(base: TrainingConfig, plan: str, size: str) -> list[StudyVariant]:
    if plan not in PLAN_DESCRIPTIONS:
        raise ConfigError(
            t"There is no plan {plan!r}. Choose one of: {', '.join(PLAN_DESCRIPTIONS)}; or give a {Parameter('grid')}."
        )
    if plan == "twin":
        architecture = get_architecture(base.arch)
        if architecture.memory is None:
            raise ConfigError(f"The plan twin removes the memory, and {architecture.name} has none. Use a gmbformer.")
        names = architecture.model_copy(update={"memory": None}).name, architecture.name
        return [StudyVariant(name=arch, settings={"arch": arch}) for arch in names]
    if memory_keys := [key for key in MEMORY_SETTINGS if key in base.get_overrides()]:
        raise ConfigError(
            f"The plan {plan} uses the published memory, so {format_list(memory_keys)} cannot be set. Use a grid."
        )
    if plan == "both-ideas":
        stems = ("segformer", "gmbformer", "gformer", "gformer-memory")
        return [StudyVariant(name=f"{stem}-{size}", settings={"arch": f"{stem}-{size}"}) for stem in stems]
    if plan in _TABLES:
        scores = {
            (arch if size == "b4" else _get_small_architecture(arch)): score for arch, score in _TABLES[plan].items()
        }
        return [
            StudyVariant(name=arch, settings={"arch": arch}, paper={"mIoU": score}) for arch, score in scores.items()
        ]
    return [
        StudyVariant(
            name=name,
            settings={"arch": f"{family}-{size}", **overrides},
            paper=dict(zip(("mIoU", "mDice", "IoU of green"), metrics, strict=True)),
        )
        for name, family, overrides, metrics in _ABLATIONS
    ]


def _get_small_architecture(arch: str) -> str:
    return _SMALL_ARCHITECTURES.get(arch) or (arch.replace("-b4", "-b0") if arch.endswith("-b4") else f"{arch}-small")


def _build_grid(base: RunConfig, grid: Mapping[str, Sequence[str]]) -> list[StudyVariant]:
    check_config_keys(grid, TrainingConfig)
    if "seed" in grid:
        raise ConfigError(
            t"A grid cannot vary seed: all variants use the same seeds. Set their count with {Parameter('seeds')}."
        )
    if not 0 < (variant_count := math.prod(map(len, grid.values()))) <= MAX_VARIANTS:
        raise ConfigError(
            f"The grid has {variant_count} variants. Give each setting a value, and at most {MAX_VARIANTS} in all."
        )
    variants = {}
    for values in product(*grid.values()):
        raw_values = dict(zip(grid, values, strict=True))
        config = StudyVariant(name="", settings=raw_values).build_training_config(base)
        overrides = {key: getattr(config, key) for key in grid}
        # The name decides the directory of the variant's runs, and stored studies name `start` as it was typed.
        name = ", ".join(f"{key}={raw_values[key] if key == 'start' else value}" for key, value in overrides.items())
        variants[name] = StudyVariant(name=name, settings=overrides)
    configs = [variant.build_training_config(base) for variant in variants.values()]
    if not any(config.resolve_architecture().memory for config in configs):
        for config in configs:
            config.check_has_memory()
    return list(variants.values())
