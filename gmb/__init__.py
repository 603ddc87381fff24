"""Map urban green space in aerial imagery with GMBFormer."""

from typing import TYPE_CHECKING

import lazy_loader

from gmb.errors import GmbError

__version__ = "0.1.0"
__all__ = ["GmbError", "build_model", "load_model", "measure_areas", "predict", "save_model"]

if TYPE_CHECKING:
    from gmb.areas.measure import measure_areas
    from gmb.inference.predict import predict
    from gmb.models.checkpoint.serialization import save_model
    from gmb.models.loading import load_model
    from gmb.models.network import build_model

# Imported on first use, because torch takes seconds to load.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "areas.measure": ["measure_areas"],
        "inference.predict": ["predict"],
        "models.checkpoint.serialization": ["save_model"],
        "models.loading": ["load_model"],
        "models.network": ["build_model"],
    },
)
