"""Models and files with which a small request asks for much time or memory."""

import io
import struct
import zlib

import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from tests.onnx_models import Builder


def upscaler():
    """Repeats each pixel 4×4 times: "x", [N, 3, H, W], to "y"."""
    b = Builder()
    return b.model(b.Resize(b.input("N", 3, "H", "W"), "", np.array([1.0, 1, 4, 4]), name="y"))


def text_reader():
    """Takes a line of text of any width: "x", [N, 3, 48, W], to "y", [N, 3]."""
    b = Builder()
    return b.model(b.ReduceMean(b.input("N", 3, 48, "W"), axes=[2, 3], keepdims=0, name="y"))


def filler():
    """Its output "y" has as many ones as its input "x", [1], says."""
    b = Builder()
    length = b.Cast(b.Abs(b.input(1)), to=TensorProto.INT64)
    return b.model(b.Expand(np.array([1.0]), length, name="y"))


def spinner():
    """Gives its input "x", [N, 1], back as "y", after a loop of its largest value cubed turns."""
    types = {"turn": TensorProto.INT64, "go": TensorProto.BOOL, "value": TensorProto.FLOAT}
    taken = [helper.make_tensor_value_info(n, t, None if n == "value" else []) for n, t in types.items()]
    given = [helper.make_tensor_value_info(f"next_{n}", types[n], None) for n in ("go", "value")]
    nodes = [helper.make_node("Identity", [name], [f"next_{name}"]) for name in ("go", "value")]
    b = Builder()
    largest = b.Cast(b.ReduceMax(b.Abs(x := b.input("N", 1)), keepdims=0), to=TensorProto.INT64)
    turns = b.Mul(largest, b.Mul(largest, largest))
    return b.model(b.Loop(turns, "", x, body=helper.make_graph(nodes, "body", taken, given), name="y"))


def image_file(size, kind="PNG", mode="RGB", colour="orange", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def black_png(width, height):
    """A whole RGBA file, made with no image in memory."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, (count, rest) = zlib.compressobj(1), divmod((1 + 4 * width) * height, 1 << 20)
    pixels = b"".join(packer.compress(bytes(nbytes)) for nbytes in [1 << 20] * count + [rest])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels + packer.flush()) + chunk(b"IEND", b"")


def vast_gif():
    """Its one frame is 65535×65535, and is to be cleared afterwards, for which Pillow fills an image."""
    control, frame = b"\x21\xf9\x04\x08\0\0\0\0", b"," + struct.pack("<4HB", 0, 0, 65535, 65535, 0)
    return b"GIF89a" + struct.pack("<2H3B", 65535, 65535, 0, 0, 0) + control + frame + b"\x02\x01\0\0;"
