"""An inference backend without a model, for tests of reading, blending and writing."""

import numpy as np

from gmb.models.metadata import ModelCard
from gmb.models.registry import get_architecture

CLASS_NAMES = ("background", "low vegetation", "tree")
OUTPUT_STRIDE = 4


def compute_stub_logits(pixels):
    """Return logits (N, 3, H / 4, W / 4) from the mean color of each 4 × 4 cell of `pixels` (N, H, W, channels).

    A cell is background unless it is green, and is a tree if it is also dark.
    """
    height, width = pixels.shape[1:3]
    padding = ((0, 0), (0, -height % OUTPUT_STRIDE), (0, -width % OUTPUT_STRIDE), (0, 0))
    padded = np.pad(pixels[..., :3], padding, "edge")
    offsets = np.ndindex(OUTPUT_STRIDE, OUTPUT_STRIDE)
    sums = sum(padded[:, y::OUTPUT_STRIDE, x::OUTPUT_STRIDE].astype(np.float32) for y, x in offsets)
    red, green, blue = np.moveaxis(sums / OUTPUT_STRIDE**2, -1, 0)
    # The constants are not multiples of 1/16, so that no cell has a tie.
    greenness = (2 * green - red - blue - 12.01) / 4
    darkness = (85.03 - green) / 8
    return np.stack([-greenness, np.minimum(greenness, -darkness), np.minimum(greenness, darkness)], axis=1)


class StubBackend:
    """Both a backend and its session. `inferred_shapes` records the shape of every batch."""

    description = "stub"
    batch_size = 1
    worker_count = 1

    def __init__(self, model_digest="stub", pixel_sizes=(0.2, 0.6)):
        architecture = get_architecture("segformer-b0")
        self.card = ModelCard(architecture=architecture, classes=CLASS_NAMES, pixel_sizes=pixel_sizes)
        self.model_digest = model_digest
        self.inferred_shapes = []

    def create_session(self, shape, window_count):
        return self

    def __call__(self, pixels):
        self.inferred_shapes.append(pixels.shape)
        return compute_stub_logits(pixels)


def install_stub_backend(monkeypatch, **options):
    """Make `gmb.predict` and `gmb predict` in this process use a `StubBackend`, and return it."""
    backend = StubBackend(**options)
    monkeypatch.setattr("gmb.inference.predict.open_backend", lambda *arguments: backend)
    return backend
