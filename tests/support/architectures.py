"""The architectures that tests run."""

import pytest

SMALL_ARCHITECTURES = [
    "gmbformer-b0",
    "gmbformer-vote-b0",
    "gmbformer-dino",
    "gformer-b0",
    "gformer-memory-b0",
    "swin-upernet-small",
    "mask2former-small",
    "deeplabv3-small",
    "deeplabv3plus-small",
    "unet-small",
]
"""The smallest architecture of each family and memory rule."""


def mark_if_downloaded(name):
    """Return the test parameter `name`, marked `network` if that architecture or model downloads DINOv2."""
    return pytest.param(name, marks=[pytest.mark.network] if "dino" in name else [])
