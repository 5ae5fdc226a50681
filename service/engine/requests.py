"""A request inside the engine: its tensors, the results of its slices, and its reply."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage
from gpu.runtime.loaded_program import BatchItem
from service.config.units import format_size
from service.engine.batcher import RequestSlice
from service.engine.residency import PageInError
from service.ipc.memory import SharedMemory
from service.ipc.wire import Infer, Reply
from service.protocol.errors import UndecodableError

_CHUNK_ELEMENTS = 1 << 15


class OutputsTooLargeError(Exception):
    """A request's outputs are over its limit. The message is their size."""


class EngineRequest:
    """A request with its tensors mapped from shared memory. Raises KeyError if its region is gone."""

    def __init__(self, request: Infer, memory: SharedMemory) -> None:
        self.request, self._memory, crop = request, memory, request.crop
        self._inputs = {
            name: JpegImage(memory.raw(tensor), memory.address(tensor), crop, tensor.shape, request.scan)
            if crop and len(tensor.shape) == 4
            else memory.view(tensor)
            for name, tensor in request.inputs.items()
        }
        self._outputs = {name: memory.view(y) if y else None for name, y in request.outputs.items()}
        # The outputs that have no place in shared memory, each with its slices.
        self._unshared: dict[str, list[Array]] = {name: [] for name, y in request.outputs.items() if not y}
        self._unshared_bytes = 0
        # When its first batch was launched.
        self.started = 0.0

    def batch_item(self, part: RequestSlice) -> BatchItem:
        """The inputs and outputs of one slice, for a runner."""
        if part.start == 0 and part.is_last:
            return BatchItem(self._inputs, dict(self._outputs), self.request.rows)
        rows = slice(part.start, part.stop)
        inputs = {name: x if isinstance(x, JpegImage) else x[rows] for name, x in self._inputs.items()}
        return BatchItem(
            inputs, {name: y if y is None else y[rows] for name, y in self._outputs.items()}, part.rows
        )

    def check_size(self, item: BatchItem) -> OutputsTooLargeError | None:
        """Counts a slice's outputs that have no place in shared memory. Returns an error once they are over
        the request's limit."""
        for name in self._unshared:
            self._unshared_bytes += 0 if (y := item.outputs[name]) is None else y.nbytes
        is_over = self._unshared_bytes > self.request.max_output_bytes
        return OutputsTooLargeError(f"{format_size(self._unshared_bytes)} or more") if is_over else None

    def complete(self, part: RequestSlice, item: BatchItem, seconds: tuple[float, float]) -> Reply | None:
        """Records a slice's results. Returns the reply after the last slice, and None before it."""
        for name, slices in self._unshared.items():
            if (y := item.outputs[name]) is not None:
                slices.append(y)
        request = self.request
        if not part.is_last:
            return None
        if self._memory.has_faulted(chain(request.inputs.values(), request.outputs.values())):
            return Reply(request.id, "invalid", "the file of a region was cut short; register it again")
        outputs = {name: np.concatenate(y) if y[1:] else y[0] for name, y in self._unshared.items() if y}
        return Reply(request.id, "ok", "", outputs, seconds)

    def fail(self, model: str, error: Exception) -> Reply:
        """The reply for an error. An InputError is the caller's fault, and any other the server's."""
        request = self.request
        if isinstance(error, UndecodableError):
            return Reply(request.id, "undecodable")
        if isinstance(error, OutputsTooLargeError):
            return Reply(request.id, "too_large", str(error))
        if isinstance(error, PageInError):
            return Reply(request.id, "unavailable", f"the weights of {model} cannot be paged in: {error}")
        if not isinstance(error, InputError):
            return Reply(request.id, "failed", f"{model} failed: {error}")
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in request.inputs.items())
        return Reply(request.id, "invalid", f"the model cannot take {shapes}: {error}")


def failed_to_decode(item: BatchItem) -> bool:
    """Whether the GPU failed to decode a JPEG among the inputs."""
    return any(isinstance(x, JpegImage) and x.failed for x in item.inputs.values())


def count_non_finite(batch: Sequence[BatchItem]) -> int:
    """How many callers' finite inputs gave NaN or infinity. Small outputs are first looked at together."""
    floats = [y for item in batch for y in item.outputs.values() if y is not None and y.dtype.kind == "f"]
    is_small = 0 < sum(y.size for y in floats) <= 4 * _CHUNK_ELEMENTS
    if is_small and np.isfinite(np.concatenate(floats, axis=None)).all():
        return 0
    return sum(
        not _all_finite(item.outputs.values()) and _all_finite(item.tensors.values()) for item in batch
    )


def _all_finite(arrays: Iterable[Array | None]) -> bool:
    """Whether no float is NaN or infinite. It goes in chunks to stop early, since perf_analyzer sends
    megabytes of random bits, many of them NaN."""
    floats = (array.reshape(-1) for array in arrays if array is not None and array.dtype.kind == "f")
    chunks = (
        x[start : start + _CHUNK_ELEMENTS] for x in floats for start in range(0, x.size, _CHUNK_ELEMENTS)
    )
    return all(np.isfinite(chunk).all() for chunk in chunks)
