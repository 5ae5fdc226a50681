"""Writes pixels as the base64 text of a PNG file."""

import base64
import io

from PIL import Image

from gpu.graph.tensors import Array


def png_text(pixels: Array) -> str:
    """`pixels` are booleans, 8-bit or 16-bit grey, or 8-bit RGB with the channels last."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getbuffer()).decode()
