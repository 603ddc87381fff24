"""A predicted class raster and the metadata in its tags."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gmb.classes import get_class_colors
from gmb.errors import SceneError
from gmb.geo.grid import PixelBounds, RasterGrid
from gmb.geo.raster_io import DatasetPool, read_grid
from gmb.geo.remote import RasterPath
from gmb.inference.map_metadata import MapMetadata

FORMAT_VERSION = 1
OOD_WARNING_FRACTION = 0.3
"""The fraction of out-of-distribution pixels that triggers a warning. In-distribution scenes stay below it."""


def build_prediction_tags(classes: Sequence[str], metadata: MapMetadata) -> dict[str, str]:
    """Return the GeoTIFF tags that `PredictionRaster.from_file` reads."""
    values = {
        "GMB_FORMAT": FORMAT_VERSION,
        "GMB_CLASSES": classes,
        "GMB_COLOURS": get_class_colors(classes),
        "GMB_MAKING": metadata.to_tag_values(),
    }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}


def is_prediction_raster(path: RasterPath) -> bool:
    with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
        return "GMB_FORMAT" in dataset.tags()


@dataclass(frozen=True)
class PredictionRaster:
    """A map on disk. `classes` holds the class names, indexed by pixel value."""

    path: Path
    grid: RasterGrid
    classes: tuple[str, ...]
    metadata: MapMetadata

    @classmethod
    def from_file(cls, path: Path) -> PredictionRaster:
        """Read a map's grid and tags, but not its pixels.

        Raises:
            SceneError: If the tags are missing, corrupt or of a later format.
        """
        with DatasetPool() as dataset_pool, dataset_pool.acquire_dataset(path) as dataset:
            tags = dataset.tags()
            grid = read_grid(dataset)
        if "GMB_FORMAT" not in tags:
            raise SceneError(f"{path} is not a map made by gmb.")
        if tags["GMB_FORMAT"] != str(FORMAT_VERSION):
            raise SceneError(f"{path} has map format {tags['GMB_FORMAT']}. Upgrade gmbformer to open it.")
        try:
            classes = tuple(json.loads(tags["GMB_CLASSES"]))
            metadata = MapMetadata.model_validate_json(tags["GMB_MAKING"])
        except (KeyError, TypeError, ValueError) as error:
            raise SceneError(f"The GMB_CLASSES or GMB_MAKING tag of {path} is missing or corrupt.") from error
        return cls(path, grid, classes, metadata)

    @property
    def area(self) -> PixelBounds:
        """The bounds of the map in its scene's pixels."""
        return self.metadata.area or self.grid.pixel_bounds

    @property
    def ood_fraction(self) -> float:
        """The fraction of the valid pixels that are out of distribution."""
        return (self.metadata.ood_pixel_count or 0) / max(1, sum(self.metadata.class_pixel_counts or ()))

    def account(self) -> dict[str, str]:
        """Describe the reader's decisions and the model, by topic."""
        metadata = self.metadata
        return metadata.input_description | {"Model": f"{metadata.model_name} ({metadata.backend_description})"}

    def shares(self) -> dict[str, float]:
        """Return each class's fraction of the valid pixels."""
        counts = self.metadata.class_pixel_counts or ()
        return {name: count / max(1, sum(counts)) for name, count in zip(self.classes, counts, strict=True)}

    def format_ood_warning(self, remedy: str) -> str | None:
        """Return a warning that ends with `remedy`, or None if `ood_fraction` is below `OOD_WARNING_FRACTION`."""
        if self.ood_fraction < OOD_WARNING_FRACTION:
            return None
        return (
            f"{self.ood_fraction:.0%} of this area is unlike the imagery that the model was trained on, "
            f"so expect more errors. {remedy}"
        )
