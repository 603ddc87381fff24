"""One image of a dataset, or a rectangle of it, with its labels and its split."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from gmb.datasets.label_reader import LabelReader
from gmb.datasets.layouts import SamplePaths
from gmb.geo.grid import PixelBounds
from gmb.geo.scene import Scene


@dataclass(frozen=True)
class Sample:
    paths: SamplePaths
    scene: Scene
    label_reader: LabelReader
    bounds: PixelBounds
    """The part of the scene that belongs to this sample's split."""
    split: str

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the central pixels, independent of the file name. None if they are uniform."""
        row = (self.bounds.top + self.bounds.bottom) // 2
        column = (self.bounds.left + self.bounds.right) // 2
        center = PixelBounds(row, column, row, column).expand(32).intersect(self.bounds)
        rgb = self.scene.read_image(center or self.bounds).rgb
        return hashlib.sha256(rgb.tobytes()).hexdigest()[:12] if (rgb != rgb[0, 0]).any() else None
