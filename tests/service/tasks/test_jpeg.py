"""The GPU's path for JPEGs against Pillow's. In the interpreter, Pillow stands in for nvJPEG alone."""

import ctypes
import io
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gpu.device.interpreter import InterpreterDevice
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.progress import silent
from gpu.runtime.context import open_context
from gpu.runtime.preprocessor import MIN_BACKGROUND_IMAGES, GpuPreprocessor, kernels_for, open_preprocessor
from service.config.image import ImageSettings
from service.tasks import images, jpeg, preprocess
from tests import photos
from tests.service.tasks.test_images import encoded

CAT = Image.open(photos.CAT).convert("RGB")
SMALL = CAT.resize((45, 31))
TARGET = preprocess.ImageInput("x", "float32", 1, 3, (8, 8), channels_last=False)
# In levels of 255: what docs/api.md promises.
MAX_DIFFERENCE, MEAN_DIFFERENCE = 4, 0.5
LETTERBOX = {"resize": "contain", "resize_rounding": "even", "antialias": False, "pad_value": 114}


class PillowDecoder:
    def decode(self, batch, addresses):
        for encoded_image, address in zip(batch, addresses, strict=True):
            pixels = Image.open(io.BytesIO(encoded_image.jpeg)).convert("RGB").tobytes()
            ctypes.memmove(address, pixels, len(pixels))
        return True


@contextmanager
def decoder_of(device, stream):
    if device.name == "interpreter":
        yield PillowDecoder()
    else:
        with device.jpeg_decoder(stream) as decoder:
            yield decoder


def decode_into(rows, device, preprocessing, batch, meanwhile=None):
    device.require(kernels_for(preprocessing), silent)
    with (
        open_context(device) as context,
        decoder_of(device, context.upload_stream) as decoder,
        open_preprocessor(context, decoder) as preprocessor,
        device.memory(rows.nbytes) as y,
    ):
        preprocessor.decode(preprocessing, dict(enumerate(batch)), y, meanwhile)
        context.stream.read(y, rows)
        device.synchronize()


def turned(image, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return encoded(image, "JPEG", exif=exif)


def assert_paths_agree(device, files, dims=(3, 9, 12), dtype="float32", **fields):
    settings, signature = ImageSettings(**fields), Signature((TensorSpec("x", dtype, (DYNAMIC, *dims)),), ())
    target, preprocessing = (
        preprocess.image_input(signature),
        preprocess.gpu_preprocessing(signature, settings),
    )
    expected = np.concatenate([preprocess.to_tensor(images.decode(data), target, settings) for data in files])
    batch = [jpeg.for_gpu(memoryview(data), target, settings)[0] for data in files]
    for image in batch if device.name == "interpreter" else ():
        image.scan = None  # slow to check there, and tested by itself
    actual = np.empty_like(expected)
    decode_into(actual, device, preprocessing, batch)
    assert not any(encoded_image.failed for encoded_image in batch)
    levels = np.abs(actual.astype(float) - expected) / min(preprocessing.factors)
    print(f"largest difference {levels.max():.2f}, mean {levels.mean():.3f}")
    assert levels.max() <= MAX_DIFFERENCE + 0.2
    assert levels.mean() <= MEAN_DIFFERENCE


def test_every_orientation_comes_out_upright(device):
    assert_paths_agree(device, [turned(SMALL, orientation) for orientation in range(10)], keep_aspect=True)


@pytest.mark.parametrize(
    "options",
    [
        {"resample": "bicubic", "crop_fraction": 0.875, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.2)},
        {"resample": "lanczos", "dims": (40, 50, 3), "dtype": "uint8", "channel_order": "bgr"},
        {"resample": "bilinear", "dims": (1, 12, 9), "dtype": "float16"},
        {"resample": "bilinear", "dims": (3, DYNAMIC, DYNAMIC)},
        {**LETTERBOX, "dims": (3, 12, 12), "channel_order": "bgr", "pad_value": (10, 114, 250), "mean": 0.5},
        {**LETTERBOX, "dims": (3, DYNAMIC, DYNAMIC), "resize_to": 50, "pad_multiple": 8},
        {"resize": "contain", "dims": (7, 20, 3), "pad_position": "end", "mean": 0.4, "std": 0.2},
        {"resize": "cover", "resize_to": 8, "dims": (3, DYNAMIC, DYNAMIC), "size": 10, "pad_value": 0},
    ],
    ids=[
        "cropped",
        "enlarged",
        "grey",
        "own size",
        "letterbox",
        "to a stride",
        "padded at the end",
        "cropped and padded",
    ],
)
def test_each_preprocessing_gives_pillows_tensor(device, options):
    assert_paths_agree(device, [encoded(SMALL, "JPEG"), encoded(SMALL.convert("L"), "JPEG")], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_photos_of_every_subsampling_and_more_pixels_than_the_buffer_holds(cuda, kind):
    images = [Image.open(photos.FOLDER / name).convert("RGB") for name in photos.NAMES]
    files = [encoded(image, "JPEG", quality=90, subsampling=n) for image in images for n in range(3)]
    files += [turned(CAT.resize((4000, 3000)), orientation) for orientation in (1, 6)]
    files += [encoded(CAT, "JPEG", optimize=True, restart_marker_rows=1)]
    assert_paths_agree(cuda, files, (3, 224, 224), resample=kind, keep_aspect=True, crop_fraction=0.875)


@pytest.mark.gpu
def test_photos_in_a_letterbox(cuda):
    images = [Image.open(photos.FOLDER / name).convert("RGB") for name in photos.NAMES]
    files = [encoded(image, "JPEG", quality=90, subsampling=n) for image in images for n in range(3)]
    files += [turned(CAT.resize((4000, 3000)), orientation) for orientation in (1, 6)]
    assert_paths_agree(cuda, files, (3, 640, 640), **LETTERBOX)


def decode_a_large_group(meanwhile):
    signature = Signature((TensorSpec("x", "float32", (DYNAMIC, 3, 8, 8)),), ())
    file, settings = memoryview(encoded(SMALL, "JPEG")), ImageSettings()
    batch = [
        replace(jpeg.for_gpu(file, TARGET, settings)[0], scan=None) for _ in range(MIN_BACKGROUND_IMAGES)
    ]
    rows, preprocessing = (
        np.empty((len(batch), 3, 8, 8), np.float32),
        preprocess.gpu_preprocessing(signature, settings),
    )
    decode_into(rows, InterpreterDevice(), preprocessing, batch, meanwhile)
    return batch


def test_other_work_is_offered_again_until_the_decoder_has_a_large_group(monkeypatch):
    calls = threading.Semaphore(0)
    monkeypatch.setattr(PillowDecoder, "decode", lambda *_: all(calls.acquire(timeout=2) for _ in range(3)))
    assert not any(image.failed for image in decode_a_large_group(calls.release))


def test_an_error_in_that_work_is_not_raised_while_the_decoder_reads_the_files(monkeypatch):
    events, decode = [], GpuPreprocessor.decode

    def decode_and_note(*arguments):
        with pytest.raises(ZeroDivisionError):
            decode(*arguments)
        events.append("raised")

    monkeypatch.setattr(GpuPreprocessor, "decode", decode_and_note)
    monkeypatch.setattr(PillowDecoder, "decode", lambda *_: time.sleep(0.3) or not events.append("read"))
    decode_a_large_group(lambda: 1 / 0)
    assert events == ["read", "raised"]


WHOLE, RESTARTING = encoded(CAT, "JPEG"), encoded(CAT, "JPEG", restart_marker_rows=1)
LEFT_TO_PILLOW = {
    "progressive": encoded(CAT, "JPEG", progressive=True),
    "CMYK": encoded(CAT.convert("CMYK"), "JPEG"),
    "RGB-coded": encoded(CAT, "JPEG", keep_rgb=True),
    "16-bit tables": encoded(CAT, "JPEG", qtables=[[300] * 64] * 2),
    "tiny": encoded(CAT.resize((40, 2)), "JPEG"),
    "huge": encoded(Image.new("L", (4097, 4096)), "JPEG"),
    "cut off": WHOLE[: len(WHOLE) // 2],
    "cut off early and closed": WHOLE[:2000] + b"\xff\xd9",
    "short of a restart interval": RESTARTING[:5000] + RESTARTING[5400:],
    "no quantization tables": WHOLE.replace(b"\xff\xdb", b"\xff\xfe", 2),
    "too many Huffman codes": WHOLE.replace(b"\0\0\1\5\1\1", b"\0\3\0\3\1\1", 1),
    "cut off in the header": WHOLE[:100],
    "a stray marker": WHOLE[:5000] + b"\xff\xd3" + WHOLE[5000:],
    "PNG": encoded(SMALL),
    "empty": b"",
}


@pytest.mark.parametrize("kind", LEFT_TO_PILLOW)
def test_rare_and_damaged_files_never_reach_the_gpu(kind):
    assert jpeg.for_gpu(memoryview(LEFT_TO_PILLOW[kind]), TARGET, ImageSettings()) is None
