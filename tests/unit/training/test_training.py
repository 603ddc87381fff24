"""Training through `gmb train` and `gmb resume`."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import SegformerConfig, SegformerForImageClassification

import gmb
from gmb.errors import RunError
from gmb.geo.scene import Scene
from gmb.training.config import make_training_config
from gmb.training.initialization import initialize_model
from gmb.training.metrics_log import parse_mmseg_scalars, read_metric_curves
from gmb.training.run_directory import RunDirectory
from gmb.training.trainer import Trainer
from tests.support.factories import TINY_TRAINING_OPTIONS, read_raster, wait_until, write_raster
from tests.support.options import make_tiny_options
from tests.support.processes import write_pausing_script


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), atol=0, rtol=0)


@pytest.mark.parametrize(("nir", "is_green"), [(255, True), (1, False)])
def test_only_green_crops_update_memory_bank(cli, dataset, tmp_path, nir, is_green):
    for path in dataset.glob("*/images/*.tif"):
        values = read_raster(path, None)
        values[0] = values[0].clip(max=120)
        values[3] = nir
        write_raster(path, values, band_names=("red", "green", "blue", "nir"), transform=Scene(path).grid.transform)
    cli("train", dataset, "--arch=gmbformer-b0", "--out", tmp_path / "run", "--steps=3", *TINY_TRAINING_OPTIONS)
    trained = gmb.load_model(tmp_path / "run")
    initial = initialize_model(trained.card, "random", seed=0)
    assert torch.equal(trained.memory.bank, initial.memory.bank) != is_green
    assert trained.card.writes == (6 if is_green else 0)


@pytest.mark.slow
def test_run_learns_and_records_manifest_metrics_and_log(cli, dataset, tmp_path):
    run = RunDirectory(tmp_path / "run")
    cli("train", dataset, "--out", run.path, "--steps=80", "--seed=5", *make_tiny_options(validate_every=40))
    manifest = json.loads(run.manifest_path.read_text())
    curves = read_metric_curves(run.metrics_path)
    assert manifest["request"]["recipe"]["seed"] == 5
    assert manifest["versions"]["torch"] == torch.__version__
    assert len(manifest["data"]["fingerprint"]) == 20
    assert curves["mIoU"][0] == [40, 80]
    assert {"loss", "cross_entropy", "dice", "learning_rate", "gate", "admitted", "slots", "IoU green space"} < set(
        curves
    )
    assert "mIoU on val" in run.log_path.read_text()
    scores = json.loads(cli("evaluate", dataset, "--model", run.path, "--json").out)
    assert scores["mIoU"] == pytest.approx(max(curves["mIoU"][1]), abs=1)
    assert scores["mIoU"] > 60


@pytest.mark.slow
def test_cli_args_reproduce_run(cli, dataset, tmp_path):
    cli(
        "train",
        dataset,
        "--out",
        tmp_path / "a",
        "--steps=2",
        "--recipe=paper",
        "--set=start=random",
        "--no-collar",
        *make_tiny_options(validate_every="auto"),
    )
    cli("train", *RunDirectory(tmp_path / "a").read_config().to_cli_args(), "--out", tmp_path / "b")
    assert RunDirectory(tmp_path / "b").read_config() == RunDirectory(tmp_path / "a").read_config()
    assert_same_weights(tmp_path / "a/latest.safetensors", tmp_path / "b/latest.safetensors")


@pytest.mark.slow
def test_two_thread_run_resumes_exactly_after_sigkill(cli, dataset, tmp_path):
    options = ["--steps=6", *make_tiny_options(validate_every=2, threads=2)]
    killed = RunDirectory(tmp_path / "killed")
    uninterrupted = RunDirectory(tmp_path / "uninterrupted")
    script_path = write_pausing_script(tmp_path / "paused", step=3)
    with subprocess.Popen([sys.executable, script_path, "train", dataset, "--out", killed.path, *options]) as process:
        try:
            wait_until((tmp_path / "paused").exists)
        finally:
            process.kill()
    assert killed.get_status().state == "interrupted"
    assert killed.get_status().step in (2, 3)  # 3 if a periodic checkpoint was due
    cli("resume", killed.path)
    cli("train", dataset, "--out", uninterrupted.path, *options)
    assert_same_weights(killed.latest_checkpoint_path, uninterrupted.latest_checkpoint_path)
    assert_same_weights(killed.best_checkpoint_path, uninterrupted.best_checkpoint_path)
    assert read_metric_curves(killed.metrics_path)["mIoU"] == read_metric_curves(uninterrupted.metrics_path)["mIoU"]


def test_manifest_and_log_have_documented_format(run):
    manifest = json.loads(run.manifest_path.read_text())
    assert {"format", "created", "request", "data", "threads", "device", "processes", "versions"} <= set(manifest)
    assert {"fingerprint", "with teacher", "content digest", "classes", "admitted"} <= set(manifest["data"])
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  Step 2: [\d.]+ mIoU on val\.$", run.log_path.read_text(), re.M)


def test_resume_rejects_changed_dataset(cli, dataset, tmp_path, monkeypatch):
    run = RunDirectory(tmp_path / "run")
    train_step = Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *arguments: run.request_stop() or train_step(*arguments))
    assert "gmb resume" in cli("train", dataset, "--out", run.path, "--steps=9", *TINY_TRAINING_OPTIONS).err
    write_raster(dataset / "train/labels/0.tif", np.eye(128, dtype=np.uint8))
    cli("resume", run.path, fails="has changed")


def test_failed_run_records_error(cli, dataset, tmp_path, monkeypatch):
    run = RunDirectory(tmp_path / "run")
    monkeypatch.setattr(Trainer, "train_step", lambda *_: {"loss": float("nan")})
    output = cli("train", dataset, "--out", run.path, *TINY_TRAINING_OPTIONS, fails="learning_rate").err
    assert "Training from step 0" in output
    assert output.count("became nan") == 1
    assert run.get_status().state == "failed"
    assert "became nan at step 1" in run.get_status().error
    assert "became nan at step 1" in run.log_path.read_text()


def test_rejected_command_keeps_existing_run_and_directory(cli, dataset, run, tmp_path, monkeypatch):
    cli("train", dataset, "--out", run.path, fails="--overwrite")
    cli("train", dataset, "--out", dataset, "--overwrite", fails="not a run")
    cli("train", tmp_path / "absent", "--out", run.path, "--overwrite", fails="absent")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli("train", dataset, "--out", run.path, "--overwrite", "--set=device=cuda", fails="no CUDA GPU")
    assert run.get_status().state == "finished"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=slot=3", "Did you mean slots"),
        ("--steps=0", "steps"),
        ("--arch=b7", "gmbformer-b4"),
        ("--recipe=fast", "quick"),
    ],
)
def test_invalid_setting_names_remedy(cli, dataset, tmp_path, option, message):
    cli("train", dataset, "--out", tmp_path / "run", option, fails=message)


def test_paper_recipe_matches_published_schedule_and_parameter_groups():
    recipe = make_training_config("paper")
    model = gmb.build_model("gmbformer-b0")
    assert (recipe.steps, recipe.batch, recipe.crop, recipe.validation_interval) == (320_000, 2, 512, 32_000)
    assert [recipe.get_learning_rate_factor(step) for step in (749, 1500, 160_750)] == [0.5, 1, 0.5]
    groups = Trainer(model, recipe, torch.device("cpu")).optimizer.param_groups
    hyperparameters = {
        parameter: (recipe.learning_rate * group["factor"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    assert hyperparameters[model.encoder[0].patch_embeddings.proj.weight] == (6e-5, 0.01)
    assert hyperparameters[model.encoder[0].layer_norm.weight] == (6e-5, 0)
    assert hyperparameters[model.decoder.classify.weight] == pytest.approx((6e-4, 0.01))
    assert hyperparameters[model.memory.query.weight] == pytest.approx((6e-4, 0.01))


@pytest.mark.slow
def test_run_starts_from_directory_of_imagenet_weights(cli, dataset, tmp_path):
    classifier = SegformerForImageClassification(SegformerConfig(num_labels=1000))
    classifier.save_pretrained(tmp_path / "mit-b0")
    options = ["--steps=1", f"--set=start={tmp_path / 'mit-b0'}", "--set=learning_rate=1e-9", *TINY_TRAINING_OPTIONS]
    cli("train", dataset, "--out", tmp_path / "run", *options)
    expected = classifier.segformer.stages.state_dict()
    actual = gmb.load_model(tmp_path / "run").encoder.state_dict()
    torch.testing.assert_close(dict(actual), dict(expected), atol=1e-6, rtol=0)
    cli("train", dataset, "--out", tmp_path / "other", "--arch=gmbformer-b1", *options, fails="another encoder")


def test_run_starts_from_checkpoint_with_other_classes(cli, dataset, tmp_path):
    options = ["--set=start=greenspace-gmbformer", "--set=learning_rate=1e-9", *make_tiny_options(decoder_width=128)]
    cli("train", dataset, "--out", tmp_path / "run", "--steps=1", *options)
    torch.testing.assert_close(
        gmb.load_model(tmp_path / "run").decoder.fuse.weight, gmb.load_model().decoder.fuse.weight
    )


def test_unavailable_imagenet_weights_abort_run(cli, dataset, tmp_path, monkeypatch):
    def raise_connection_error(name, **_):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    cli(
        "train",
        dataset,
        "--out",
        tmp_path / "run",
        "--recipe=paper",
        "--arch=gmbformer-b2",
        fails=("nvidia/mit-b2", "start=random"),
    )
    assert not (tmp_path / "run").exists()


def test_subsampled_curves_keep_validations_and_endpoints(tmp_path):
    lines = [
        {"step": step, "mIoU": 1.0} if step % 7001 == 0 else {"step": step, "loss": 1 / step}
        for step in range(1, 50_001)
    ]
    (tmp_path / "m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 500')
    curves = read_metric_curves(tmp_path / "m.jsonl")
    assert curves["mIoU"][0] == list(range(7001, 50_000, 7001))
    steps, losses = curves["loss"]
    assert steps[0] == 1
    assert steps[-1] == 50_000
    assert 300 < len(steps) < 700
    assert losses == [1 / step for step in steps]


def test_mmseg_scalars_are_parsed(reference):
    scalars = (reference / "scalars.json").read_bytes()
    lines = parse_mmseg_scalars(scalars, "scalars.json")
    assert [(line["step"], round(line["mIoU"], 2)) for line in lines if "mIoU" in line] == [
        (20, 71.4),
        (40, 92.44),
        (60, 92.87),
    ]
    assert parse_mmseg_scalars(b"\xef\xbb\xbf" + scalars.replace(b"\n", b"\r\n") + b'\r\n{"lr": 0.', "") == lines
    with pytest.raises(RunError, match=r"notes\.json"):
        parse_mmseg_scalars(b"[1, 2]", "notes.json")
