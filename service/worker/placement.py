"""Places a request's tensors in shared memory. Those that are already there are not copied."""

import asyncio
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
from service.protocol.errors import over_limit
from service.protocol.requests import ParsedRequest
from service.protocol.tensors import from_bytes, name_of, to_bytes

# A copy of more than this goes in steps, and other requests are served between them.
_COPY_BYTES = 2 << 20


async def place(
    number: int,
    model: ServedModel,
    parsed: ParsedRequest,
    rows: int | None,
    planned: Mapping[str, Dims],
    pools: MemoryPools,
    lease: MemoryLease,
) -> Infer:
    """Copies in the inputs, reserves room for the outputs whose shapes are `planned`, and returns the
    engine's message."""
    memory = pools.memory
    arrays = {name: x.jpeg if isinstance(x, JpegImage) else x for name, x in parsed.inputs.items()}
    located = {name: memory.locate(array) for name, array in arrays.items()}
    data = {name: to_bytes(array) for name, array in arrays.items() if not located[name]}
    known = {
        spec.name: SharedTensor(spec.dtype, shape, 0, math.prod(shape) * np.dtype(spec.dtype).itemsize)
        for spec in model.interface.signature.outputs
        if spec.name in parsed.outputs and (shape := planned.get(spec.name)) is not None
    }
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
        inputs[name] = SharedTensor(name_of(arrays[name].dtype), arrays[name].shape, next(places), len(blob))
        await _copy(memory.raw(inputs[name]).data, blob)
    outputs |= {name: y._replace(offset=next(places)) for name, y in known.items()}
    crop = scan = None
    for name, x in parsed.inputs.items():
        if isinstance(x, JpegImage):
            inputs[name], crop, scan = inputs[name]._replace(shape=x.shape), x.crop, x.scan
    return Infer(number, model.key.serial, rows, inputs, outputs, crop, time.perf_counter(), scan=scan)


async def write_to(buffer: Array, name: str, array: Array) -> None:
    """Copies an output into the client's buffer. Raises InputError if it does not fit."""
    data = to_bytes(array)
    require_room(name, buffer, len(data))
    await _copy(buffer.data[: len(data)], data)


def output_view(name: str, buffer: Array, y: SharedTensor) -> Array:
    """Views the client's buffer as an output. Raises InputError if that does not fit."""
    require_room(name, buffer, y.nbytes)
    return from_bytes(buffer[: y.nbytes].data, y.dtype, y.shape)


def require_room(name: str, buffer: Array, nbytes: int) -> None:
    if nbytes > buffer.nbytes:
        raise InputError(
            f"output {name!r} is {nbytes} bytes, but its shared_memory_byte_size is {buffer.nbytes}"
        )


def planned_shapes(model: ServedModel, inputs: tuple[Dims, ...], rows: int | None) -> Mapping[str, Dims]:
    """The shapes of the outputs that an engine has planned for these inputs."""
    if not rows:
        return model.outputs.get(inputs, {})
    planned = model.outputs.get(tuple(shape[1:] for shape in inputs), {})
    return {name: (rows, *shape) for name, shape in planned.items()}


def common_rows(model: ServedModel, inputs: tuple[Dims, ...], max_rows: int) -> int:
    """The number of rows of a request to a model that merges them. Raises InputError or a 413 if the request
    cannot be split into batches."""
    rows = inputs[0][0]
    if not rows or any(shape[0] != rows for shape in inputs):
        found = {x.name: shape[0] for x, shape in zip(model.interface.signature.inputs, inputs, strict=True)}
        raise InputError(f"every input needs the same number of rows, and at least one; they have {found}")
    if rows > max_rows:
        raise over_limit(
            f"the request has {rows:,} rows", f"{max_rows:,}", "--max-request-rows", "send fewer"
        )
    if rows > model.max_rows and all(0 in shape for shape in inputs):
        raise InputError(
            f"the inputs are empty, and have more rows than a batch's {model.max_rows}; send data"
        )
    return rows


async def _copy(target: memoryview, source: memoryview) -> None:
    for start in range(0, len(source), _COPY_BYTES):
        if start:
            await asyncio.sleep(0)
        target[start : start + _COPY_BYTES] = source[start : start + _COPY_BYTES]
