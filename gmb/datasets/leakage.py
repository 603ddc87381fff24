"""Report splits that overlap."""

from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.layouts import SPLITS
from gmb.datasets.overlap import find_overlaps
from gmb.datasets.samples import Sample


def describe_split_leakage(dataset: SegmentationDataset, split: str | None = None) -> list[str]:
    """Return a warning for each pair of splits that overlap. With `split`, only for the pairs that include it."""
    if len({sample.split for sample in dataset.samples}) < 2:
        return []
    samples = [sample for sample in dataset.samples if sample.split in SPLITS]
    pairs: dict[tuple[str, str], list[list[Sample]]] = {}
    for first, second in find_overlaps(samples):
        pair = sorted((samples[first], samples[second]), key=lambda sample: sample.split)
        splits = (pair[0].split, pair[1].split)
        if splits[0] != splits[1] and split in (None, *splits):
            pairs.setdefault(splits, []).append(pair)
    warnings = []
    for splits, overlapping in pairs.items():
        count = len(overlapping)
        example = " and ".join(str(sample.paths.image_path.relative_to(dataset.root)) for sample in overlapping[0])
        warnings.append(
            f"{' and '.join(splits)} overlap in {count} {'pair' if count == 1 else 'pairs'} of images, "
            f"such as {example}. Scores will be too high."
        )
    return warnings
