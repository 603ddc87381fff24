"""Fit and evaluate the test that separates photographs from reflectance: `python -m benchmarks.radiometry`.

Real 8-bit images are dithered and re-encoded in both ways. The fitted and the held-out images have no source in common.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import FLAIR_DIRECTORY
from gmb.geo.radiometry import (
    MIN_PHOTOGRAPH_MEDIAN,
    compute_histogram_features,
    detect_radiometric_scale,
    estimate_full_scale,
)
from gmb.geo.raster_io import DatasetPool

_FITTED_PATTERNS = [
    "flair/train/images/*.tif",
    *(f"tiles/{name}/???[05].jpg" for name in ("dubai", "estonia", "magdeburg", "nepal", "ucmerced", "wallonia")),
]
_HELD_OUT_PATTERNS = [
    "flair/val/images/*.tif",
    "naip/2020/*[37].tif",
    *(f"tiles/{name}/???[137].jpg" for name in ("geneva", "japan_namie", "south_tyrol")),
]
_PHOTOGRAPH_WEIGHT = 16
"""Each image gives several reflectance samples, and photographs are the more common input."""
_L2_PENALTY = 0.05


def read_images(patterns: list[str], rng: np.random.Generator) -> Iterator[NDArray]:
    """Yield (3, pixels) from 0 to 1, dithered so that no 8-bit levels remain."""
    for path in sorted(path for pattern in patterns for path in FLAIR_DIRECTORY.parent.glob(pattern)):
        with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
            colors = dataset.read((1, 2, 3), window=((0, 512), (0, 512))).reshape(3, -1)
        brightest = colors[:, colors.max(axis=0).argmax()]
        colors = np.c_[colors[:, rng.integers(colors.shape[1], size=4095)], brightest]
        yield (colors + rng.uniform(-0.5, 0.5, colors.shape)).clip(0, 255) / 255


def encode_image(image: NDArray, rng: np.random.Generator) -> Iterator[tuple[str, bool, NDArray]]:
    """Yield the name of each encoding, whether it is a photograph, and the stored values."""
    yield "Photograph, 12 bits", True, (image * 4095).round().astype(np.uint16)
    if rng.random() < 0.2:
        overshoot = rng.normal(1, 0.02, image.shape[1])
        yield "Photograph, 12 bits, resampled", True, (image * overshoot * 4095).astype(np.uint16)
    for unit in (1, 100, 10_000, 65_535):
        for atmosphere, haze in (("surface", 0), ("with haze", rng.uniform(0.01, 0.04))):
            white_reflectance = np.exp(rng.uniform(np.log(0.15), 0))
            reflectance = white_reflectance * image**2.2 + haze * np.array([[0.6], [1], [1.5]])
            yield f"Reflectance × {unit:,}, {atmosphere}", False, (reflectance * unit).astype(np.float32)


def fit_weights(rng: np.random.Generator) -> NDArray:
    """Fit a logistic regression by Newton's method, on the samples that are bright enough to be ambiguous."""
    rows = []
    labels = []
    for image in read_images(_FITTED_PATTERNS, rng):
        for _, is_photograph, values in encode_image(image, rng):
            colors = values / estimate_full_scale(values)
            if np.median(colors) >= MIN_PHOTOGRAPH_MEDIAN:
                rows.append(compute_histogram_features(colors))
                labels.append(is_photograph)
    features = np.array(rows)
    sample_weights = np.where(labels, _PHOTOGRAPH_WEIGHT, 1)
    weights = np.zeros(features.shape[1])
    for _ in range(25):
        probabilities = 1 / (1 + np.exp(-features @ weights))
        hessian = (features.T * sample_weights * probabilities * (1 - probabilities)) @ features
        gradient = features.T @ (sample_weights * (labels - probabilities)) - _L2_PENALTY * weights
        weights += np.linalg.solve(hessian + _L2_PENALTY * np.eye(len(weights)), gradient)
    return weights


def main() -> None:
    """Print the fitted weights, and the held-out errors of the weights that `gmb.geo.radiometry` has now."""
    print("Fitted weights:", fit_weights(np.random.default_rng(0)).round(1).tolist())
    rng = np.random.default_rng(1)
    sample_counts: Counter[str] = Counter()
    error_counts: Counter[str] = Counter()
    for image in read_images(_HELD_OUT_PATTERNS, rng):
        for name, is_photograph, values in encode_image(image, rng):
            sample_counts[name] += 1
            error_counts[name] += (detect_radiometric_scale(values, None).gamma == 1) != is_photograph
    for name, sample_count in sorted(sample_counts.items()):
        print(f"{name}: {error_counts[name]} of {sample_count} get the wrong curve")


if __name__ == "__main__":
    main()
