"""Decodes an image on the CPU, to the upright, opaque, 8-bit colours that a person would see."""

import io
from contextlib import suppress

import numpy as np
import pi_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from gpu.errors import InputError
from service.protocol.errors import RequestError

MAX_PIXELS = 120_000_000
# The formats are listed, because Pillow would otherwise hand PostScript to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # the limit here is checked instead


def decode(data: bytes) -> Image.Image:
    """Decodes a file's first frame to RGB. Raises InputError if it is damaged, or a 413 if too large."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            size = f"{image.width}×{image.height}"
            raise RequestError(413, f"the image is {size}, over the limit of {MAX_PIXELS:,} pixels")
        image.load()
        # A damaged EXIF block is no reason to refuse the pixels.
        with suppress(SyntaxError, ValueError, TypeError):
            ImageOps.exif_transpose(image, in_place=True)
        return _true_colours(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"the body is not an image in one of {', '.join(FORMATS)}; "
            "send the file itself, as with curl --data-binary @photo.jpg"
        ) from None
    except Exception as error:  # decoders raise nearly anything on damaged data
        raise InputError(f"the image is damaged or cut off: {error}") from error


def _true_colours(image: Image.Image) -> Image.Image:
    """Converts any mode to 8-bit RGB, with transparency over white."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _eight_bit_grey(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Scales 16-bit or float grey to 8 bits, where Pillow would clip at 255. Floats are taken to run to 1, or
    else to 255."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if isinstance(clear := image.info.get("transparency"), int):
        values = np.where(values == clear, white, values)
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
