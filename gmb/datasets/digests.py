"""The dataset digests that `run.json` stores. Their serialization is a stored format."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import numpy as np

from gmb.datasets.label_reader import MaskValue
from gmb.datasets.label_schema import LabelSchema
from gmb.datasets.samples import Sample
from gmb.geo.nodata import MaskedRaster
from gmb.geo.raster_io import DatasetPool, read_grid
from gmb.geo.remote import RasterPath

_STRIP_PIXELS = 2**22


def compute_fingerprint(
    samples: Iterable[tuple[Sample, Iterable[MaskValue]]],
    train_fingerprints: Sequence[str],
    validation_fingerprints: Sequence[str],
    label_schema: LabelSchema,
) -> str:
    """Hash the samples, each with its mask values. The hashed text is explicit, so renaming a class keeps it."""
    sample_texts = []
    for sample, mask_values in samples:
        bounds_text = "Box(top={}, left={}, bottom={}, right={})".format(*sample.bounds)
        value_texts = sorted(f"Entry(number={value.number}, word={value.text!r})" for value in mask_values)
        checksum = sample.label_reader.checksums[sample.bounds]
        sample_texts.append(f"({sample.split!r}, {bounds_text}, {checksum}, {_format_list(value_texts)})")
    mapping_texts = sorted(f"({value!r}, {index})" for value, index in label_schema.value_to_class.items())
    parts = [
        _format_list(sample_texts),
        _format_list(map(repr, train_fingerprints)),
        _format_list(map(repr, validation_fingerprints)),
        f"(({', '.join(map(repr, label_schema.class_names))}), {_format_list(mapping_texts)})",
    ]
    return hashlib.sha256(f"({', '.join(parts)})".encode()).hexdigest()[:20]


def _format_list(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def compute_raster_digest(path: RasterPath, dataset_pool: DatasetPool) -> str:
    """Hash the decoded values of every band, their validity, and the metadata that gives them meaning."""
    raster = MaskedRaster(path, dataset_pool)
    with dataset_pool.acquire_dataset(path) as dataset:
        grid = read_grid(dataset)
        other_bands = [band for band in range(dataset.count) if band not in raster.band_indices]
        band_tags = [tag.name for tag in dataset.colorinterp]
        metadata = [dataset.dtypes, dataset.scales, dataset.offsets, dataset.descriptions, band_tags]
    pixel_size = [f"{size:.4g}" for size in grid.pixel_size or ()]
    digest = hashlib.sha256(json.dumps([grid.pixel_bounds.shape, grid.transform[:6], pixel_size, metadata]).encode())
    for strip in grid.pixel_bounds.split_into_blocks(max(1, _STRIP_PIXELS // grid.width), grid.width):
        values, valid = raster.read_masked(strip, extra_bands=other_bands)
        digest.update(np.ascontiguousarray(values).data)
        digest.update(np.packbits(valid).data)
    return digest.hexdigest()
