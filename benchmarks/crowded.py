"""A workspace with a gigapixel scene, 200 runs and 50 models, for the dashboard's benchmark."""

import json
from pathlib import Path

import rasterio
import rasterio.shutil
from affine import Affine

import gmb
from benchmarks.mapping import write_town_scene
from benchmarks.timing import FLAIR_DIRECTORY
from gmb.experiments.plans import StudyPlan
from gmb.experiments.study import Study, StudyConfig
from gmb.models.metadata import ModelOrigin
from gmb.training.config import TrainingConfig
from gmb.training.run_directory import RunConfig, RunDirectory
from gmb.workspace.importers import import_dataset, import_scene
from gmb.workspace.workspace import Workspace

SMALL_SCENE_COUNT = 20
DISTINCT_MODEL_COUNT = 4
MOSAIC_SHAPE = (3, 13)
"""Rows and columns of town copies: 1.02 billion pixels."""


def create_large_workspace(directory: Path) -> Workspace:
    """Create the workspace in `directory`, or reuse an existing one with its stored predictions."""
    workspace = Workspace.from_directory(directory / "workspace")
    if not workspace.get_selection("Scene"):
        mosaic_directory, crop_paths = _write_scenes(directory)
        for path in crop_paths:
            import_scene(workspace, str(path))
        model = gmb.load_model()
        for index in range(50):
            model.card = model.card.model_copy(update={"origin": ModelOrigin(step=index % DISTINCT_MODEL_COUNT)})
            workspace.add_model(model, f"model {index}")
        _add_runs(workspace)
        workspace.set_selection("Data set", import_dataset(workspace, str(FLAIR_DIRECTORY), "flair").id)
        workspace.set_selection("Zones", "grid")
        workspace.set_selection("Scene", import_scene(workspace, str(mosaic_directory)).id)
    return workspace


def _write_scenes(directory: Path) -> tuple[Path, list[Path]]:
    """Write a mosaic directory of VRT copies of the town scene, and small crops of that scene."""
    (mosaic_directory := directory / "city").mkdir()
    with rasterio.open(write_town_scene(directory / "town.tif")) as town:
        for index in range(MOSAIC_SHAPE[0] * MOSAIC_SHAPE[1]):
            row, column = divmod(index, MOSAIC_SHAPE[1])
            rasterio.shutil.copy(town, mosaic_directory / f"{index}.vrt", driver="VRT")
            with rasterio.open(mosaic_directory / f"{index}.vrt", "r+") as copy:
                copy.transform @= Affine.translation(column * town.width, row * town.height)
        crop_paths = [directory / f"crop {index}.tif" for index in range(SMALL_SCENE_COUNT)]
        for index, path in enumerate(crop_paths):
            window = (400 * index, 400 * index + 2048), (0, 2048)
            crop_profile = {"height": 2048, "width": 2048, "transform": town.window_transform(window)}
            with rasterio.open(path, "w", **town.profile | crop_profile) as crop:
                crop.write(town.read(window=window))
    return mosaic_directory, crop_paths


def _add_runs(workspace: Workspace) -> None:
    """Add runs with synthetic metrics at the maximum rate of one line per step, and the paper's study."""
    metric_names = (
        "seconds",
        "loss",
        "cross_entropy",
        "dice",
        "learning_rate",
        "data_wait",
        "admitted",
        "gate",
        "slots",
    )
    for index in range(200):
        step_count = 320_000 if index == 199 else 2000
        run_config = RunConfig(dataset=str(FLAIR_DIRECTORY), recipe=TrainingConfig(steps=step_count))
        run = RunDirectory.create_run(workspace.runs_directory / f"run-{index}", run_config)
        with run.metrics_path.open("w") as file:
            for step in range(1, step_count + 1):
                print(json.dumps({"step": step} | dict.fromkeys(metric_names, step**-0.3)), file=file)
                if step % (step_count // 10) == 0:
                    print(json.dumps({"step": step, "mIoU": 80 * step / step_count, "IoU tree": 60.0}), file=file)
        run.update_status(state="finished", step=step_count)
    Study(workspace.studies_directory / "paper").initialize_directory(
        StudyConfig.from_plan(run_config, StudyPlan(name="paper"))
    )
