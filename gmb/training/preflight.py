"""Validate a run's dataset and settings before training starts. Does not import torch."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.layouts import DATA_VERSION
from gmb.datasets.leakage import describe_split_leakage
from gmb.errors import DatasetError, ModelError, Parameter, RunError
from gmb.geo.source_files import list_source_files
from gmb.models.hub import compute_model_digest, locate_model
from gmb.models.metadata import ModelCard, ModelOrigin
from gmb.models.registry import MemoryConfig
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import compute_short_digest
from gmb.training.config import TrainingConfig
from gmb.training.memory_gate import GATE_DISPLAY_NAMES, compute_gate_scores, describe_gate_pass_rate
from gmb.training.run_directory import DataRecord, RunConfig
from gmb.training.sampler import CropSampler, SamplingConfig

_PATH_KEYS = {"start", "teacher", "unlabelled"}
_MAX_RECORDED_IMAGES = 256
_GATE_CROP_COUNT = 128


@dataclass(frozen=True)
class ValidatedRun:
    """A run's configuration with its opened dataset, and the values that derive from both."""

    run_config: RunConfig
    dataset: SegmentationDataset

    @cached_property
    def crop_sampler(self) -> CropSampler:
        return CropSampler(
            self.dataset,
            self.run_config.recipe,
            self.run_config.recipe.resolve_architecture(self.dataset.spectral_indices),
        )

    @cached_property
    def model_card(self) -> ModelCard:
        recipe = self.run_config.recipe
        dataset = self.dataset
        names = {key: path and Path(path).name for key, path in recipe.model_dump(include=_PATH_KEYS).items()}
        recipe.get_class_weights(len(dataset.class_names))
        return ModelCard(
            architecture=recipe.resolve_architecture(dataset.spectral_indices),
            classes=dataset.class_names,
            pixel_sizes=self.crop_sampler.pixel_size_range,
            origin=ModelOrigin(
                dataset_name=dataset.root.name,
                label_schema_name=dataset.label_schema.name,
                training_fingerprints=tuple(sorted(dataset.get_sample_fingerprints("train"))[:_MAX_RECORDED_IMAGES]),
                validation_fingerprints=tuple(sorted(dataset.get_sample_fingerprints("val"))[:_MAX_RECORDED_IMAGES]),
                recipe=recipe.model_dump(mode="json") | names,
            ),
        )

    @cached_property
    def gate_pass_rate(self) -> float | None:
        """The fraction of the run's first crops that pass the memory gate, or None without a memory."""
        memory = self.model_card.architecture.memory
        return (
            fmean(memory.apply_gate(sample_gate_scores(self.dataset, self.run_config.recipe).tolist()))
            if memory
            else None
        )

    @cached_property
    def fingerprint(self) -> str:
        """A fingerprint of the dataset, the teacher and the unlabelled imagery, which must match on resume."""
        if (teacher := self.run_config.recipe.teacher) is None:
            return self.dataset.fingerprint
        scene_fingerprints = [scene.fingerprint for scene in self.crop_sampler.unlabeled_scenes]
        return compute_short_digest(
            self.dataset.fingerprint, compute_model_digest(locate_model(teacher)), scene_fingerprints
        )

    @cached_property
    def teacher_digest(self) -> str | None:
        """A digest of the teacher's weights and of every pixel of the unlabelled imagery."""
        if (teacher := self.run_config.recipe.teacher) is None:
            return None
        scene_digests = [self.dataset.compute_scene_digest(scene) for scene in self.crop_sampler.unlabeled_scenes]
        return compute_short_digest(compute_model_digest(locate_model(teacher)), scene_digests)

    @property
    def source_files(self) -> list[Path]:
        """Every file of the dataset and of the unlabelled imagery."""
        paths = [path for scene in self.crop_sampler.unlabeled_scenes for path in scene.paths if isinstance(path, Path)]
        return [*self.dataset.source_files, *(file for path in paths for file in list_source_files(path))]

    def get_data_record(self) -> DataRecord:
        return DataRecord(
            version=self.dataset.version,
            content_digest=self.dataset.content_digest,
            teacher_digest=self.teacher_digest,
            fingerprint=self.dataset.fingerprint,
            with_teacher=self.fingerprint,
            classes=tuple(self.dataset.class_names),
            gate_pass_rate=self.gate_pass_rate,
        )

    def format_summary_lines(self) -> list[str]:
        dataset = self.dataset
        memory = self.model_card.architecture.memory
        pixel_counts = dataset.count_class_pixels("train")
        class_fractions = ", ".join(
            f"{name} {count / pixel_counts.sum():.0%}"
            for name, count in zip(dataset.class_names, pixel_counts, strict=True)
        )
        lines = [
            f"{len(dataset.get_split('train'))} training and {len(dataset.get_split('val'))} validation images "
            f"({dataset.split_description}).",
            f"Classes ({dataset.label_schema.name}): {class_fractions}.",
            *describe_split_leakage(dataset),
        ]
        if memory and memory.gate in GATE_DISPLAY_NAMES:
            lines.append(describe_gate_pass_rate(memory, self.gate_pass_rate or 0))
        return lines


def validate_run(
    run_config: RunConfig, progress: ProgressCallback = ignore_progress, dataset: SegmentationDataset | None = None
) -> ValidatedRun:
    return ValidatedRun(run_config, dataset or open_training_dataset(run_config, progress))


def validate_resume(
    run_config: RunConfig,
    record: DataRecord,
    progress: ProgressCallback = ignore_progress,
    dataset: SegmentationDataset | None = None,
) -> ValidatedRun:
    """Raise unless the dataset and the teacher match `record`, the result of `get_data_record` at step 0."""
    validated_run = ValidatedRun(run_config, open_recorded_dataset(run_config, record, progress, dataset))
    if run_config.recipe.teacher is None:
        return validated_run
    try:
        if record.teacher_digest is not None:
            is_unchanged = validated_run.teacher_digest == record.teacher_digest
        else:
            is_unchanged = validated_run.fingerprint == record.with_teacher
    except ModelError as error:
        raise RunError(t"Failed to load the teacher. {error}") from error
    if not is_unchanged:
        raise RunError("The teacher or the unlabelled imagery has changed since this run began. Start a new run.")
    return validated_run


def open_recorded_dataset(
    run_config: RunConfig,
    record: DataRecord,
    progress: ProgressCallback = ignore_progress,
    dataset: SegmentationDataset | None = None,
) -> SegmentationDataset:
    """Open the dataset version of `record`, and raise if it has changed. Reuse `dataset` if its version matches."""
    version = record.version
    if dataset is None or dataset.version != version:
        dataset = open_training_dataset(run_config, progress, version)
    is_unchanged = dataset.fingerprint == record.fingerprint
    if is_unchanged and record.content_digest is not None:
        is_unchanged = dataset.content_digest == record.content_digest
    if not is_unchanged:
        raise RunError(f"The data in {run_config.dataset} has changed since this run began. Start a new run.")
    return dataset


def open_training_dataset(
    run_config: RunConfig, progress: ProgressCallback = ignore_progress, version: int = DATA_VERSION
) -> SegmentationDataset:
    """Open the dataset, and raise if a split has no labelled pixel or the training split has only one class."""
    dataset = SegmentationDataset(
        run_config.dataset, run_config.labels, run_config.reading, progress=progress, version=version
    )
    for split in ("train", "val"):
        if dataset.get_split(split) and not dataset.count_class_pixels(split).any():
            raise DatasetError(f"Every pixel in the {split} split of {dataset.root} is ignored.")
    if (pixel_counts := dataset.count_class_pixels("train")).max() == pixel_counts.sum():
        raise DatasetError(
            t"Every labelled training pixel of {dataset.root} is {dataset.class_names[pixel_counts.argmax()]}, "
            t"with the masks read as {dataset.label_schema.name}. "
            t"Check them, or define their values with {Parameter('labels')}."
        )
    return dataset


def get_gate_scores_key(dataset: SegmentationDataset, config: TrainingConfig) -> Hashable:
    """Return a cache key for `sample_gate_scores`, shared by configs that differ only in model or optimizer."""
    memory = config.resolve_architecture(dataset.spectral_indices).memory
    scoring = (memory.rule, memory.gate, memory.gate_pixel_size) if memory else None
    crop_count = min(_GATE_CROP_COUNT, config.steps * config.batch)
    return dataset.signature, SamplingConfig.from_training_config(config), crop_count, scoring


def sample_gate_scores(
    dataset: SegmentationDataset, config: TrainingConfig, crop_count: int = _GATE_CROP_COUNT
) -> NDArray[np.float32]:
    """Return the gate scores of the first `crop_count` crops that a run with `config` samples."""
    architecture = config.resolve_architecture(dataset.spectral_indices)
    sampler = CropSampler(dataset, config, architecture)
    memory = architecture.memory or MemoryConfig()

    def score_crop(crop_index: int) -> NDArray[np.float32]:
        return compute_gate_scores(sampler.sample_crop(*divmod(crop_index, config.batch)).gate_index[None], memory)

    with ThreadPoolExecutor(4) as pool:
        return np.concatenate(list(pool.map(score_crop, range(min(crop_count, config.steps * config.batch)))))
