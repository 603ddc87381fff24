"""Simulate a user who clicks on prediction errors: `python -m benchmarks.teaching MODEL ZONE [SPLIT...]`.

ZONE is a FLAIR zone. The default splits are `train` and `val`.
"""

import sys
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

import gmb
from benchmarks.timing import FLAIR_DIRECTORY, print_table
from gmb.classes import NO_DATA
from gmb.correction.annotations import PointAnnotation
from gmb.correction.corrector import FewShotCorrector
from gmb.datasets.dataset import SegmentationDataset
from gmb.errors import CorrectionError
from gmb.evaluation.metrics import SegmentationMetrics, compute_confusion_matrix
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene
from gmb.tables import Cell

CLICK_COUNTS = (0, 5, 10, 20, 30)
SEED_COUNT = 5
EROSION_RADIUS = 8
"""A click is at least this many pixels inside a misclassified region."""
EXCLUSION_RADIUS = 32
"""Pixels within this distance of a click are not scored."""
_DECIMATION_FACTOR = 4
_DECIMATE = np.s_[::_DECIMATION_FACTOR, ::_DECIMATION_FACTOR]


class CorrectionSimulator:
    def __init__(self, model: str, zone: str, splits: Sequence[str]) -> None:
        dataset = SegmentationDataset(FLAIR_DIRECTORY, "flair")
        strips = [
            sample
            for sample in dataset.samples
            if sample.paths.image_path.name.startswith(zone) and sample.split in splits
        ]
        self.classes = dataset.class_names
        self.scene = Scene([sample.paths.image_path for sample in strips])
        self.corrector = FewShotCorrector(gmb.load_model(model), self.scene)
        self.ground_truth = {}
        for strip in strips:
            footprint = self.scene.grid.compute_footprint(strip.scene.grid)
            for box in strip.bounds.split_into_blocks(512, 512):
                labels = dataset.read_labels(strip, box)
                self.ground_truth[box.translate(footprint.top, footprint.left)] = labels[_DECIMATE]
        self.baseline_predictions = self.predict_blocks([])

    def predict_blocks(self, annotations: Sequence[PointAnnotation]) -> dict[PixelBounds, NDArray]:
        blocks = self.corrector.create_predictor(annotations).predict_blocks(list(self.ground_truth))
        return {block.bounds: block.layers["classes"][0][_DECIMATE] for block in blocks}

    def compute_miou(self, predictions: dict[PixelBounds, NDArray], annotations: Sequence[PointAnnotation]) -> float:
        counts = np.zeros((len(self.classes),) * 2, np.int64)
        for box, labels in self.ground_truth.items():
            rows, columns = np.indices(labels.shape) * _DECIMATION_FACTOR + np.array(box[:2])[:, None, None]
            is_excluded = np.zeros(labels.shape, bool)
            for row, column, _ in annotations:
                if box.expand(EXCLUSION_RADIUS).intersect(PixelBounds(row, column, row, column).expand(1)):
                    is_excluded |= np.hypot(rows - row, columns - column) <= EXCLUSION_RADIUS
            counts += compute_confusion_matrix(
                np.where(is_excluded, NO_DATA, labels).astype(np.uint8), predictions[box], len(counts)
            )
        miou = SegmentationMetrics.from_confusion_matrix(counts, self.classes).miou
        assert miou is not None
        return miou

    def simulate_clicks(
        self, rng: np.random.Generator
    ) -> dict[int, tuple[list[PointAnnotation], dict[PixelBounds, NDArray]]]:
        """Return the annotations and predictions by click count. A block is predicted again before each click."""
        annotations: list[PointAnnotation] = []
        results = {0: (annotations, self.baseline_predictions)}
        for count in CLICK_COUNTS[1:]:
            error_counts = np.array(
                [self._compute_error_mask(box, classes).sum() for box, classes in results[max(results)][1].items()]
            )
            while len(annotations) < count:
                box = list(self.ground_truth)[rng.choice(len(error_counts), p=error_counts / error_counts.sum())]
                current_classes = self.corrector.create_predictor(annotations).predict_classes(box)[_DECIMATE]
                if len(error_positions := np.argwhere(self._compute_error_mask(box, current_classes))):
                    annotations = self._add_annotation(
                        annotations, box, error_positions[rng.choice(len(error_positions))], 0
                    )
            results[count] = annotations, self.predict_blocks(annotations)
        return results

    def add_mislabeled_annotation(
        self, annotations: list[PointAnnotation], rng: np.random.Generator
    ) -> list[PointAnnotation]:
        """Return `annotations` plus one at a random position with a wrong class."""
        box = list(self.ground_truth)[rng.integers(len(self.ground_truth))]
        labeled_positions = np.argwhere(self.ground_truth[box] != NO_DATA)
        position = labeled_positions[rng.choice(len(labeled_positions))]
        return self._add_annotation(annotations, box, position, int(rng.integers(1, len(self.classes))))

    def apply_oracle_corrections(self, annotations: list[PointAnnotation]) -> dict[PixelBounds, NDArray]:
        """Return the upper bound of local editing: each clicked error region is fully corrected within its block."""
        predictions = {box: classes.copy() for box, classes in self.baseline_predictions.items()}
        for (box, classes), (row, column, label) in product(predictions.items(), annotations):
            if box.intersect(PixelBounds(row, column, row + 1, column + 1)):
                error_regions = ndimage.label((classes != label) & (self.ground_truth[box] == label))[0]
                position = (row - box.top) // _DECIMATION_FACTOR, (column - box.left) // _DECIMATION_FACTOR
                if clicked_region := error_regions[position]:
                    classes[error_regions == clicked_region] = label
        return predictions

    def sample_ndvi_annotations(self, rng: np.random.Generator) -> list[PointAnnotation]:
        """Return annotations without clicks, at pixels where an unambiguous NDVI contradicts the prediction."""
        candidates = []
        for box, classes in self.baseline_predictions.items():
            ndvi = np.asarray(self.scene.read_image(box, spectral_index="ndvi").spectral_index)[_DECIMATE]
            for label, is_wrong in ((1, (ndvi > 0.4) & (classes == 0)), (0, (ndvi < -0.2) & (classes > 0))):
                positions = np.argwhere(ndimage.binary_erosion(is_wrong)) * _DECIMATION_FACTOR + box[:2]
                candidates += [PointAnnotation(row, column, label) for row, column in positions.tolist()]
        return [candidates[index] for index in rng.permutation(len(candidates))[: CLICK_COUNTS[-1]]]

    def _compute_error_mask(self, box: PixelBounds, classes: NDArray) -> NDArray:
        is_wrong = (classes != self.ground_truth[box]) & (self.ground_truth[box] != NO_DATA)
        return np.asarray(ndimage.binary_erosion(is_wrong, iterations=EROSION_RADIUS // _DECIMATION_FACTOR))

    def _add_annotation(
        self, annotations: list[PointAnnotation], box: PixelBounds, position: NDArray, class_offset: int
    ) -> list[PointAnnotation]:
        row, column = (position * _DECIMATION_FACTOR + box[:2]).tolist()
        extended_annotations = [
            *annotations,
            PointAnnotation(row, column, (int(self.ground_truth[box][*position]) + class_offset) % len(self.classes)),
        ]
        try:
            self.corrector.fit_head(extended_annotations)
        except CorrectionError as error:
            print(error)
            return annotations
        return extended_annotations


def simulate_session(simulator: CorrectionSimulator, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    results = simulator.simulate_clicks(rng)
    annotations, predictions = results[CLICK_COUNTS[-1]]
    noisy_annotations = simulator.add_mislabeled_annotation(annotations, rng)
    curve = {
        f"{count} clicks": simulator.compute_miou(prediction, noisy_annotations)
        for count, (_, prediction) in results.items()
    }
    first_miou, *_, last_miou = curve.values()
    ndvi_annotations = simulator.sample_ndvi_annotations(rng)
    is_applied = (
        predictions[box][
            (annotation.row - box.top) // _DECIMATION_FACTOR, (annotation.column - box.left) // _DECIMATION_FACTOR
        ]
        == annotation.class_index
        for annotation in annotations
        for box in predictions
        if box.intersect(PixelBounds(annotation.row, annotation.column, annotation.row + 1, annotation.column + 1))
    )
    oracle_miou = simulator.compute_miou(simulator.apply_oracle_corrections(annotations), noisy_annotations)
    noisy_miou = simulator.compute_miou(simulator.predict_blocks(noisy_annotations), noisy_annotations)
    ndvi_miou = simulator.compute_miou(simulator.predict_blocks(ndvi_annotations), [])
    return curve | {
        "% of the gap": 100 * (last_miou - first_miou) / (100 - first_miou),
        "% by a perfect brush": 100 * (oracle_miou - first_miou) / (100 - first_miou),
        "% of clicks taken": 100 * float(np.mean(list(is_applied))),
        "a wrong click": noisy_miou - last_miou,
        "NDVI for clicks": ndvi_miou - simulator.compute_miou(simulator.baseline_predictions, []),
    }


if __name__ == "__main__":
    simulator = CorrectionSimulator(sys.argv[1], sys.argv[2], sys.argv[3:] or ("train", "val"))
    runs = [simulate_session(simulator, seed) for seed in range(SEED_COUNT)]
    rows: list[dict[str, Cell]] = [
        {"of five seeds": name, **{key: float(summary([run[key] for run in runs])) for key in runs[0]}}
        for name, summary in (("mean", np.mean), ("minimum", np.min), ("maximum", np.max))
    ]
    print_table(f"{simulator.corrector.model.card.display_name} on {sys.argv[2]}, in mIoU", rows)
