"""Predict blocks and encode them for `BlockWriter`."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from gmb.geo.block_writer import encode_block
from gmb.geo.grid import PixelBounds
from gmb.inference.predictor import SlidingWindowPredictor
from gmb.progress import ProgressCallback, ignore_progress


def predict_encoded_blocks(
    predictor: SlidingWindowPredictor,
    blocks: Sequence[PixelBounds],
    layer_names: Sequence[str],
    progress: ProgressCallback = ignore_progress,
) -> Iterator[tuple[PixelBounds, bytes]]:
    """Yield each block's bounds and its encoded GeoTIFF, which is empty if the block has no valid pixel.

    The GeoTIFF has the bands of each of `layer_names` (keys of `LAYER_FUNCTIONS`, which must include `classes`). It
    also stores the pixel count of each class, followed by the count of out-of-distribution pixels.
    """
    for block, block_layers, ood_pixel_count in predictor.predict_blocks(blocks, layer_names, progress):
        if block_layers:
            class_count = len(predictor.card.classes)
            class_pixel_counts = Image.fromarray(block_layers["classes"][0]).histogram()[:class_count]
            bands = np.concatenate(list(block_layers.values()))
            yield block, encode_block(bands, [*class_pixel_counts, ood_pixel_count])
        else:
            yield block, b""
