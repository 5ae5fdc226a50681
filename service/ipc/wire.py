"""The request and reply messages between a worker and an engine. A frame is a JSON list, followed by the
bytes of any outputs that had no place in shared memory."""

import struct
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson

from gpu.graph.tensors import Array
from gpu.kernels.jpeg_scan import Scan
from gpu.kernels.resample import Crop
from service.ipc.memory import SharedTensor
from service.protocol.tensors import from_bytes, name_of, to_bytes

_LENGTHS = struct.Struct("<IQ")
# Outputs start at multiples of this in a frame's bytes, so that each is aligned for its type.
_ALIGNMENT_BYTES = 8
_NO_BYTES = memoryview(b"")


class Infer(NamedTuple):
    """Asks an engine to run a model on tensors in shared memory.

    `model` is a key's serial. `rows` is None for a request that must run alone and unsplit. An output whose
    size is not known ahead has no shared tensor. With a `crop`, the 4-D input's bytes are a JPEG, whose
    `scan` the engine may have to check. `sent_at` is from `perf_counter`, which on Linux is the same in every
    process. The outputs with no shared tensor may take `max_output_bytes`, or any size if that is 0. An
    `isolated` request shares no batch.
    """

    id: int
    model: int
    rows: int | None
    inputs: Mapping[str, SharedTensor]
    outputs: Mapping[str, SharedTensor | None]
    crop: Crop | None = None
    sent_at: float = 0
    max_output_bytes: int = 0
    isolated: bool = False
    scan: Scan | None = None


class Cancel(NamedTuple):
    """Asks an engine to drop a request. It is ignored once the request has started."""

    id: int


class Reply(NamedTuple):
    """An engine's answer to a request. After it, the engine no longer touches the request's shared memory.

    `seconds` are those that it waited for its first batch, and those from then until its last had ended.
    """

    id: int
    outcome: Literal["ok", "invalid", "cancelled", "failed", "unavailable", "undecodable", "too_large"]
    message: str = ""
    outputs: Mapping[str, Array] = MappingProxyType({})
    seconds: tuple[float, float] = (0, 0)


def encode_request(message: Infer | Cancel) -> bytes:
    return _head(message, 0)


def encode_reply(reply: Reply) -> list[bytes | memoryview]:
    """A reply's frame in parts. The outputs are not copied."""
    if not reply.outputs and not reply.message:
        return [_head((reply.id, reply.outcome, "", (), *reply.seconds), 0)]
    layout, parts, offset = [], list[bytes | memoryview](), 0
    for name, y in reply.outputs.items():
        blob = to_bytes(y)
        layout.append((name, name_of(y.dtype), y.shape, offset, len(blob)))
        parts += blob, bytes(padding := -len(blob) % _ALIGNMENT_BYTES)
        offset += len(blob) + padding
    message = reply.message and reply.message.encode(errors="replace").decode()
    return [_head((reply.id, reply.outcome, message, layout, *reply.seconds), offset), *filter(len, parts)]


class FrameDecoder:
    """Decodes the frames of one stream, however their bytes are split across reads. A frame's outputs are
    copied to their own memory as they come, so that no step takes long."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._fields: Any = None
        self._blob = self._unfilled = _NO_BYTES

    def requests(self, data: bytes) -> list[Infer | Cancel]:
        return [_infer(fields) if len(fields) > 1 else Cancel(*fields) for fields, _ in self._frames(data)]

    def replies(self, data: bytes) -> list[Reply]:
        return [_reply(blob, *fields) for fields, blob in self._frames(data)]

    def _frames(self, data: bytes) -> list[tuple[Any, memoryview]]:
        buffer, frames, start = self._buffer, [], 0
        buffer += data
        while True:
            if self._unfilled:
                piece = buffer[start : start + len(self._unfilled)]
                self._unfilled[: len(piece)] = piece
                self._unfilled, start = self._unfilled[len(piece) :], start + len(piece)
                if self._unfilled:
                    break
                frames.append((self._fields, self._blob))
                self._blob = self._unfilled = _NO_BYTES
            if (body := start + _LENGTHS.size) > len(buffer):
                break
            json_bytes, blob_bytes = _LENGTHS.unpack_from(buffer, start)
            if body + json_bytes > len(buffer):
                break
            fields = orjson.loads(buffer[body : (start := body + json_bytes)])
            if blob_bytes:
                self._fields = fields
                self._blob = self._unfilled = np.empty(blob_bytes, np.uint8).data
            else:
                frames.append((fields, _NO_BYTES))
        del buffer[:start]
        return frames


def _head(fields: tuple[Any, ...], blob_bytes: int) -> bytes:
    text = orjson.dumps(fields, default=list)
    return _LENGTHS.pack(len(text), blob_bytes) + text


def _infer(fields: list[Any]) -> Infer:
    """It reuses the parsed lists, and skips the named tuples' constructors, which are slow in Python."""
    _, _, _, inputs, outputs, crop, _, _, _, scan = fields
    for tensors in (inputs, outputs):
        for name, tensor in tensors.items():
            if tensor:
                tensor[1] = tuple(tensor[1])
                tensors[name] = tuple.__new__(SharedTensor, tensor)
    fields[5], fields[-1] = crop and tuple.__new__(Crop, crop), scan and tuple.__new__(Scan, scan)
    return tuple.__new__(Infer, fields)


def _reply(
    blob: memoryview, number: int, outcome: Any, message: str, layout: Any, queue: float, compute: float
) -> Reply:
    outputs = {
        name: from_bytes(blob[offset : offset + nbytes], dtype, tuple(shape))
        for name, dtype, shape, offset, nbytes in layout
    }
    return Reply(number, outcome, message, outputs, (queue, compute))
