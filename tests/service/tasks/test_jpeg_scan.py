"""The GPU's check of a JPEG's scan, against libjpeg's."""

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from gpu.kernels import jpeg_scan
from gpu.kernels.resample import Preprocessing
from gpu.progress import silent
from gpu.runtime.scan_checker import open_scan_checker
from service.config.image import ImageSettings
from service.tasks import jpeg
from tests import photos
from tests.service.tasks.test_images import encoded
from tests.service.tasks.test_jpeg import CAT, RESTARTING, TARGET, WHOLE, decode_into

# The interpreter takes seconds for each hundred bytes.
TINY = CAT.resize((20, 16))
FILE = encoded(TINY, "JPEG")
# A run of ones is no code of any Huffman table.
ONES = b"\xff\x00" * 4


def laid_out(data):
    return (jpeg.for_gpu(memoryview(data), TARGET, ImageSettings()) or [None])[0]


def failures(device, images):
    assert all(image.scan for image in images)
    device.require({jpeg_scan.launch(1).kernel}, silent)
    with open_scan_checker(device) as checker, checker.checking(images):
        pass
    return [image.failed for image in images]


def damaged(data, random):
    at, kind = int(random.integers(620, len(data) - 12)), random.integers(4)
    patch, length = [(random.bytes(1), 1), (ONES, 8), (b"", random.integers(1, 9)), (b"", len(data))][kind]
    return data[:at] + patch + data[at + length : -2] + data[-2:]


@pytest.mark.parametrize(
    "file",
    [
        FILE,
        encoded(TINY.resize((16, 16)), "JPEG", quality=90, subsampling=0),
        encoded(TINY, "JPEG", subsampling=1, optimize=True),
        encoded(TINY.convert("L"), "JPEG", optimize=True),
        FILE + b"what a phone appends\xff\xd8",
    ],
    ids=["4:2:0", "4:4:4", "4:2:2 with its own tables", "grey", "trailing bytes"],
)
def test_a_whole_scan_passes_and_has_not_a_block_to_spare(device, file):
    whole, longer = laid_out(file), laid_out(file)
    longer.scan = longer.scan._replace(blocks=longer.scan.blocks + 1)
    assert failures(device, [whole, longer]) == [False, True]


def test_a_short_scan_and_an_invalid_code_each_fail_alone(device):
    files = [FILE[:-3] + FILE[-2:], FILE, FILE[:660] + ONES + FILE[668:], FILE[:-40] + FILE[-2:]]
    assert failures(device, list(map(laid_out, files))) == [True, False, True, True]


def test_no_scan_passes_that_libjpeg_finds_short(device):
    random, (file, count) = (
        np.random.default_rng(0),
        (FILE, 8) if device.name == "interpreter" else (WHOLE, 100),
    )
    images = [image for _ in range(count) if (image := laid_out(damaged(file, random))) and image.scan]
    assert 0 < sum(failures(device, images)) < len(images)
    for image in images:
        try:
            simplejpeg.decode_jpeg(image.jpeg, strict=True)
        except ValueError as error:
            assert image.failed or "extraneous" in str(error)  # noqa: PT017 (only some files raise)


@pytest.mark.parametrize(
    "file",
    [
        RESTARTING,
        encoded(Image.new("RGB", (99, 99)), "JPEG"),
        encoded(CAT.resize((2000, 1500)), "JPEG", quality=99),
    ],
    ids=["restart markers", "flat", "large"],
)
def test_the_worker_checks_what_would_be_slow_on_the_gpu(file):
    assert laid_out(file).scan is None


def test_a_damaged_file_becomes_a_black_row(device):
    preprocessing = Preprocessing("uint8", 3, False, False, "bilinear", (1,), (0,))
    images, rows = [laid_out(FILE), laid_out(FILE[:-40] + FILE[-2:])], np.empty((2, 3, 8, 8), np.uint8)
    decode_into(rows, device, preprocessing, images)
    assert [(image.failed, row.any()) for image, row in zip(images, rows, strict=True)] == [
        (False, True),
        (True, False),
    ]


@pytest.mark.gpu
def test_every_photo_passes(cuda):
    images = [Image.open(photos.FOLDER / name).convert("RGB") for name in photos.NAMES]
    options = [{"quality": q, "subsampling": n, "optimize": q == 85} for q in (85, 95) for n in range(3)]
    assert not any(failures(cuda, [laid_out(encoded(x, "JPEG", **each)) for x in images for each in options]))


@pytest.mark.gpu
@pytest.mark.parametrize("file", [WHOLE, RESTARTING], ids=["checked on the GPU", "checked by the worker"])
def test_a_damaged_file_that_passes_shows_nothing_of_an_earlier_image(cuda, file):
    """nvJPEG's own buffers keep the earlier pixels, and it takes them in turn."""
    random, nbytes, passed = np.random.default_rng(0), 3 * CAT.width * CAT.height, 0
    flat = [laid_out(encoded(Image.new("RGB", CAT.size, colour), "JPEG")) for colour in ("red", "blue")]
    with cuda.stream() as stream, cuda.jpeg_decoder(stream) as decoder, cuda.memory(nbytes) as address:

        def decoded_after(image, earlier):
            for _ in range(16):
                decoder.decode([earlier], [address])
            stream.synchronize()
            is_decoded = decoder.decode([image], [address])
            stream.read(address, pixels := np.empty(nbytes, np.uint8))
            stream.synchronize()
            return is_decoded and pixels.tobytes()

        for trial in range(400):
            at = random.integers(20, 620)
            image = laid_out(
                damaged(file, random) if trial % 3 else file[:at] + random.bytes(1) + file[at + 1 :]
            )
            if image and image.crop.nbytes == nbytes and not (image.scan and any(failures(cuda, [image]))):
                passed += 1
                assert decoded_after(image, flat[0]) == decoded_after(image, flat[1]), trial
    assert passed > 50
