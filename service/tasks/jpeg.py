"""Decides which JPEGs the GPU may decode. nvJPEG reports no damage, and decodes some rare kinds wrongly."""

import io
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from gpu.kernels.resample import MAX_PIXELS, Crop, JpegImage, upright_size
from service.config.image import DEFAULT_LIMITS, ImageLimits, ImageSettings
from service.tasks.geometry import Geometry, fit
from service.tasks.jpeg_header import baseline_header, scan_to_check
from service.tasks.preprocess import ImageInput, tensor_shape

_MIN_SIDE = 16
_SUBSAMPLINGS = ("444", "422", "420", "Gray")


def for_gpu(
    data: memoryview, target: ImageInput, settings: ImageSettings, limits: ImageLimits = DEFAULT_LIMITS
) -> tuple[JpegImage, Geometry] | None:
    """Lays a JPEG out for the GPU, and checks its scan unless the GPU will. Returns None for any file that
    Pillow must decode or refuse instead."""
    try:
        if not (header := baseline_header(data)):
            return None
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
        is_usual = colours in ("YCbCr", "Gray") and subsampling in _SUBSAMPLINGS
        if not is_usual or not _MIN_SIDE <= min(height, width) <= max(height, width) <= limits.side:
            return None
        if height * width > min(MAX_PIXELS, limits.pixels):
            return None
        if not (scan := scan_to_check(file := np.frombuffer(data, np.uint8), header)):
            # Decoding at an eighth of the size does little but read the scan.
            simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
        orientation = _orientation(data) if header.has_metadata else 1
    except (ValueError, IndexError, KeyError, OSError):
        return None
    geometry = fit(upright_size(width, height, orientation), target.size, settings, limits)
    crop = Crop(width, height, orientation, *geometry.box, *geometry.window)
    return JpegImage(file, file.ctypes.data, crop, tensor_shape(target, geometry.size), scan), geometry


def _orientation(data: memoryview) -> int:
    # A damaged EXIF block is no reason to refuse the pixels.
    with suppress(SyntaxError, ValueError, TypeError):
        found = Image.open(io.BytesIO(data), formats=["JPEG"]).getexif().get(ExifTags.Base.Orientation, 1)
        return int(found) if found in range(1, 9) else 1
    return 1
