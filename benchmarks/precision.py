"""Measure each family's agreement between bfloat16 and float32: `python -m benchmarks.precision`.

A small variant of each is trained briefly on FLAIR, and predicts the first 512 pixels of each val strip.
"""

import numpy as np
import torch

from benchmarks.timing import FLAIR_DIRECTORY, print_table
from gmb.datasets.dataset import SegmentationDataset
from gmb.geo.grid import PixelBounds
from gmb.inference.backends.openvino_export import export_graph
from gmb.inference.backends.openvino_runtime import get_core
from gmb.models.metadata import ModelCard
from gmb.storage.temporary import create_temporary_directory
from gmb.tables import Cell
from gmb.training.config import make_training_config
from gmb.training.initialization import initialize_model
from gmb.training.sampler import CropSampler
from gmb.training.trainer import Trainer

SMALL_ARCHITECTURES = (
    "gformer-b0",
    "swin-upernet-small",
    "mask2former-small",
    "deeplabv3-small",
    "deeplabv3plus-small",
    "unet-small",
)


def measure_bfloat16_agreement(arch: str, dataset: SegmentationDataset) -> dict[str, Cell]:
    recipe = make_training_config(
        "quick", {"arch": arch, "steps": 150, "warm_up": 10, "crop": 128, "batch": 4, "device": "cpu"}
    )
    card = ModelCard(architecture=recipe.resolve_architecture(), classes=dataset.class_names)
    trainer = Trainer(initialize_model(card, "random", 0), recipe, torch.device("cpu"))
    for step, batch in enumerate(CropSampler(dataset, recipe, card.architecture).iter_batches(range(recipe.steps), 1)):
        trainer.train_step(step, batch)
    patches = [sample.scene.read_image(PixelBounds(0, 0, 512, 512)).rgb[None] for sample in dataset.get_split("val")]
    class_maps = []
    with create_temporary_directory() as directory:
        export_graph(trainer.model.eval(), (512, 512), directory / "model.xml", directory / "model.bin")
        for precision in ("f32", "bf16"):
            compiled_model = get_core().compile_model(
                directory / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": precision}
            )
            class_maps.append(np.array([compiled_model([patch])[0].argmax(axis=1) for patch in patches]))
    majority_fraction = np.bincount(class_maps[0].ravel()).max() / class_maps[0].size
    return {
        "model": arch,
        "% equal": 100 * float(np.mean(class_maps[0] == class_maps[1])),
        "% in the commonest class": 100 * float(majority_fraction),
    }


if __name__ == "__main__":
    flair = SegmentationDataset(FLAIR_DIRECTORY, "flair")
    print_table("bfloat16 against float32", [measure_bfloat16_agreement(arch, flair) for arch in SMALL_ARCHITECTURES])
