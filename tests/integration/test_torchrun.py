"""Distributed training in two processes."""

import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from gmb.training.metrics_log import read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.workspace.run_service import list_runs
from gmb.workspace.workspace import Workspace
from tests.support.factories import wait_until
from tests.support.options import make_tiny_options
from tests.support.processes import write_pausing_script
from tests.support.servers import find_free_port

SAVE_EACH_RANK_SCRIPT = """
import os, sys, torch
from gmb.cli.main import main
from gmb.training.trainer import Trainer

train_step = Trainer.train_step

def train_and_save(trainer, *arguments):
    metrics = train_step(trainer, *arguments)
    torch.save(trainer.model.state_dict(), f"{sys.argv[-1]}/{os.environ['RANK']}.pt")
    return metrics

Trainer.train_step = train_and_save
sys.exit(main())
"""


def build_torchrun_command(*arguments):
    launcher_options = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", "--nproc-per-node=2"]
    return [sys.executable, "-m", "torch.distributed.run", *launcher_options, *map(str, arguments)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", [["--arch=gmbformer-b0"], ["--arch=gmbformer-vote-b0", "--set=teacher=greenspace-segformer"]]
)
def test_two_ranks_keep_identical_banks_and_match_single_process(cli, dataset, tmp_path, arch):
    deterministic_settings = [
        "dropout=false",
        "batch_statistics=false",
        "precision=float32",
        "optimiser=sgd",
        "learning_rate=0.01",
    ]
    # At these scales crops are padded with ignored pixels, so the two ranks have different loss weights.
    imbalanced_settings = ["batch=4", "smallest_scale=0.2", "largest_scale=0.6", "class_weights=1+3", "threshold=-0.2"]
    options = make_tiny_options(**dict(setting.split("=") for setting in deterministic_settings + imbalanced_settings))
    command = ["train", str(dataset), *arch, "--steps=4", *options]
    (tmp_path / "saving.py").write_text(SAVE_EACH_RANK_SCRIPT)
    subprocess.run(build_torchrun_command(tmp_path / "saving.py", *command, "--out", tmp_path / "two"), check=True)
    cli(*command, "--out", tmp_path / "one")
    first, second = (torch.load(tmp_path / "two" / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["memory.writes"].sum() > 2 * 4
    distributed_weights, single_process_weights = (
        load_file(tmp_path / name / "latest.safetensors") for name in ("two", "one")
    )
    torch.testing.assert_close(distributed_weights, single_process_weights, atol=2e-5, rtol=1e-4)
    scores = [read_metric_curves(tmp_path / name / "metrics.jsonl")["mIoU"][1] for name in ("two", "one")]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


@pytest.mark.slow
def test_distributed_run_resumes_exactly_after_sigkill(dataset, tmp_path):
    workspace = Workspace.from_directory(tmp_path / "workspace")
    run = RunDirectory(workspace.runs_directory / "a")
    uninterrupted = RunDirectory(tmp_path / "uninterrupted")
    arguments = ["train", dataset, "--steps=8", *make_tiny_options(validate_every=2)]
    script_path = write_pausing_script(tmp_path / "paused", step=3)
    with subprocess.Popen(build_torchrun_command(script_path, *arguments, "--out", run.path)) as launcher:
        try:
            wait_until((tmp_path / "paused").exists)
        finally:
            for process in [*psutil.Process(launcher.pid).children(), launcher]:
                process.kill()
    wait_until(lambda: run.get_status().state == "interrupted")
    assert run.get_status().step in (2, 3)  # 3 if a periodic checkpoint was due

    output = subprocess.check_output(build_torchrun_command("-m", "gmb", "resume", run.path), text=True)
    subprocess.run(build_torchrun_command("-m", "gmb", *arguments, "--out", uninterrupted.path), check=True)
    expected = load_file(uninterrupted.latest_checkpoint_path)
    torch.testing.assert_close(load_file(run.latest_checkpoint_path), expected, atol=0, rtol=0)
    assert output.count("mIoU on val") == 1
    assert read_metric_curves(run.metrics_path)["mIoU"][0] == [2, 4, 6, 8]
    assert [(summary.name, summary.state, summary.step) for summary in list_runs(workspace)] == [("a", "finished", 8)]


def test_batch_not_divisible_by_world_size_is_rejected(cli, dataset, tmp_path, monkeypatch):
    for name, value in {"WORLD_SIZE": "3", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    cli("train", dataset, "--out", tmp_path / "run", fails="--set batch=9")
