"""A labeled dataset: its samples, splits, classes and NDVI sources."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gmb.config import ReaderConfig
from gmb.datasets.digests import compute_fingerprint, compute_raster_digest
from gmb.datasets.label_decoder import LabelDecoder
from gmb.datasets.label_reader import LabelReader
from gmb.datasets.label_schema import OUTSIDE_POLYGONS, LabelSchema
from gmb.datasets.label_spec import extract_class_field, ignores_outside_area
from gmb.datasets.layouts import (
    DATA_VERSION,
    SPLITS,
    VECTOR_SUFFIXES,
    DatasetLayout,
    SamplePaths,
    detect_layout,
    get_dataset_signature,
)
from gmb.datasets.polygon_labels import PolygonLabelReader, check_polygon_coverage
from gmb.datasets.raster_labels import NodataPolicy, RasterLabelReader
from gmb.datasets.samples import Sample
from gmb.datasets.splitting import add_validation_split
from gmb.errors import DatasetError
from gmb.geo.bands import SPECTRAL_INDICES
from gmb.geo.discovery import find_rasters
from gmb.geo.grid import PixelBounds
from gmb.geo.raster_io import DatasetPool, get_max_open_files
from gmb.geo.scene import Scene, share_radiometric_scales
from gmb.geo.source_files import list_source_files
from gmb.geo.spectral_indices import NdviRaster
from gmb.geo.vector_io import list_vector_files
from gmb.progress import ProgressCallback, ignore_progress
from gmb.storage.hashing import compute_short_digest
from gmb.storage.paths import StrPath, parse_path


class SegmentationDataset:
    """Images and their labels, in any supported directory layout."""

    def __init__(
        self,
        root: StrPath,
        label_spec: str | None = None,
        reader_config: ReaderConfig | None = None,
        *,
        expected_classes: Sequence[str] | None = None,
        progress: ProgressCallback = ignore_progress,
        version: int = DATA_VERSION,
    ) -> None:
        """Open and validate every file, so that invalid data is reported before training starts.

        Args:
            root: The dataset directory.
            label_spec: The value of `--labels`. By default, the label schema is detected.
            reader_config: How the images are read.
            expected_classes: A model's class names, which are used for masks that hold only class indices.
            progress: The progress callback.
            version: The `DATA_VERSION` whose rules apply.
        """
        self.root = parse_path(root)
        self.version = version
        self.layout = detect_layout(self.root, version)
        self._dataset_pool = DatasetPool(get_max_open_files())
        self.reader_config = reader_config or ReaderConfig()
        options = (label_spec, self.reader_config.model_dump_json(), expected_classes, version)
        self.signature = compute_short_digest(get_dataset_signature(self.root), options)
        """A cache key of the reader options and of the files when the dataset was opened."""
        reader_config = self._resolve_reader_config(self.layout, self.reader_config)
        class_field, label_spec = extract_class_field(label_spec)
        full_samples = []
        for index, paths in enumerate(self.layout.sample_paths):
            progress("Opening the images", index, len(self.layout.sample_paths))
            ndvi = NdviRaster(paths.ndvi_path, self._dataset_pool) if paths.ndvi_path else None
            scene = Scene(paths.image_path, reader_config, self._dataset_pool, ndvi)
            scene.check_size(scene.grid.pixel_bounds)
            reader = self._open_labels(paths, scene, class_field)
            full_samples.append(Sample(paths, scene, reader, scene.grid.pixel_bounds, paths.split or "train"))
        share_radiometric_scales([sample.scene for sample in full_samples])
        may_overlap = version > 1 and not self.layout.is_disjoint
        is_sparse = version > 1 and ignores_outside_area(label_spec)
        self.samples, self.split_description = add_validation_split(
            full_samples, progress, may_overlap=may_overlap, is_sparse=is_sparse
        )
        self._value_counts = []
        for index, sample in enumerate(self.samples):
            progress("Checking the labels", index, len(self.samples))
            self._value_counts.append(sample.label_reader.count_values(sample.bounds))
        mask_values = dict.fromkeys(value for value_counts in self._value_counts for value in value_counts)
        readers = [sample.label_reader for sample in full_samples]
        self._decoder = LabelDecoder.from_readers(
            readers, mask_values, label_spec or self.layout.label_preset, expected_classes, reject_ambiguous=version > 1
        )
        if version > 1 and OUTSIDE_POLYGONS not in self.label_schema.explicit_values:
            sample_readers = [sample.label_reader for sample in self.samples]
            check_polygon_coverage(list(zip(sample_readers, self._value_counts, strict=True)))

    @property
    def label_schema(self) -> LabelSchema:
        return self._decoder.schema

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.label_schema.class_names

    @cached_property
    def source_files(self) -> list[Path]:
        """Every file that the dataset reads, including the sources of VRTs."""
        paths = [paths.ndvi_path for paths in self.layout.sample_paths if paths.ndvi_path]
        for sample in self.samples:
            paths += [sample.paths.image_path, sample.paths.label_path]
        files = list(self.layout.split_list_paths)
        for path in dict.fromkeys(paths):
            files += list_vector_files(path) if path.suffix.lower() in VECTOR_SUFFIXES else list_source_files(path)
        return list(dict.fromkeys(files))

    @cached_property
    def spectral_indices(self) -> list[str]:
        """The spectral indices that every image has the bands for."""
        return [
            index
            for index in SPECTRAL_INDICES
            if all(sample.scene.has_spectral_index(index) for sample in self.samples)
        ]

    def open_unlabeled_scenes(self, source: str) -> list[Scene]:
        """Open the rasters in `source` with this dataset's reader configuration."""
        scenes = [Scene(path, self.reader_config, self._dataset_pool) for path in find_rasters(source)]
        for scene in scenes:
            scene.check_size(scene.grid.pixel_bounds)
        share_radiometric_scales(scenes)
        return scenes

    def get_split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`, or every sample for `all`."""
        samples = [sample for sample in self.samples if name in (sample.split, "all")]
        if not samples:
            present = [split for split in SPLITS if any(sample.split == split for sample in self.samples)]
            raise DatasetError(f"{self.root} has no split {name!r}. Available splits: {', '.join(present)}, all.")
        return samples

    def describe_split(self, split: str) -> str:
        """Return a summary of the images and classes in `split`."""
        image_count = len({sample.paths.image_path for sample in self.samples})
        used_count = len({sample.paths.image_path for sample in self.get_split(split)})
        note = "" if split == "all" else f" ({self.split_description}; --split all takes every pixel)"
        class_names = ", ".join(self.class_names)
        return f"{used_count} of {image_count} images{note}. Classes ({self.label_schema.name}): {class_names}."

    def read_labels(self, sample: Sample, bounds: PixelBounds) -> NDArray[np.uint8]:
        """Return the class indices inside `bounds`. Ignored pixels are `NO_DATA`."""
        return self._decoder.read_classes(sample.label_reader, bounds)

    def count_class_pixels(self, split: str) -> NDArray[np.int64]:
        """Return the pixel count of each class in `split`."""
        counts = np.zeros(256, np.int64)
        for sample, value_counts in zip(self.samples, self._value_counts, strict=True):
            if sample.split != split:
                continue
            for value, pixel_count in value_counts.items():
                counts[self._decoder.get_class_index(value)] += pixel_count
        return counts[: len(self.class_names)]

    def get_sample_fingerprints(self, split: str) -> list[str]:
        return [sample.fingerprint for sample in self.get_split(split) if sample.fingerprint]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the labels, the splits and the center of each image outside the test split."""
        used = [
            (sample, value_counts)
            for sample, value_counts in zip(self.samples, self._value_counts, strict=True)
            if sample.split != "test"
        ]
        return compute_fingerprint(
            used, self.get_sample_fingerprints("train"), self.get_sample_fingerprints("val"), self.label_schema
        )

    @cached_property
    def content_digest(self) -> str:
        """A digest of all pixels, labels and NDVI outside the test split. File names and compression are excluded."""
        digest = hashlib.sha256(self.fingerprint.encode())
        raster_digests: dict[Path, str] = {}
        for sample in self.samples:
            if sample.split == "test":
                continue
            for path in filter(None, (sample.paths.image_path, sample.paths.ndvi_path)):
                if path not in raster_digests:
                    raster_digests[path] = compute_raster_digest(path, self._dataset_pool)
                digest.update(raster_digests[path].encode())
        return digest.hexdigest()

    def compute_scene_digest(self, scene: Scene) -> str:
        """Return a digest of the pixels of a scene from `open_unlabeled_scenes`."""
        return "".join(compute_raster_digest(path, self._dataset_pool) for path in scene.paths)

    def _resolve_reader_config(self, layout: DatasetLayout, reader_config: ReaderConfig) -> ReaderConfig:
        """Read the fourth band as NDVI if it is not a mask. The GMBFormer authors' VOC layout stores NDVI there."""
        if layout.name != "PASCAL VOC" or reader_config.bands:
            return reader_config
        sampled_paths = layout.sample_paths[:: math.ceil(len(layout.sample_paths) / 16)]
        roles = {
            Scene(paths.image_path, reader_config, self._dataset_pool).raster_sources[0].band_layout.roles
            for paths in sampled_paths
        }
        has_ndvi = ("red", "green", "blue", "other") in roles
        return reader_config.model_copy(update={"bands": "red,green,blue,ndvi"}) if has_ndvi else reader_config

    def _open_labels(self, paths: SamplePaths, scene: Scene, class_field: str | None) -> LabelReader:
        """Open a sample's labels, and check that they align with its image."""
        if paths.label_path.suffix.lower() in VECTOR_SUFFIXES:
            if not scene.grid.is_georeferenced:
                raise DatasetError(
                    f"{paths.image_path} has no coordinates, so the polygons of {paths.label_path} cannot be "
                    "rasterized onto it."
                )
            return PolygonLabelReader(paths.label_path, scene.grid, class_field)
        nodata_policy = NodataPolicy.DECLARED if self.version > 1 else NodataPolicy.NONZERO_VALUE
        reader = RasterLabelReader(paths.label_path, scene.grid, self._dataset_pool, nodata_policy)
        reader.check_size(paths.image_path)
        if self.version > 1:
            reader.check_location(paths.image_path, is_crs_overridden=bool(self.reader_config.crs))
            reader.check_lossless()
        return reader
