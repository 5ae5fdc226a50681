"""The request and reply messages between a worker and an engine. A frame is a JSON list, followed by the
bytes of any outputs that had no place in shared memory."""

import struct
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import orjson

from gpu.graph.tensors import Array
from gpu.kernels.resample import Crop
from service.ipc.memory import SharedTensor
from service.protocol.tensors import from_bytes, to_bytes

_LENGTHS = struct.Struct("<IQ")


class Infer(NamedTuple):
    """Asks an engine to run a model on tensors in shared memory.

    `model` is a key's serial. `rows` is None for a request that must run alone and unsplit. An output whose
    size is not known ahead has no shared tensor. With a `crop`, the one input's bytes are a JPEG. `sent_at`
    is from `perf_counter`, which on Linux is the same in every process.
    """

    id: int
    model: int
    rows: int | None
    inputs: Mapping[str, SharedTensor]
    outputs: Mapping[str, SharedTensor | None]
    crop: Crop | None = None
    sent_at: float = 0


class Cancel(NamedTuple):
    """Asks an engine to drop a request. It is ignored once the request has started."""

    id: int


class Reply(NamedTuple):
    """An engine's answer to a request. After it, the engine no longer touches the request's shared memory."""

    id: int
    outcome: Literal["ok", "invalid", "cancelled", "failed", "undecodable"]
    message: str = ""
    outputs: Mapping[str, Array] = MappingProxyType({})


def encode_request(message: Infer | Cancel) -> bytes:
    return _frame(message, [])


def encode_reply(reply: Reply) -> bytes:
    blobs = {name: to_bytes(array) for name, array in reply.outputs.items()}
    layout = [(name, y.dtype.name, y.shape, len(blobs[name])) for name, y in reply.outputs.items()]
    message = reply.message and reply.message.encode(errors="replace").decode()
    return _frame((reply.id, reply.outcome, message, layout), list(blobs.values()))


class FrameDecoder:
    """Decodes the frames of one stream, however their bytes are split across reads."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def requests(self, data: bytes) -> list[Infer | Cancel]:
        return [_infer(*fields) if fields[1:] else Cancel(*fields) for fields, _ in self._frames(data)]

    def replies(self, data: bytes) -> list[Reply]:
        return [_reply(blob, *fields) for fields, blob in self._frames(data)]

    def _frames(self, data: bytes) -> list[tuple[Any, bytearray]]:
        buffer, frames, start = self._buffer, [], 0
        buffer += data
        while (body := start + _LENGTHS.size) <= len(buffer):
            json_bytes, blob_bytes = _LENGTHS.unpack_from(buffer, start)
            if (end := (middle := body + json_bytes) + blob_bytes) > len(buffer):
                break
            frames.append((orjson.loads(buffer[body:middle]), buffer[middle:end]))
            start = end
        del buffer[:start]
        return frames


def _frame(fields: tuple[Any, ...], blobs: list[memoryview]) -> bytes:
    text = orjson.dumps(fields, default=list)
    return b"".join([_LENGTHS.pack(len(text), sum(map(len, blobs))), text, *blobs])


def _infer(
    number: int, model: int, rows: int | None, inputs: Any, outputs: Any, crop: Any, sent_at: float
) -> Infer:
    return Infer(
        number, model, rows, _tensors(inputs), _tensors(outputs), Crop(*crop) if crop else None, sent_at
    )


def _tensors(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: t and SharedTensor(t[0], tuple(t[1]), *t[2:]) for name, t in named.items()}


def _reply(blob: bytearray, number: int, outcome: Any, message: str, layout: Any) -> Reply:
    outputs, start = {}, 0
    for name, dtype, shape, nbytes in layout:
        # Slicing a bytearray copies it, and the copy is aligned for its type.
        own = blob[start : (start := start + nbytes)] if layout[1:] else blob
        outputs[name] = from_bytes(memoryview(own), dtype, tuple(shape))
    return Reply(number, outcome, message, outputs)
