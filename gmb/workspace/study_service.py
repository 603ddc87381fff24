"""Study templates, plan previews, and the state of the workspace's studies."""

from collections.abc import Mapping
from dataclasses import dataclass

from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import ConfigError, WorkspaceError
from gmb.experiments.plans import StudyVariant
from gmb.experiments.study import Study, StudyConfig
from gmb.storage.process_state import ExecutionState
from gmb.training.run_directory import RunDirectory
from gmb.workspace.dataset_service import get_gate_preview
from gmb.workspace.run_service import TrainingTemplate, ensure_dataset_entry, list_studies
from gmb.workspace.workspace import Workspace

_MAX_PLOTTED_VARIANTS = 4


@dataclass(frozen=True)
class StudyTemplate:
    """The initial values of the form for a new study."""

    label: str
    training: TrainingTemplate
    plan_name: str
    seed_count: int


def _make_b4_pair_template(label: str, recipe_name: str, overrides: Mapping[str, object]) -> StudyTemplate:
    return StudyTemplate(label, TrainingTemplate("gmbformer-b4", recipe_name, overrides), "twin", seed_count=1)


B4_PAIR_TEMPLATES = {
    "b4-pair-short": _make_b4_pair_template(
        "Short: 400 steps. This is not the paper's schedule",
        "quick",
        {"steps": 400, "learning_rate": 3e-4, "warm_up": 40, "validate_every": 400},
    ),
    "b4-pair-paper": _make_b4_pair_template("The paper's: 320,000 steps", "paper", {}),
}
"""SegFormer-B4 and GMBFormer-B4 with the same data, seed and recipe, by study name."""


@dataclass(frozen=True)
class VariantPreview:
    """What is known about a variant before it is trained."""

    variant: StudyVariant
    gate_pass_rate: float | None = None
    error: ConfigError | None = None
    """Why the variant cannot be trained on the dataset."""


def preview_variants(workspace: Workspace, dataset: SegmentationDataset, config: StudyConfig) -> list[VariantPreview]:
    """Check each variant against `dataset`, and estimate its gate's pass rate."""
    previews = []
    for variant in config.variants:
        try:
            gate_preview = get_gate_preview(workspace, dataset, variant.build_training_config(config.request))
        except ConfigError as error:
            previews.append(VariantPreview(variant, error=error))
        else:
            previews.append(VariantPreview(variant, gate_preview.pass_rate if gate_preview else None))
    return previews


def is_finished_pair(study: Study) -> bool:
    """Return whether `study` has finished and has exactly two variants."""
    return len(study.load_config().variants) == 2 and study.is_finished


def select_pair_for_comparison(workspace: Workspace, study_name: str) -> None:
    """Select the first seed of a pair's second variant as model A, its baseline as model B, and their dataset."""
    study = next((study for study in list_studies(workspace) if study.directory.name == study_name), None)
    if study is None or not is_finished_pair(study):
        raise WorkspaceError(f"The workspace has no finished study with two variants named {study_name!r}.")
    config = study.load_config()
    baseline_runs, variant_runs = study.get_runs_by_variant(config)
    workspace.set_selection("Model", workspace.get_run_id(variant_runs[0].path))
    workspace.set_selection("Model B", workspace.get_run_id(baseline_runs[0].path))
    workspace.set_selection("Subject", f"data {ensure_dataset_entry(workspace, config.request).id}")


def get_running_runs(study: Study) -> dict[str, RunDirectory]:
    """Return the runs that are training now, by variant name."""
    return {
        name: run
        for name, runs in _get_runs_by_variant_name(study).items()
        for run in runs
        if run.get_status().state == ExecutionState.RUNNING
    }


def get_first_seed_runs(study: Study) -> dict[str, RunDirectory]:
    """Return the first seed's run of the first four variants, by variant name."""
    return {name: runs[0] for name, runs in list(_get_runs_by_variant_name(study).items())[:_MAX_PLOTTED_VARIANTS]}


def _get_runs_by_variant_name(study: Study) -> dict[str, list[RunDirectory]]:
    config = study.load_config()
    return dict(zip((variant.name for variant in config.variants), study.get_runs_by_variant(config), strict=True))
