"""Tensors as the Open Inference Protocol names and packs them: little-endian and row-major."""

import math
import struct
from functools import cache
from typing import Any

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array

STRINGS = "object"
# Each string of a tensor is an object of its own, in a worker and in an engine.
MAX_STRINGS = 1 << 16
DATATYPES = {
    "bool": "BOOL", "uint8": "UINT8", "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64",
    "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64",
    "float16": "FP16", "float32": "FP32", "float64": "FP64", STRINGS: "BYTES",
}  # fmt: skip
_LENGTH = struct.Struct("<I")


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Returns a dtype's name. It is cached, since NumPy computes it in Python each time."""
    return dtype.name


def to_bytes(array: Array) -> memoryview:
    """Packs an array, without a copy where that is possible. Each string is its length, then its UTF-8."""
    if not array.dtype.hasobject:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    encoded = (str(text).encode() for text in array.flat)
    return memoryview(b"".join(_LENGTH.pack(len(text)) + text for text in encoded))


def from_bytes(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    """Unpacks an array. It is a view of `data`, unless it holds strings."""
    count = math.prod(shape)
    if dtype == STRINGS:
        return np.array(_strings(data, count), STRINGS).reshape(shape)
    if len(data) != (needed := count * np.dtype(dtype).itemsize):
        raise InputError(
            f"shape {list(shape)} of {DATATYPES[dtype]} is {needed} bytes, but {len(data)} were sent"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def split_strings(data: memoryview, count: int) -> list[memoryview]:
    """The bytes of each element of a packed BYTES tensor."""
    parts: list[memoryview] = []
    end = 0
    while len(parts) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        parts.append(data[start:end])
    if (len(parts), end) != (count, len(data)):
        raise InputError(f"the data must be {count} strings, each a 4-byte length and then its bytes")
    return parts


def _strings(data: memoryview, count: int) -> list[str]:
    try:
        return [str(part, "utf-8") for part in split_strings(data, count)]
    except UnicodeDecodeError:
        raise InputError(f"the data must be {count} strings, each a 4-byte length and then UTF-8") from None
