"""Parses a large JSON request in bounded memory, and in steps short enough to share the GIL.

A JSON parser makes an object of each value, which takes up to 30 times the bytes of its text. So each list of
numbers under a "data" key is cut out, to be read in chunks once its shape is checked. The rest is counted
before it is parsed.
"""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from gpu.errors import InputError
from service.protocol.errors import RequestError
from service.protocol.json_data import ChunkedData, uneven_lists
from service.protocol.schemas import MAX_TENSORS
from service.protocol.tensors import MAX_STRINGS

MAX_OBJECTS, MAX_VALUES = 4 * MAX_TENSORS + 2, 4 * MAX_STRINGS
_CHUNK_BYTES = 1 << 17
_MAX_DEPTH = 64
_QUOTE, _COMMA = re.compile(b'"'), re.compile(b",")
_STRING_PART = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_LIST_VALUE = re.compile(rb"\s*+:\s*+(?=\[)")
_WHITESPACE = b" \t\r\n"
_NOT_MARKS = bytes(set(range(256)) - set(b"[],"))
_BRACKETS_AS_SPACES = bytes.maketrans(b"[]", b"  ")
# Once whitespace is gone, a bracket on the wrong side of a number.
_LATE_OPENING, _EARLY_CLOSING = re.compile(rb"\[(?<=[^,\[]\[)"), re.compile(rb"\][^,\]]")


def parse(text: memoryview) -> object:
    """Parses a request, whose inputs' long lists become ChunkedData. Raises JSONDecodeError, InputError, or
    a 413 for too many values."""
    lists: list[memoryview] = []
    pieces, start = [], 0
    for begin, end in _number_lists(text):
        pieces += [bytes(text[start:begin]), b"[[%d]]" % len(lists)]
        lists.append(text[begin:end])
        start = end
    document = orjson.loads(b"".join([*pieces, text[start:]]) if pieces else text)
    inputs = document.get("inputs") if isinstance(document, dict) else None
    for tensor in inputs if isinstance(inputs, list) else ():
        match tensor:
            case {"data": [[int(index)]]} if 0 <= index < len(lists):
                tensor["data"] = _data(lists[index])
    return document


def _number_lists(text: memoryview) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each list without strings or objects that a "data" key has, and counts the
    rest."""
    at = objects = values = 0
    while at < len(text):
        quote = found.start() if (found := _QUOTE.search(text, at)) else len(text)
        for chunk in _pieces(text[at:quote]):
            objects += chunk.count(b"{")
            values += chunk.count(b",") + chunk.count(b"[")
        values += 1
        if objects > MAX_OBJECTS or values > MAX_VALUES:
            raise RequestError(
                413,
                f"apart from tensors' numbers, the JSON is over the limit of {MAX_OBJECTS:,} objects and "
                f"{MAX_VALUES:,} values; send one object for each of the model's inputs and outputs",
            )
        at = _string_end(text, quote + 1)
        is_data = at - quote <= 26 and _is_data(bytes(text[quote:at]))
        if is_data and (value := _LIST_VALUE.match(text, at)) and (end := _list_end(text, value.end())):
            yield value.end(), (at := end)


def _is_data(string: bytes) -> bool:
    return string == b'"data"' or (b"\\u00" in string and orjson.loads(string) == "data")


def _string_end(text: memoryview, at: int) -> int:
    """The position after the quote that ends a string."""
    while (part := _STRING_PART.match(text, at, at + _CHUNK_BYTES)) and part.end() > at:
        at = part.end()
    return at + 1


def _list_end(text: memoryview, start: int) -> int | None:
    """The position after a list, or None if it has a string or an object, or does not end."""
    depth, end = 0, None
    for index, chunk in enumerate(_pieces(text[start:])):
        stop = min((at for mark in b'"{}' if (at := chunk.find(mark)) >= 0), default=len(chunk))
        depth += chunk.count(b"[", 0, stop) - chunk.count(b"]", 0, stop)
        if (last := chunk.rfind(b"]", 0, stop)) >= 0:
            end = start + index * _CHUNK_BYTES + last + 1
        if stop < len(chunk):
            break
    return None if depth else end


def _pieces(text: memoryview) -> Iterator[bytes]:
    return (bytes(text[at : at + _CHUNK_BYTES]) for at in range(0, len(text), _CHUNK_BYTES))


def _data(text: memoryview) -> Any:
    """A list's value: itself if it has few elements, or else ChunkedData."""
    commas = brackets = 0
    for piece in _pieces(text):
        commas, brackets = commas + piece.count(b","), brackets + piece.count(b"[")
    if commas + brackets < _CHUNK_BYTES // 64:
        return orjson.loads(text)
    marks = b"".join(piece.translate(None, _NOT_MARKS) for piece in _pieces(text)) if brackets > 1 else b""
    nesting = _nesting(marks) if marks else [commas + 1]
    # The marks of [] are those of a list of one element.
    if nesting[-1] == 1 and not any(piece.strip(b"[]," + _WHITESPACE) for piece in _pieces(text)):
        return ChunkedData([*nesting[:-1], 0], ())
    return ChunkedData(nesting, _elements(text))


def _nesting(marks: bytes) -> list[int]:
    """The length of the lists at each depth, from their brackets and commas. Raises InputError unless the
    lists at each depth are alike."""
    nesting: list[int] = []
    if not (depth := len(head := marks[: _MAX_DEPTH + 1]) - len(head.lstrip(b"["))) <= _MAX_DEPTH:
        raise InputError(f"the data is nested more than {_MAX_DEPTH} deep")
    inner_bytes, view = 0, memoryview(marks)
    for level in range(1, depth + 1):
        # The first list at this level is `length` copies of the one inside it, with commas between them.
        start = depth - level
        end = marks.find(b"]" * level) + level
        length, rest = divmod(end - start - 1, inner_bytes + 1)
        repeats = marks.startswith(view[start + 1 : end - inner_bytes - 2], start + inner_bytes + 2)
        if (
            rest
            or length < 1
            or (length > 1 and not (repeats and marks[start + 1 + inner_bytes] == ord(",")))
        ):
            raise uneven_lists()
        nesting.insert(0, length)
        inner_bytes = end - start
    if inner_bytes != len(marks):
        raise uneven_lists()
    return nesting


def _elements(text: memoryview) -> Iterator[list[Any]]:
    """Yields a list's elements in flat chunks, each of which ends at a comma."""
    at = 0
    while at <= len(text):
        end = found.start() if (found := _COMMA.search(text, at + _CHUNK_BYTES)) else len(text)
        chunk = bytes(text[at:end])
        if b"[" in chunk or b"]" in chunk:
            bare = chunk.translate(None, _WHITESPACE)
            if _LATE_OPENING.search(bare) or _EARLY_CLOSING.search(bare):
                raise InputError("the data is not valid JSON: a comma is missing beside a bracket")
            chunk = chunk.translate(_BRACKETS_AS_SPACES)
        try:
            yield orjson.loads(b"[%b]" % chunk)
        except orjson.JSONDecodeError as error:
            raise InputError(
                f"the data is not valid JSON: {error.msg}. NaN and infinity need binary tensors"
            ) from None
        at = end + 1
