"""Benchmark a B0 training step against plain transformers: `python -m benchmarks.training`."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.peers import build_baseline_segformer
from benchmarks.timing import FLAIR_DIRECTORY, measure_interleaved, print_table
from gmb.datasets.dataset import SegmentationDataset
from gmb.models.metadata import ModelCard
from gmb.training.config import TrainingConfig
from gmb.training.initialization import initialize_model
from gmb.training.launch import run_training
from gmb.training.run_directory import RunConfig
from gmb.training.sampler import CropSampler
from gmb.training.trainer import Trainer


def benchmark_training_step() -> None:
    dataset = SegmentationDataset(FLAIR_DIRECTORY, "flair")
    recipe = TrainingConfig(device="cpu")
    card = ModelCard(architecture=recipe.resolve_architecture(), classes=dataset.class_names)
    batch = CropSampler(dataset, recipe, card.architecture).sample_batch(0)
    trainer = Trainer(initialize_model(card, "random", 0), recipe, torch.device("cpu"))
    baseline_model = build_baseline_segformer("b0").train()
    optimizer = torch.optim.AdamW(baseline_model.parameters(), 1e-3)
    labels = torch.from_numpy(batch.labels).long()
    images = trainer.model.normalize_pixels(torch.from_numpy(batch.pixels)).contiguous()

    def run_baseline_step() -> None:
        optimizer.zero_grad()
        baseline_model(images, labels).loss.backward()
        optimizer.step()

    times = measure_interleaved(
        {"transformers, float32": run_baseline_step, "gmb": lambda: trainer.train_step(0, batch)}, round_count=15
    )
    baseline_seconds = next(iter(times.values()))
    print_table(
        "Eight 256-pixel crops",
        [
            {"step": name, "ms": 1000 * seconds, "speed-up": baseline_seconds / seconds}
            for name, seconds in times.items()
        ],
    )


def benchmark_data_loading() -> None:
    recipe = TrainingConfig(steps=150, validate_every=150, device="cpu")
    with tempfile.TemporaryDirectory() as directory:
        run_training(RunConfig(dataset=str(FLAIR_DIRECTORY), labels="flair", recipe=recipe), Path(directory))
        lines = [
            line
            for line in map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
            if "loss" in line
        ]
    wait_seconds = sum(
        line["data_wait"] * (line["step"] - previous_line["step"]) for previous_line, line in pairwise(lines)
    )
    total_seconds, step_count = (lines[-1][key] - lines[0][key] for key in ("seconds", "step"))
    print_table(
        "A whole run on FLAIR",
        [{"ms a step": 1000 * total_seconds / step_count, "% waiting for data": 100 * wait_seconds / total_seconds}],
    )


if __name__ == "__main__":
    benchmark_training_step()
    benchmark_data_loading()
