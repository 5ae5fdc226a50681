"""Judges a gRPC message by its bytes, before it is parsed. Two bytes on the wire can be a message of a
hundred bytes in memory."""

from collections.abc import Iterator

import numpy as np
from google.protobuf.message import DecodeError

from service.config.units import format_size
from service.protocol.errors import RequestError
from service.protocol.schemas import MAX_DOCUMENT_BYTES
from service.protocol.tensors import MAX_STRINGS

MAX_TYPED_VALUES = 1 << 24
_MAX_FIELDS = 2 * MAX_STRINGS
# Field numbers in ModelInferRequest, in its InferInputTensor, and in that one's InferTensorContents.
_INPUTS, _RAW_INPUT_CONTENTS = 5, 7
_CONTENTS = 5
_VARINT_LISTS = range(1, 6)
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def check_size(data: bytes, is_inference: bool) -> None:
    """Raises a 413 for a message that would take too much memory to parse, or DecodeError."""
    if len(data) <= MAX_DOCUMENT_BYTES:
        return
    tensor_bytes = values = 0
    budget = iter(range(_MAX_FIELDS))
    for number, value in _fields(memoryview(data), budget) if is_inference else ():
        if number == _RAW_INPUT_CONTENTS:
            tensor_bytes += len(value)
        elif number == _INPUTS:
            for contents in (part for inner, part in _fields(value, budget) if inner == _CONTENTS):
                tensor_bytes += len(contents)
                lists = (part for inner, part in _fields(contents, budget) if inner in _VARINT_LISTS)
                values += sum(int(np.count_nonzero(np.frombuffer(part, np.int8) >= 0)) for part in lists)
    if len(data) - tensor_bytes > MAX_DOCUMENT_BYTES:
        limit = format_size(MAX_DOCUMENT_BYTES)
        raise RequestError(413, f"apart from tensors' data, the message is over the limit of {limit}")
    if values > MAX_TYPED_VALUES:
        raise RequestError(
            413,
            f"the typed contents are over the limit of {MAX_TYPED_VALUES:,} values; use raw_input_contents",
        )


def _fields(message: memoryview, budget: Iterator[int]) -> Iterator[tuple[int, memoryview]]:
    """Yields the number and the bytes of each length-delimited field. Every field takes one from `budget`."""
    at = 0
    while at < len(message):
        if next(budget, None) is None:
            raise RequestError(413, f"the message is over the limit of {_MAX_FIELDS:,} fields")
        tag, at = _varint(message, at)
        if (wire_type := tag & 7) == _DELIMITED:
            length, at = _varint(message, at)
            yield tag >> 3, message[at : (at := at + length)]
        elif wire_type == _VARINT:
            _, at = _varint(message, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
