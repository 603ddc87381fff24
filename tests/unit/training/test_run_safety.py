"""Runs and studies keep their inputs and the user's files, and recover from signals and truncated files."""

import json
import os
import shutil
import signal

import pytest
import rasterio
import torch

import gmb
from gmb.cli.main import main
from gmb.errors import RunError
from gmb.training import launch
from gmb.training.feature_cache import FeatureCache
from gmb.training.run_directory import RunDirectory
from gmb.training.trainer import Trainer
from tests.support.options import SINGLE_RUN_GRID, TWO_STEP_OPTIONS, make_tiny_options


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("command", ["train", "ablate"])
@pytest.mark.parametrize(
    "settings",
    [
        ["start={}"],
        ["start={}/latest.safetensors"],
        ["teacher={}"],
        ["teacher=greenspace-segformer", "unlabelled={}/previews"],
    ],
)
def test_overwrite_rejects_input_that_it_would_remove(cli, shared_dataset, study, run, command, settings):
    output = [f"--out={run.path}"] if command == "train" else [f"--out={study.directory}", *SINGLE_RUN_GRID]
    files = read_files(study.directory)
    options = [f"--set={setting.format(run.path)}" for setting in settings]
    cli(command, shared_dataset, *output, "--overwrite", *TWO_STEP_OPTIONS, *options, fails="is an input")
    assert read_files(study.directory) == files


def test_study_overwrite_keeps_dataset_and_user_files_in_its_runs(cli, shared_dataset, study, run):
    inner_data = shutil.copytree(shared_dataset, run.path / "data")
    (run.preview_directory / "figure.png").write_bytes(b"mine")
    files = read_files(inner_data)
    cli("ablate", inner_data, f"--out={study.directory}", "--overwrite", *SINGLE_RUN_GRID, *TWO_STEP_OPTIONS)
    assert read_files(inner_data) == files
    assert (run.preview_directory / "figure.png").read_bytes() == b"mine"
    assert run.read_config().dataset == str(inner_data)


def test_train_does_not_replace_run_created_during_its_preflight(cli, shared_dataset, run, tmp_path, monkeypatch):
    load_initial_models = launch.load_initial_models
    output = tmp_path / "output"

    def create_concurrent_run(*arguments):
        shutil.copytree(run.path, output)
        return load_initial_models(*arguments)

    monkeypatch.setattr(launch, "load_initial_models", create_concurrent_run)
    cli("train", shared_dataset, f"--out={output}", *TWO_STEP_OPTIONS, fails="holds a run")
    assert RunDirectory(output).read_manifest() == run.read_manifest()


def test_study_is_locked_against_a_second_command(cli, shared_dataset, study):
    with study.acquire_lock():
        cli(
            "ablate",
            shared_dataset,
            f"--out={study.directory}",
            "--overwrite",
            *SINGLE_RUN_GRID,
            *TWO_STEP_OPTIONS,
            fails="running now",
        )


def run_main(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as error:
        return error.code


@pytest.mark.parametrize("command", [["train"], pytest.param(["ablate", *SINGLE_RUN_GRID], marks=pytest.mark.slow)])
@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_saves_step_and_sets_exit_status(
    shared_dataset, tmp_path, monkeypatch, capsys, command, signal_number, exit_status
):
    train_step = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda *arguments: signal.raise_signal(signal_number) or train_step(*arguments)
    )
    options = ["--arch=unet-small", "--steps=5", *make_tiny_options()]
    assert run_main(*command, shared_dataset, f"--out={tmp_path}", *options) == exit_status
    assert "Continue with: gmb resume" in capsys.readouterr().err
    assert run_main("resume", tmp_path) == exit_status
    status = RunDirectory(next(tmp_path.rglob("run.json")).parent).get_status()
    assert status.state == "stopped"
    assert status.step == 2


def test_resume_removes_temporary_files(cli, study, run):
    run.update_status(state="running")
    for directory in (study.directory, run.path, run.preview_directory):
        (directory / ".draft-0123.png").touch()
    cli("resume", study.directory)
    assert list(study.directory.rglob(".draft-*")) == []


def test_feature_cache_removes_only_stale_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("GMB_CACHE", str(tmp_path))
    directory = tmp_path / "features"
    directory.mkdir()
    for name in (".draft-stale.npy", "features.npy"):
        (directory / name).touch()
        os.utime(directory / name, (0, 0))
    (directory / ".draft-recent.npy").touch()
    FeatureCache(10**6).get_or_compute(torch.zeros(1, 3, 2, 2), lambda images: images)
    assert [path.name for path in directory.glob(".draft-*")] == [".draft-recent.npy"]
    assert (directory / "features.npy").exists()


@pytest.mark.parametrize("length", [0, 30])
def test_resume_rebuilds_truncated_status(cli, study, run, length):
    expected = run.get_status()
    run.status_path.write_bytes(run.status_path.read_bytes()[:length])
    assert "status.json is truncated" in run.get_status().error
    cli("resume", study.directory)
    assert run.get_status() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latest.safetensors", "best.safetensors", "optimiser-2.safetensors"])
def test_truncated_checkpoint_names_a_remedy_that_works(cli, run, name):
    run.update_status(state="running")
    path = run.path / name
    path.write_bytes(path.read_bytes()[:-100])
    cli("resume", run.path, fails=(str(path), f"delete {run.latest_checkpoint_path}"))
    run.latest_checkpoint_path.unlink()
    cli("resume", run.path)
    assert run.get_status().state == "finished"


def test_stored_relative_start_is_needed_only_without_checkpoint(cli, run):
    record = json.loads(run.manifest_path.read_text())
    del record["request"]["explicit_keys"]
    record["request"]["recipe"]["start"] = "weights/absent"
    run.manifest_path.write_text(json.dumps(record))
    run.update_status(state="running")
    cli("resume", run.path)
    run.clear_outputs()
    cli("resume", run.path, fails=("weights/absent", "run.json", "hf://OWNER/NAME"))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["start", "teacher"])
def test_study_is_not_extended_after_its_model_changed(cli, shared_dataset, run, tmp_path, key):
    command = [
        "ablate",
        shared_dataset,
        f"--out={tmp_path / 'other'}",
        SINGLE_RUN_GRID[0],
        *TWO_STEP_OPTIONS,
        f"--set={key}={run.best_checkpoint_path}",
    ]
    cli(*command, "--seeds=1")
    gmb.save_model(gmb.load_model(run.best_checkpoint_path), run.best_checkpoint_path, half=True, overwrite=True)
    cli(*command, "--seeds=2", fails=(key, "has changed"))


@pytest.mark.parametrize("is_study", [False, True])
def test_resume_rejects_image_with_one_changed_corner_pixel(cli, shared_dataset, study, run, tmp_path, is_study):
    copied_data = shutil.copytree(shared_dataset, tmp_path / "copied")
    for path in (study.config_path, run.manifest_path):
        record = json.loads(path.read_text())
        record["request"]["dataset"] = str(copied_data)
        path.write_text(json.dumps(record))
    directory = study.directory if is_study else run.path
    run.update_status(state="running")
    cli("resume", directory)

    run.update_status(state="running")
    with rasterio.open(copied_data / "train/images/0.tif", "r+") as image:
        pixels = image.read()
        pixels[0, 0, 0] ^= 1
        image.write(pixels)
    cli("resume", directory, fails="has changed")


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 1, "requ', "Restore it from a backup"), ('{"format": 1}', "request"), ('{"format": 2}', "Upgrade")],
)
def test_unreadable_manifest_names_remedy(run, content, message):
    run.manifest_path.write_text(content)
    with pytest.raises(RunError, match=message):
        run.read_config()


def test_study_logs_its_runs_only_to_their_files(cli, study, run):
    run.update_status(state="running")
    output = cli("resume", study.directory).err
    assert "Run 1 of 1" in output
    assert "Training from step" not in output
    assert "Training from step 2 to 2" in run.log_path.read_text()
