"""Converts a tensor's JSON `data` to an array. Nothing is rounded, wrapped or reordered silently."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.protocol.tensors import DATATYPES

# By NumPy's kind of type: what its elements are called, and which Python types may give them.
_ELEMENTS: dict[str, tuple[str, set[type]]] = {
    "f": ("numbers", {float, int}),
    "i": ("whole numbers", {int, float}),
    "u": ("whole numbers", {int, float}),
    "b": ("true or false", {bool, int}),
    "O": ("strings", {str}),
}


@dataclass(frozen=True)
class ChunkedData:
    """Data too large to be one list of objects. `nesting` is the length of its lists at each depth, and
    `chunks` yields its elements in flat lists."""

    nesting: list[int]
    chunks: Iterable[list[Any]]


def from_json(data: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    """Converts a flat or nested list, or ChunkedData. Raises InputError unless it fits the type and shape."""
    if type(data) is not ChunkedData:
        flat, nesting = _flatten(data)
        _check_nesting(len(flat), nesting, shape)
        return _converted(flat, dtype).reshape(shape)
    _check_nesting(count := math.prod(data.nesting), data.nesting, shape)
    array, start = np.empty(count, dtype), 0
    for chunk in data.chunks:
        array[start : start + len(chunk)] = _converted(chunk, dtype)
        start += len(chunk)
    if start != count:
        raise uneven_lists()
    return array.reshape(shape)


def uneven_lists() -> InputError:
    return InputError("the data's nested lists are not all of one length and depth")


def _check_nesting(count: int, nesting: list[int], shape: tuple[int, ...]) -> None:
    if count != math.prod(shape):
        raise InputError(f"shape {list(shape)} has {math.prod(shape)} elements, but the data has {count}")
    if len(nesting) > 1 and not _groups(shape, nesting):
        raise InputError(f"the data is nested as {nesting}, which is not the shape {list(shape)}")


def _converted(flat: list[Any], dtype: str) -> Array:
    kind = np.dtype(dtype).kind
    noun, allowed = _ELEMENTS[kind]
    found = set(map(type, flat))
    fractional = kind in "iu" and float in found and any(value % 1 for value in flat if type(value) is float)
    if not found <= allowed or fractional or (kind == "b" and not set(flat) <= {0, 1}):
        raise InputError(f"{DATATYPES[dtype]} data must be {noun}, in a flat or evenly nested list")
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(int, flat)) if kind in "iu" and float in found else flat, dtype)
    except (OverflowError, FloatingPointError):
        raise InputError(f"the data has a value outside the range of {DATATYPES[dtype]}") from None


def _flatten(data: Any) -> tuple[list[Any], list[int]]:
    """Returns the elements, and the length of the lists at each depth."""
    level, nesting = [data], []
    while level and type(level[0]) is list:
        if set(map(type, level)) != {list} or len(set(map(len, level))) > 1:
            raise uneven_lists()
        nesting.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return level, nesting


def _groups(shape: tuple[int, ...], nesting: list[int]) -> bool:
    """Whether each level of nesting ends where an axis does, as when each row is one flat list."""
    ends = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    return all(math.prod(nesting[level:]) in ends for level in range(len(nesting)))
