"""Sample the files of a scene to choose their common radiometric scale."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gmb.config import ReaderConfig
from gmb.errors import SceneError
from gmb.geo.false_color import check_true_color
from gmb.geo.radiometry import RadiometricScale, detect_radiometric_scale
from gmb.geo.raster_source import RasterSource

_MAX_SAMPLED_SOURCES = 32


def compute_radiometric_scales(
    sources: Sequence[RasterSource], reader_config: ReaderConfig, scene_name: str
) -> dict[np.dtype, RadiometricScale]:
    """Return one scale per data type among `sources`.

    Raises:
        SceneError: If every pixel is nodata.
        BandOrderError: If the pixels are false color or grayscale.
    """
    scales = {}
    has_data = False
    for dtype in dict.fromkeys(source.dtype for source in sources):
        dtype_sources = sorted(
            (source for source in sources if source.dtype == dtype), key=lambda source: str(source.path)
        )
        sample = _sample_sources(dtype_sources)
        has_data |= sample is not None
        detected = (
            RadiometricScale()
            if sample is None or dtype == np.uint8
            else detect_radiometric_scale(sample, dtype_sources[0].bit_depth)
        )
        white = reader_config.white
        if white:  # in stored units
            scale, offset = dtype_sources[0].calibrations.get("red", (1, 0))
            white = white * scale + offset
        gamma = reader_config.gamma or (1 if white else detected.gamma)
        scales[dtype] = RadiometricScale(
            white or detected.white_level, gamma, detected.overrides_bit_depth and not white
        )
    if not has_data:
        raise SceneError(f"{scene_name} contains only nodata.")
    if not reader_config.bands:
        sampled_sources = sources[:: math.ceil(len(sources) / _MAX_SAMPLED_SOURCES)]
        patches_per_side = 4 if len(sampled_sources) < 4 else 2
        samples = {
            str(source.path): scales[source.dtype](source.sample_valid_values(patches_per_side)[:3])
            for source in sampled_sources
        }
        check_true_color(samples, scene_name)
    return scales


def _sample_sources(sources: Sequence[RasterSource]) -> NDArray | None:
    samples = []
    if sources[0].dtype != np.uint8:  # uint8 needs no scaling, so any valid pixel suffices
        sampled_sources = sources[:: math.ceil(len(sources) / _MAX_SAMPLED_SOURCES)]
        samples = [
            sample
            for source in sampled_sources
            if (sample := source.sample_valid_values(8 if len(sampled_sources) < 4 else 3)).size
        ]
    if not samples:
        return next((sample for source in sources if (sample := source.sample_valid_values(1)).size), None)
    bands = min(map(len, samples))
    return np.hstack([sample[:bands] for sample in samples])
