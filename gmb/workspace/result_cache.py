"""Cached results of background `gmb compare`, `gmb memory` and `gmb cost` jobs."""

import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import override

from pydantic import TypeAdapter, ValidationError

import gmb
from gmb.class_mapping import ClassMerges, format_merges
from gmb.datasets.layouts import get_dataset_signature
from gmb.diagnostics.results import MemoryDiagnostics
from gmb.evaluation.comparison_result import ComparisonResult
from gmb.evaluation.profiling import ModelProfile
from gmb.geo.integrity import is_complete_raster
from gmb.jobs.queue import Job
from gmb.models.hub import compute_model_digest
from gmb.storage.disk_cache import DiskCache
from gmb.storage.hashing import compute_short_digest
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.workspace import Workspace

_MAX_PREDICTION_BYTES = 2**31
_PROFILES_ADAPTER = TypeAdapter(list[ModelProfile])


class CachedResult[ResultT]:
    """The JSON output of a command, computed once by a background job and stored in the workspace."""

    def __init__(
        self,
        workspace: Workspace,
        cli_args: Sequence[object],
        parse_json: Callable[[bytes], ResultT],
        input_signatures: tuple[object, ...],
    ) -> None:
        """Locate the result of `cli_args`. `input_signatures` must change whenever a file that it reads does."""
        self.cli_args = cli_args
        self._workspace = workspace
        self._parse_json = parse_json
        digest = compute_short_digest(gmb.__version__, cli_args, input_signatures)
        self._path = workspace.comparisons_directory / f"{digest}.json"

    def read_result(self) -> ResultT | None:
        """Return the result, or None if it is missing or corrupt."""
        try:
            return self._parse_json(self._path.read_bytes())
        except FileNotFoundError, ValidationError:
            return None

    def find_job(self) -> Job | None:
        """Return the job that is computing the result, or that stopped or failed."""
        return self._workspace.queue.find_unfinished_job(self._path)

    def submit_job(self) -> None:
        """Queue the command, unless it is already queued or running."""
        arguments = [*self.cli_args, "--json-file", self._path, "--overwrite"]
        self._workspace.queue.submit_job("mapping", self._path, arguments)


class _CachedComparison(CachedResult[ComparisonResult]):
    """A comparison result, valid only while its prediction rasters are in the LRU cache."""

    @override
    def read_result(self) -> ComparisonResult | None:
        comparison = super().read_result()
        if comparison is None:
            return None
        directory = get_predictions_directory(self._workspace)
        paths = (directory / filename for image in comparison.images for filename in image.map_filenames)
        return comparison if all(map(is_complete_raster, paths)) else None

    @override
    def submit_job(self) -> None:
        DiskCache(get_predictions_directory(self._workspace), _MAX_PREDICTION_BYTES, "[!.]*.tif").evict_entries()
        super().submit_job()


def get_predictions_directory(workspace: Workspace) -> Path:
    """Return the directory of the prediction rasters that comparisons share."""
    return workspace.comparisons_directory / "maps"


def get_cached_comparison(
    workspace: Workspace, dataset_entry: CatalogEntry, split: str, models: Sequence[CatalogEntry], merges: ClassMerges
) -> CachedResult[ComparisonResult]:
    """Locate the comparison of two `models` on one split of a dataset."""
    cli_args = ["compare", *_get_dataset_args(dataset_entry), f"--split={split}", *_get_model_args(models)]
    if merges_text := format_merges(merges):
        cli_args.append(f"--merge={merges_text}")
    cli_args += ["--maps", get_predictions_directory(workspace)]
    signatures = (get_dataset_signature(dataset_entry.source_paths[0]), _compute_model_digests(models))
    return _CachedComparison(workspace, cli_args, ComparisonResult.model_validate_json, signatures)


def get_cached_memory_diagnostics(
    workspace: Workspace, dataset_entry: CatalogEntry, model_entry: CatalogEntry
) -> CachedResult[MemoryDiagnostics]:
    """Locate the memory diagnostics of a model on a dataset's `val` split."""
    cli_args = ["memory", *_get_dataset_args(dataset_entry), f"--model={model_entry.source_paths[0]}"]
    signatures = (get_dataset_signature(dataset_entry.source_paths[0]), _compute_model_digests([model_entry]))
    return CachedResult(workspace, cli_args, MemoryDiagnostics.model_validate_json, signatures)


def get_cached_profile(workspace: Workspace, models: Sequence[CatalogEntry]) -> CachedResult[list[ModelProfile]]:
    """Locate the profiles of `models` on this machine."""
    signatures = (_compute_model_digests(models), platform.node())
    return CachedResult(workspace, ["cost", *_get_model_args(models)], _PROFILES_ADAPTER.validate_json, signatures)


def _get_dataset_args(dataset_entry: CatalogEntry) -> list[object]:
    manifest = dataset_entry.manifest
    label_args = [f"--labels={manifest.labels}"] if manifest.labels else []
    return [dataset_entry.source_paths[0], *label_args, *manifest.settings.to_cli_args()]


def _get_model_args(models: Sequence[CatalogEntry]) -> list[str]:
    return [argument for model in models for argument in (f"--model={model.source_paths[0]}", f"--name={model.name}")]


def _compute_model_digests(models: Sequence[CatalogEntry]) -> list[str]:
    return [compute_model_digest(model.source_paths[0]) for model in models]
