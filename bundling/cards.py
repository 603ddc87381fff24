"""Build the description in a bundled model's card. Every statistic in it is measured here."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bundling.checks import evaluate_long_beach, evaluate_open_sea
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix
from gmb.inference.backends.base import InferenceBackend, open_backend
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.models.hub import HIGHEST_ACCURACY_MODEL

_DATA = (
    "Six zones of the Hérault from FLAIR #1 (IGN; Garioud et al., 2022; Open Licence 2.0), labelled by IGN's "
    "photo-interpreters. USDA NAIP chips of four Californian cities (Ventura et al., 2024; CC BY 4.0), model-labelled "
    "from their NDVI and from the trees that the authors marked. "
    "Made-up green water, and FLAIR's grass, trees and roofs recoloured."
)
_ENCODER = "facebook/dinov2-small (Meta; Oquab et al., 2023; Apache 2.0)"
_FAILURES = (
    "Tall brush and trees are confused, and so are dry grass and bare soil. Small lawns beside trees are often "
    "taken for trees. "
    "It has seen no winter, snow, tropics or artificial turf."
)
_STUDENT_DATA = " Made-up terraced streets."
_STUDENT_FAILURES = " In a town unlike those that it has seen, it is less often right than greenspace-dino."


def build_model_description(
    name: str,
    model_path: Path,
    data_directory: Path,
    holdouts: Mapping[str, tuple[Path, Path]],
    *,
    is_final: bool = False,
) -> dict[str, str]:
    """Return the card's text by topic. `holdouts` maps a zone to a checkpoint trained without it, and its dataset."""
    backend = open_backend(model_path)
    flair = SegmentationDataset(data_directory / "flair", "flair")
    town = [sample for sample in flair.get_split("val") if sample.paths.image_path.name.startswith("town")]
    long_beach = evaluate_long_beach(backend, data_directory)
    is_student = name != HIGHEST_ACCURACY_MODEL
    zone_scores = []
    for zone, (checkpoint, dataset_directory) in holdouts.items():
        holdout_dataset = SegmentationDataset(dataset_directory, "flair")
        zone_scores.append(
            f"{zone}: {_format_scores(open_backend(checkpoint), holdout_dataset, holdout_dataset.get_split('val'))}"
        )
    return {
        "Data": _DATA + _STUDENT_DATA if is_student else _DATA,
        "Stands on": f"{_ENCODER}, downloaded on first use."
        if name == HIGHEST_ACCURACY_MODEL
        else f"Distilled from {HIGHEST_ACCURACY_MODEL}, which stands on {_ENCODER}.",
        "FLAIR val": _format_scores(backend, flair, flair.get_split("val")),
        "FLAIR test": _format_scores(backend, flair, flair.get_split("test")) if is_final else "Not scored.",
        "Town alone": f"{_format_scores(backend, flair, town)} This is its part of val.",
        "Zones left out": f"By much shorter runs without the zone. {' '.join(zone_scores)}"
        if zone_scores
        else "Not measured.",
        "Long Beach": (
            f"Never trained on. {long_beach['trees found']:.1f}% of the marked trees are mapped as tree, and "
            f"{long_beach['lawn taken for tree']:.1f}% of the sunlit green that is over 9 m from any. "
            f"{long_beach['green mIoU']:.1f} mIoU against NDVI above 0.2."
        ),
        "Open sea": f"{evaluate_open_sea(backend, data_directory):.1f}% is mapped as green.",
        "Known failures": _FAILURES + _STUDENT_FAILURES if is_student else _FAILURES,
    }


def _format_scores(backend: InferenceBackend, dataset: SegmentationDataset, samples: Sequence[Sample]) -> str:
    counts = np.zeros((len(dataset.class_names),) * 2, np.int64)
    ood_count = 0
    for sample in samples:
        predictor = SlidingWindowPredictor(sample.scene, backend)
        for block in predictor.predict_blocks(predictor.list_blocks(sample.bounds)):
            counts += compute_confusion_matrix(
                dataset.read_labels(sample, block.bounds), block.layers["classes"][0], len(counts)
            )
            ood_count += block.ood_pixel_count
    metrics = SegmentationMetrics.from_confusion_matrix(counts, dataset.class_names)
    by_class = ", ".join(f"{name} {class_metrics.iou:.1f}" for name, class_metrics in metrics.classes.items())
    return f"{metrics.miou:.1f} mIoU ({by_class}); {ood_count / counts.sum():.0%} unfamiliar."
