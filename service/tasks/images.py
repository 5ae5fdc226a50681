"""Decodes an image on the CPU, to the upright, opaque, 8-bit colours that a person would see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError

from gpu.errors import InputError
from gpu.kernels.resample import upright_size
from service.config.image import DEFAULT_LIMITS, ImageLimits
from service.protocol.errors import RequestError, over_limit
from service.tasks.resizing import in_mode, strips

# The formats are listed, because Pillow would otherwise hand PostScript to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
# The most memory that a pixel takes while it is decoded. Pillow keeps 4 bytes, and these decoders have
# copies.
_PIXEL_BYTES = {"WEBP": 16, "AVIF": 12, "HEIF": 9, "JPEG2000": 22, "TIFF": 8, "progressive": 10}
# Each scan of a progressive JPEG is a pass over all its pixels. Encoders write about ten.
_MAX_SCANS = 40
# By EXIF orientation: what makes an image upright, and whether its top is then the stored image's far end.
_TURNS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False),
    3: (Image.Transpose.ROTATE_180, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, True),
    5: (Image.Transpose.TRANSPOSE, False),
    6: (Image.Transpose.ROTATE_270, False),
    7: (Image.Transpose.TRANSVERSE, True),
    8: (Image.Transpose.ROTATE_90, True),
}

pi_heif.register_heif_opener()
# glibc keeps freed blocks of up to 32 MiB, so a large image in Pillow's own of 16 MiB would stay resident.
Image.core.set_block_size(1 << 30)  # type: ignore[attr-defined]
# Pillow warns past its limit, and refuses past twice that. Only that refusal is of use here: it comes before
# a GIF's frame is allocated, which Pillow does while it opens the file.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class ImageFile:
    """The first frame of an image file. Opening it reads only the header, and raises a 413 if that is over
    the limits. Any method raises InputError if the file is damaged."""

    def __init__(self, data: bytes, limits: ImageLimits = DEFAULT_LIMITS) -> None:
        Image.MAX_IMAGE_PIXELS = max(limits.pixels, DEFAULT_LIMITS.pixels)
        with _blaming_the_file():
            try:
                self._image = image = Image.open(io.BytesIO(data), formats=FORMATS)
            except Image.DecompressionBombError:
                raise _too_many_pixels("the image is far too large", limits) from None
            # Pillow turns a TIFF itself.
            self._orientation = 1 if image.format == "TIFF" else _orientation(image)
            tile_bytes = _tile_bytes(image)
        what, pixels = f"the image is {image.width}×{image.height}", image.width * image.height
        if pixels > limits.pixels:
            raise _too_many_pixels(what, limits)
        if max(image.size) > limits.side:
            raise over_limit(what, f"{limits.side:,} pixels a side", "--max-image-side", "send a smaller one")
        kind = "progressive" if image.info.get("progressive") else str(image.format)
        if kind == "progressive" and (scans := data.count(b"\xff\xda")) * pixels > _MAX_SCANS * limits.pixels:
            limit = f"{_MAX_SCANS} scans of the largest image"
            raise over_limit(
                f"{what} in {scans:,} scans", limit, "--max-image-pixels", "send a baseline JPEG"
            )
        self.decoding_bytes = pixels * _PIXEL_BYTES.get(kind, 4) + tile_bytes

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height. A PNG may have its orientation at its end, which `load` finds."""
        return upright_size(*self._image.size, self._orientation)

    def load(self) -> None:
        """Decodes the pixels."""
        with _blaming_the_file():
            self._image.load()
            if self._image.format == "PNG":
                self._orientation = _orientation(self._image)

    def rows(self, top: int, bottom: int) -> Image.Image:
        """These rows of the upright image, in RGB. Call `load` first."""
        image: Image.Image = self._image
        height = self.size[1]
        turn, is_reversed = _TURNS.get(self._orientation, (None, False))
        with _blaming_the_file():
            if bottom - top < height:
                start, end = (height - bottom, height - top) if is_reversed else (top, bottom)
                is_sideways = self._orientation > 4
                image = image.crop(
                    (start, 0, end, image.height) if is_sideways else (0, start, image.width, end)
                )
            return self._true_colours(image if turn is None else image.transpose(turn))

    def _true_colours(self, image: Image.Image) -> Image.Image:
        """Converts any mode to 8-bit RGB, with transparency over white."""
        if image.mode in ("I", "F") or image.mode.startswith("I;16"):
            image = _eight_bit_grey(image, self._white)
        elif image.mode == "CMYK" and self._to_srgb:
            image = self._to_srgb.apply(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return in_mode(image, "RGB")

    @cached_property
    def _white(self) -> int:
        """The value of white in 16-bit or float grey. Floats are taken to run to 1, or else to 255."""
        if (image := self._image).mode != "F":
            return 65535
        parts = (image.crop((0, start, image.width, end)) for start, end in strips(*image.size))
        return 255 if any((np.asarray(part) > 1).any() for part in parts) else 1

    @cached_property
    def _to_srgb(self) -> ImageCms.ImageCmsTransform | None:
        if profile := self._image.info.get("icc_profile"):
            with suppress(ImageCms.PyCMSError):
                return ImageCms.buildTransform(
                    io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB"
                )
        return None


def decode(data: bytes, limits: ImageLimits = DEFAULT_LIMITS) -> Image.Image:
    """Decodes a whole file to RGB. Raises InputError if it is damaged, or a 413 if too large."""
    (file := ImageFile(data, limits)).load()
    return file.rows(0, file.size[1])


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"the file is not an image in one of {', '.join(FORMATS)}; "
            "in a request, send the file itself, as with curl --data-binary @photo.jpg"
        ) from None
    except Exception as error:  # decoders raise nearly anything on damaged data
        raise InputError(f"the image is damaged or cut off: {error}") from error


def _too_many_pixels(what: str, limits: ImageLimits) -> RequestError:
    return over_limit(what, f"{limits.pixels:,} pixels", "--max-image-pixels", "send a smaller one")


def _tile_bytes(image: Image.Image) -> int:
    """The size of one tile of a TIFF, which may be larger than the image."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 0
    width, length = (
        int(image.tag_v2.get(tag, 0)) for tag in (ExifTags.Base.TileWidth, ExifTags.Base.TileLength)
    )
    return width * length * _PIXEL_BYTES["TIFF"]


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation in the metadata that has been read. A damaged block is no reason to refuse the
    pixels."""
    # A PNG's own getexif would decode the pixels, and an image keeps the first answer that it gave.
    metadata = Image.Image()
    metadata.info = image.info
    with suppress(SyntaxError, ValueError, TypeError):
        found = metadata.getexif().get(ExifTags.Base.Orientation, 1)
        return int(found) if found in _TURNS else 1
    return 1


def _eight_bit_grey(image: Image.Image, white: int) -> Image.Image:
    """Scales 16-bit or float grey to 8 bits, where Pillow would clip at 255."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    if isinstance(clear := image.info.get("transparency"), int):
        values = np.where(values == clear, white, values)
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
