"""Places a request's tensors in shared memory. Those that are already there are not copied."""

import itertools
import math
import time
from collections.abc import Mapping

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array, Dims
from gpu.kernels.resample import JpegImage
from service.ipc.memory import SharedTensor
from service.ipc.pools import MemoryLease, MemoryPools, aligned
from service.ipc.view import ServedModel
from service.ipc.wire import Infer
from service.protocol.requests import ParsedRequest
from service.protocol.tensors import from_bytes, to_bytes


async def place(
    number: int, model: ServedModel, parsed: ParsedRequest, pools: MemoryPools, lease: MemoryLease
) -> Infer:
    """Copies in the inputs, reserves room for the outputs of known size, and returns the engine's message."""
    memory, rows = pools.memory, _common_rows(parsed.inputs) if model.mergeable else None
    arrays = {name: x.jpeg if isinstance(x, JpegImage) else x for name, x in parsed.inputs.items()}
    located = {name: memory.locate(array) for name, array in arrays.items()}
    data = {name: to_bytes(array) for name, array in arrays.items() if not located[name]}
    known = _known_outputs(model, parsed, rows)
    inputs = {name: tensor for name, tensor in located.items() if tensor}
    outputs: dict[str, SharedTensor | None] = dict.fromkeys(parsed.outputs)
    for name, y in list(known.items()):
        buffer = parsed.outputs[name].buffer
        if buffer is not None and (own := memory.locate(output_view(name, buffer, y))):
            outputs[name] = own
            del known[name]
    sizes = [*map(len, data.values()), *(y.nbytes for y in known.values())]
    *starts, nbytes = itertools.accumulate(map(aligned, sizes), initial=0)
    offset = await pools.for_tensors(nbytes, sum(sizes[: len(data)]), model.key, lease) if nbytes else 0
    places = (offset + start for start in starts)
    for name, blob in data.items():
        inputs[name] = SharedTensor(arrays[name].dtype.name, arrays[name].shape, next(places), len(blob))
        memory.raw(inputs[name]).data[:] = blob
    outputs |= {name: y._replace(offset=next(places)) for name, y in known.items()}
    crop = None
    for name, x in parsed.inputs.items():
        if isinstance(x, JpegImage):
            inputs[name], crop = inputs[name]._replace(shape=x.shape), x.crop
    return Infer(number, model.key.serial, rows, inputs, outputs, crop, time.perf_counter())


def write_to(buffer: Array, name: str, array: Array) -> None:
    """Copies an output into the client's buffer. Raises InputError if it does not fit."""
    data = to_bytes(array)
    _require_room(name, buffer, len(data))
    buffer.data[: len(data)] = data


def output_view(name: str, buffer: Array, y: SharedTensor) -> Array:
    """Views the client's buffer as an output. Raises InputError if that does not fit."""
    _require_room(name, buffer, y.nbytes)
    return from_bytes(buffer[: y.nbytes].data, y.dtype, y.shape)


def _require_room(name: str, buffer: Array, nbytes: int) -> None:
    if nbytes > buffer.nbytes:
        raise InputError(
            f"output {name!r} is {nbytes} bytes, but its shared_memory_byte_size is {buffer.nbytes}"
        )


def _known_outputs(model: ServedModel, parsed: ParsedRequest, rows: int | None) -> dict[str, SharedTensor]:
    """Describes the outputs whose size is known ahead. They have no offset yet."""
    batch: Dims = (rows,) if rows else ()
    planned = model.outputs.get(
        tuple(parsed.inputs[x.name].shape[len(batch) :] for x in model.signature.inputs), {}
    )
    known = {}
    for spec in model.signature.outputs:
        if spec.name in parsed.outputs and spec.name in planned:
            shape = (*batch, *planned[spec.name])
            known[spec.name] = SharedTensor(
                spec.dtype, shape, 0, math.prod(shape) * np.dtype(spec.dtype).itemsize
            )
    return known


def _common_rows(inputs: Mapping[str, Array | JpegImage]) -> int:
    rows = {name: x.shape[0] for name, x in inputs.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise InputError(f"every input needs the same number of rows, and at least one; they have {rows}")
    return next(iter(rows.values()))
