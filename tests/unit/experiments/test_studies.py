"""Studies: their variants, their statistics and their tables."""

import csv
import io
import signal

import numpy as np
import pytest
import torch

from gmb.cli.main import main
from gmb.datasets.dataset import SegmentationDataset
from gmb.experiments.plans import StudyPlan
from gmb.experiments.results import compute_paired_difference
from gmb.experiments.study import Study
from gmb.models.memory.prototype import PrototypeMemory
from gmb.models.metadata import ModelCard
from gmb.models.registry import MemoryConfig
from gmb.tables import Table
from gmb.training.config import TrainingConfig
from gmb.training.initialization import initialize_model
from gmb.training.run_directory import RunConfig
from gmb.training.sampler import CropSampler
from gmb.training.trainer import Trainer
from tests.support.factories import TINY_TRAINING_OPTIONS


def read_results(directory):
    with (directory / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_paper_plan_produces_eleven_rows(cli, dataset, tmp_path):
    cli(
        "ablate",
        dataset,
        "--arch=gmbformer-b0",
        "--out",
        tmp_path / "study",
        "--plan=paper",
        "--seeds=1",
        "--steps=1",
        *TINY_TRAINING_OPTIONS,
    )
    rows = read_results(tmp_path / "study")
    suffixes = [
        "gate open",
        None,
        *(f"threshold 0.{digit}" for digit in "135"),
        "slots 32",
        "slots 128",
        "momentum 0.9",
        "momentum 0.999",
    ]
    expected = [
        "segformer-b0",
        "segformer-ndvi-b0",
        *(f"gmbformer-b0 ({suffix})" if suffix else "gmbformer-b0" for suffix in suffixes),
    ]
    assert [row["model"].removesuffix(", bank never written") for row in rows] == expected
    assert all(0 < float(row["mIoU"]) <= 100 for row in rows)
    assert rows[3]["paper's mIoU"] == "89.25"
    assert rows[3]["95% from"] == ""
    assert rows[3]["note"] == "one seed gives no interval"


@pytest.mark.slow
def test_repeated_study_trains_only_missing_runs(cli, dataset, tmp_path):
    study = Study(tmp_path / "study")
    command = ["ablate", dataset, "--out", study.directory, "--grid=slots=64,8", "--steps=2", *TINY_TRAINING_OPTIONS]
    cli(*command, "--seeds=1")
    modification_times = {path: path.stat().st_mtime_ns for path in study.directory.glob("*/*/*.safetensors")}
    assert cli(*command, "--seeds=2").err.count("seed ") == 2
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    base, small = (
        [run.get_status().best.miou for run in runs] for runs in study.get_runs_by_variant(study.load_config())
    )
    row = read_results(study.directory)[1]
    assert float(row["mIoU"]) == pytest.approx(np.mean(small), abs=1e-3)
    assert float(row["difference"]) == pytest.approx(np.mean(small) - np.mean(base), abs=1e-3)
    assert float(row["95% from"]) <= float(row["difference"]) <= float(row["95% to"])
    cli(*command, "--set=warm_up=3", fails="other settings")
    assert "Run " not in cli("ablate", *study.load_config().to_cli_args(), "--out", study.directory).err


def test_sigint_in_last_step_of_run_stops_study(dataset, tmp_path, monkeypatch):
    train_step = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda *arguments: signal.raise_signal(signal.SIGINT) or train_step(*arguments)
    )
    command = ["ablate", str(dataset), f"--out={tmp_path / 'study'}", "--grid=slots=64,8", "--seeds=1", "--steps=1"]
    assert main([*command, *TINY_TRAINING_OPTIONS]) == 130
    assert Study(tmp_path / "study").list_run_states() == ["finished", "new"]


def test_failed_run_does_not_stop_other_runs(cli, dataset, tmp_path):
    grid = f"--grid=start={tmp_path / 'absent.pth'},random"
    cli(
        "ablate",
        dataset,
        "--out",
        tmp_path / "study",
        grid,
        "--seeds=1",
        "--steps=1",
        *TINY_TRAINING_OPTIONS,
        fails="1 of 2 runs failed",
    )
    failed, finished = read_results(tmp_path / "study")
    assert failed["mIoU"] == ""
    assert "absent.pth" in failed["note"]
    assert float(finished["mIoU"]) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set=slots=8"], "published memory"),
        (["--grid=seed=1,2"], "--seeds"),
        (["--grid=slots=0"], "slots"),
        (["--grid=slots=8,9", "--arch=segformer-b0"], "has none"),
        (["--seeds=0"], "seeds"),
        (["--arch=unet"], "not unet"),
        (["--arch=unet", "--grid=steps=1,2", "--controls"], "takes none"),
    ],
)
def test_invalid_study_is_rejected(cli, dataset, tmp_path, options, message):
    cli("ablate", dataset, "--out", tmp_path / "study", *options, fails=message)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_variants_have_same_crops_and_same_common_weights(dataset):
    base = RunConfig(dataset="", recipe=TrainingConfig(crop=64, batch=2))
    opened_dataset = SegmentationDataset(dataset)
    variants = StudyPlan(name="paper").build_variants(base)
    batches = []
    weights = []
    for index in (0, 1, 3, 8):  # SegFormer, SegFormer with NDVI, GMBFormer, and GMBFormer with 128 slots
        config = variants[index].build_training_config(base, seed_offset=1)
        card = ModelCard(architecture=config.resolve_architecture(), classes=opened_dataset.class_names)
        batches.append(CropSampler(opened_dataset, config, card.architecture).sample_batch(3))
        weights.append(initialize_model(card, "random", config.seed).state_dict())
    for batch, variant_weights in zip(batches[1:], weights[1:], strict=True):
        np.testing.assert_array_equal(batch.pixels[..., :3], batches[0].pixels)
        for name, expected in weights[0].items():
            actual = variant_weights[name]
            assert torch.equal(actual if actual.shape == expected.shape else actual[:, :3], expected), name
    assert torch.equal(weights[2]["memory.query.weight"], weights[3]["memory.query.weight"])


def test_controls_disable_bank_writes_or_reads():
    base = RunConfig(dataset="", recipe=TrainingConfig())
    frozen, fusion_only = (
        variant.build_training_config(base).resolve_architecture().memory
        for variant in StudyPlan(name="paper", controls=True).build_variants(base)[-2:]
    )
    features = torch.randn(2, 16, 4, 4)
    green = torch.ones(2)
    for memory_config, expects_writes, expects_reads in (
        (MemoryConfig(), True, True),
        (frozen, False, True),
        (fusion_only, False, False),
    ):
        memory = PrototypeMemory(16, memory_config, class_count=2)
        memory.write_slots(features, green)
        before = memory.eval()(features)
        memory.bank.neg_()
        assert bool(memory.writes.any()) == expects_writes
        assert torch.equal(memory(features), before) != expects_reads


def test_confidence_interval_is_paired_students_t():
    # The differences 1, 2 and 3 have a standard deviation of 1, and t is 4.303 for two degrees of freedom.
    mean, interval = compute_paired_difference({0: 51, 1: 72, 2: 93, 3: 10}, {0: 50, 1: 70, 2: 90})
    assert (mean, *interval) == pytest.approx((2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    assert compute_paired_difference({0: 51}, {0: 50, 1: 70}) == (1, None)


def test_table_exports_escape_names():
    table = Table([{"name": "=1+1", "gain": -1.5}, {"name": r"a|b_c & \input{x} τ", "gain": None}])
    assert list(csv.reader(io.StringIO(table.to_csv())))[1] == ["'=1+1", "-1.5"]
    assert " ".join(table.to_markdown().splitlines()[3].split()) == r"| a\|b\_c \& \\input{x} τ | |"
    assert r"a\textbar{}b\_c \& \textbackslash{}input\{x\} $\tau$ & -- \\" in table.to_latex()
