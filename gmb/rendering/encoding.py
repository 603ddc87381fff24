"""Encode small images for embedding in HTML."""

import io
from base64 import b64encode

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def to_data_uri(image: NDArray[np.uint8]) -> str:
    """Encode an RGB `image` as a JPEG data URI, or an RGBA one as a PNG data URI."""
    buffer = io.BytesIO()
    image_format = "png" if image.shape[2] == 4 else "jpeg"
    Image.fromarray(image).save(buffer, image_format, quality=85)
    return f"data:image/{image_format};base64,{b64encode(buffer.getvalue()).decode()}"


def to_image_tag(image: NDArray[np.uint8]) -> str:
    return f"<img alt='' src='{to_data_uri(image)}'>"
