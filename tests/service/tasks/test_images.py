import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from gpu.errors import InputError
from service.protocol.errors import RequestError
from service.tasks.images import ImageFile, decode
from service.tasks.resizing import filtered

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def filled(mode, colour):
    return Image.new(mode, (32, 32), colour)


def assert_colour(image, expected, at=(8, 8)):
    assert image.mode == "RGB"
    assert image.getpixel(at) == pytest.approx(expected, abs=6)


def assert_red_above_blue(image):
    assert image.size == (32, 64)
    assert_colour(image, RED, (16, 8))
    assert_colour(image, BLUE, (16, 56))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_an_exif_orientation_is_applied(kind):
    sideways = Image.new("RGB", (64, 32), RED)
    sideways.paste(BLUE, (32, 0, 64, 32))
    exif = Image.Exif()
    exif[274] = 6  # turn clockwise to view
    assert_red_above_blue(decode(encoded(sideways, kind, exif=exif)))


def test_a_phones_heic_is_upright():
    assert_red_above_blue(decode((Path(__file__).parents[2] / "samples" / "turned.heic").read_bytes()))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(filled("L", 77)), (77, 77, 77)),
        (encoded(filled("1", 1)), WHITE),
        (encoded(filled("RGB", BLUE).quantize()), BLUE),
        (encoded(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (encoded(filled("CMYK", (0, 255, 255, 0)), "TIFF", icc_profile=b"damaged"), RED),
        (encoded(filled("RGBA", (0, 0, 0, 0))), WHITE),
        (encoded(filled("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(filled("LA", (0, 0))), WHITE),
        (encoded(filled("P", 0), transparency=0), WHITE),
        (encoded(filled("RGB", BLUE), transparency=BLUE), WHITE),
        (encoded(Image.fromarray(np.full((32, 32), 32768, np.uint16))), (128, 128, 128)),
        (encoded(filled("F", 0.5), "TIFF"), (128, 128, 128)),
    ],
    ids=[
        "grey", "one bit", "palette", "CMYK", "CMYK with a bad profile", "clear", "half clear", "clear grey",
        "clear palette", "clear colour", "16 bits", "float",
    ],
)  # fmt: skip
def test_every_mode_gives_its_true_colour_over_white(data, colour):
    assert_colour(decode(data), colour)


@pytest.mark.parametrize("kind", ["BMP", "PPM", "JPEG2000"])
def test_other_formats_are_decoded(kind):
    assert_colour(decode(encoded(filled("RGB", RED), kind)), RED)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_the_first_of_several_frames_is_taken(kind):
    data = encoded(filled("RGB", RED), kind, save_all=True, append_images=[filled("RGB", BLUE)])
    assert_colour(decode(data), RED)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_cut_off_file_is_refused(kind):
    data = encoded(Image.effect_noise((64, 64), 60).convert("RGB"), kind)
    with pytest.raises(InputError, match="cut off"):
        decode(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("data", [b"", b"hello", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"])
def test_what_is_no_image_is_refused(data):
    with pytest.raises(InputError, match="not an image"):
        decode(data)


def test_a_huge_declared_size_is_refused_before_decoding():
    data = encoded(filled("L", 0))
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    with pytest.raises(RequestError, match="too large, over the limit of 120,000,000"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("size", "box"), [((20, 15), (3.5, 2, 50, 58.25)), ((90, 70), (0, 0, 60, 60))])
def test_an_image_that_is_resized_in_strips_is_the_one_that_pillow_gives(monkeypatch, orientation, size, box):
    monkeypatch.setattr("service.tasks.resizing._STRIP_PIXELS", 500)
    (exif := Image.Exif())[0x0112] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (61, 73, 4), np.uint8)
    data = encoded(Image.fromarray(pixels), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    (file := ImageFile(data)).load()
    resized = filtered(file, size, Image.Resampling.BICUBIC, box, "RGB")
    np.testing.assert_array_equal(resized, whole.resize(size, Image.Resampling.BICUBIC, box))


def test_a_progressive_jpeg_of_endless_scans_is_refused():
    data = encoded(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    assert decode(data).size == (2000, 2000)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="scans, over the limit"):
        decode(data[:-2] + last_scan * 2000 + data[-2:])
