"""Decides which JPEGs the GPU may decode. nvJPEG reports no damage, and decodes some rare kinds wrongly."""

import io
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from gpu.kernels.resample import MAX_PIXELS, Crop, JpegImage, upright_size
from service.config.image import DEFAULT_LIMITS, ImageLimits, ImageSettings
from service.tasks.geometry import Geometry, fit
from service.tasks.preprocess import ImageInput, tensor_shape

_MIN_SIDE = 16
# A camera writes about a dozen segments before the scan, and a few more for a large profile or depth map.
_MAX_SEGMENTS, _MAX_HEADER_BYTES = 128, 1 << 20
_BASELINE, _TABLES, _SCAN, _METADATA = 0xC0, 0xDB, 0xDA, 0xE1
# Huffman tables, the restart interval, a comment, and the application segments.
_HARMLESS = {0xC4, 0xDD, 0xFE, *range(0xE0, 0xF0)}
_SUBSAMPLINGS = ("444", "422", "420", "Gray")


def for_gpu(
    data: memoryview, target: ImageInput, settings: ImageSettings, limits: ImageLimits = DEFAULT_LIMITS
) -> tuple[JpegImage, Geometry] | None:
    """Checks a JPEG and lays it out for the GPU. Returns None for any file that Pillow must decode or
    refuse instead."""
    try:
        if not (markers := _baseline_markers(data)):
            return None
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
        is_usual = colours in ("YCbCr", "Gray") and subsampling in _SUBSAMPLINGS
        if not is_usual or not _MIN_SIDE <= min(height, width) <= max(height, width) <= limits.side:
            return None
        if height * width > min(MAX_PIXELS, limits.pixels):
            return None
        # Check that the scan is whole, by decoding at an eighth of the size, which does little but read it.
        # For a truncated scan, nvJPEG would leave an earlier caller's pixels in place.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
        orientation = _orientation(data) if _METADATA in markers else 1
    except (ValueError, IndexError, KeyError, OSError):
        return None
    geometry = fit(upright_size(width, height, orientation), target.size, settings, limits)
    crop = Crop(width, height, orientation, *geometry.box, *geometry.window)
    return JpegImage(np.frombuffer(data, np.uint8), crop, tensor_shape(target, geometry.size)), geometry


def _baseline_markers(data: memoryview) -> set[int]:
    """Lists the markers before the scan. It is empty unless the file is baseline, with 8-bit tables and all
    its components in that scan."""
    markers: set[int] = set()
    at, components = 2, 0
    for _ in range(_MAX_SEGMENTS if bytes(data[:2]) == b"\xff\xd8" else 0):
        if data[at] != 0xFF or at >= _MAX_HEADER_BYTES:
            break
        marker, length = data[at + 1], int.from_bytes(data[at + 2 : at + 4])
        if marker == _SCAN:
            return markers if data[at + 4] == components else set()
        if marker == _BASELINE:
            components = data[at + 9]
        elif not (
            max(data[at + 4 : at + 2 + length : 65]) < 16 if marker == _TABLES else marker in _HARMLESS
        ):
            break
        markers.add(marker)
        at += 2 + length
    return set()


def _orientation(data: memoryview) -> int:
    # A damaged EXIF block is no reason to refuse the pixels.
    with suppress(SyntaxError, ValueError, TypeError):
        found = Image.open(io.BytesIO(data), formats=["JPEG"]).getexif().get(ExifTags.Base.Orientation, 1)
        return int(found) if found in range(1, 9) else 1
    return 1
