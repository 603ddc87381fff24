"""Rebuild a bundled model and its card. Finished runs in WORK are reused, and stopped runs are resumed.

python -m bundling.models DATA WORK NAME
"""

import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import gmb
from bundling.cards import build_model_description
from bundling.data import build_dataset
from gmb.models.hub import BEST_CHECKPOINT_FILENAME, HIGHEST_ACCURACY_MODEL, get_bundled_models
from gmb.training.run_directory import RunDirectory

HOLDOUT_ZONES = ("town", "scrub")
_STUDENT_ARCHITECTURES = {"greenspace-gmbformer": "gmbformer-vote-b0", "greenspace-segformer": "segformer-b0"}
_COMMON_SETTINGS = {"threads": 1, "feature_cache": 10, "class_weights": "1+1+1.5"}
"""Trees have a higher weight, because small crowns are otherwise lost at coarse pixels."""
_STUDENT_SETTINGS = {
    "decoder_width": 128,
    "class_weights": "1+1+2",
    "pool": 6000,
    "log_scales": True,
    "largest_scale": 1.15,
}
"""Without many coarse crops, a small network confuses a canopy at 0.5 m with marsh at 0.15 m."""
_HOLDOUT_SETTINGS = {"pool": 2000, "validate_every": 800}
"""Holdout models are validated once, at their last step, so that the zone does not select a checkpoint."""


class TrainingPipeline:
    """The training runs on one version of the data: all zones, or all but `holdout_zone`."""

    def __init__(self, data_directory: Path, work_directory: Path, holdout_zone: str | None = None) -> None:
        self._data_directory = data_directory
        self._work_directory = work_directory
        self._holdout_zone = holdout_zone
        self._suffix = f"-{holdout_zone}" if holdout_zone else ""
        self.dataset_directory = work_directory / f"data{self._suffix}"

    def build_checkpoint(self, name: str) -> Path:
        if not self.dataset_directory.exists():
            build_dataset(self._data_directory, self.dataset_directory.with_suffix(".tmp"), self._holdout_zone)
            self.dataset_directory.with_suffix(".tmp").rename(self.dataset_directory)
        return (
            self._train_teacher() if name == HIGHEST_ACCURACY_MODEL else self._train_student(name)
        ) / BEST_CHECKPOINT_FILENAME

    def _train_teacher(self) -> Path:
        schedule = _HOLDOUT_SETTINGS | {"steps": 800} if self._holdout_zone else {"steps": 6000, "validate_every": 2000}
        return self._train_or_resume("dino", "transfer", {"arch": "gmbformer-dino", **_COMMON_SETTINGS, **schedule})

    def _train_student(self, name: str) -> Path:
        """Train a student. Both students start from one common run without a memory."""
        common_steps, final_steps = (600, 200) if self._holdout_zone else (17_000, 900)
        schedule = _HOLDOUT_SETTINGS if self._holdout_zone else {"validate_every": 20_000}
        settings: dict[str, object] = {
            "teacher": self._train_teacher() / BEST_CHECKPOINT_FILENAME,
            **_COMMON_SETTINGS,
            **_STUDENT_SETTINGS,
            **schedule,
        }
        common_run = self._train_or_resume(
            "stem",
            "distil",
            settings | {"arch": "segformer-b0", "steps": common_steps, "learning_rate": 1.2e-3, "decay_floor": 0.25},
        )
        final_settings = {
            "steps": final_steps,
            "start": common_run / "latest.safetensors",
            "seed": 1,
            "learning_rate": 3e-4,
            "warm_up": 30,
        }
        return self._train_or_resume(name, "distil", settings | final_settings | {"arch": _STUDENT_ARCHITECTURES[name]})

    def _train_or_resume(self, name: str, recipe: str, settings: dict[str, object]) -> Path:
        run_directory = self._work_directory / f"{name}{self._suffix}"
        if RunDirectory(run_directory).get_status().state != "finished":
            overrides = [f"--set={key}={value}" for key, value in settings.items()]
            train_args = [
                "train",
                str(self.dataset_directory),
                "--labels=flair",
                f"--recipe={recipe}",
                *overrides,
                f"--out={run_directory}",
            ]
            has_started = RunDirectory(run_directory).manifest_path.exists()
            subprocess.run(
                [sys.executable, "-m", "gmb", *(["resume", str(run_directory)] if has_started else train_args)],
                check=True,
            )
        return run_directory


def rebuild_model(data_directory: Path, work_directory: Path, name: str, *, is_final: bool) -> None:
    model = gmb.load_model(TrainingPipeline(data_directory, work_directory).build_checkpoint(name))
    pipelines = {zone: TrainingPipeline(data_directory, work_directory, zone) for zone in HOLDOUT_ZONES}
    holdouts = {
        zone: (pipeline.build_checkpoint(name), pipeline.dataset_directory) for zone, pipeline in pipelines.items()
    }
    gmb.save_model(model, work_directory / f"{name}.safetensors", half=True, overwrite=True)  # scored as it is shipped
    description = build_model_description(
        name, work_directory / f"{name}.safetensors", data_directory, holdouts, is_final=is_final
    )
    model.card = model.card.model_copy(update={"about": description})
    gmb.save_model(model, get_bundled_models()[name], half=True, overwrite=True)
    print(*(f"{topic}: {text}" for topic, text in description.items()), sep="\n")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains flair/, naip/ and rasters/")
    parser.add_argument("work", type=Path, help="a directory for the datasets and the runs")
    parser.add_argument("name", choices=list(get_bundled_models()))
    parser.add_argument("--final", action="store_true", help="also score FLAIR's test split, which is done once")
    options = parser.parse_args()
    rebuild_model(options.data.absolute(), options.work.absolute(), options.name, is_final=options.final)
