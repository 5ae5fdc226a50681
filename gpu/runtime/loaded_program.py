"""A program captured in an execution context. Running it allocates no device memory and plans nothing."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpu.device.streams import Call, CapturedGraph, Copy
from gpu.errors import InputError
from gpu.graph.probe import Tensors
from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage
from gpu.plan.program import Placement, Program, Step
from gpu.runtime.context import ExecutionContext
from gpu.runtime.piecewise import PiecewiseGraph, SubgraphRunner, placeholder


class BatchItem(NamedTuple):
    """One caller's part of a batch. An output that is None is allocated by the run. If `rows` is None, the
    caller is the only one, and has the program's shape."""

    inputs: Mapping[str, Array | JpegImage]
    outputs: dict[str, Array | None]
    rows: int | None

    @property
    def tensors(self) -> dict[str, Array]:
        return {name: x for name, x in self.inputs.items() if not isinstance(x, JpegImage)}

    def take_rows(self, name: str, result: Array, start: int) -> None:
        """Takes the caller's own rows of a whole batch's output."""
        own = result[slice(start, start + self.rows) if self.rows else ...]
        if (array := self.outputs[name]) is None:
            self.outputs[name] = own
        else:
            array[...] = own


class BatchCopy(NamedTuple):
    """An input or an output on the device, and the callers' contiguous arrays by their offsets in it."""

    address: int
    parts: Sequence[tuple[int, Array]]

    @property
    def nbytes(self) -> int:
        return self.parts[-1][0] + self.parts[-1][1].nbytes


def to_device(copies: Iterable[BatchCopy]) -> list[Copy]:
    return [(start + offset, x.ctypes.data, x.nbytes) for start, parts in copies for offset, x in parts]


def to_host(copies: Iterable[BatchCopy]) -> list[Copy]:
    return [(host, device, nbytes) for device, host, nbytes in to_device(copies)]


@dataclass(frozen=True)
class LoadedProgram:
    """A program's graph, and the copies of a batch to and from it. `calls` are its steps, one by one.

    A batch's rows lie end to end. Spare rows keep whatever was there; no other row reads them.
    """

    context: ExecutionContext
    program: Program
    calls: Sequence[Call]
    graph: CapturedGraph

    def address(self, place: Placement) -> int:
        """The address of something in the activation arena."""
        return self.context.activations + place.offset

    def infer(self, inputs: Tensors, rows: int | None = None) -> dict[str, Array]:
        """Runs one caller's inputs, and waits for every output."""
        contiguous = {name: np.asarray(x, order="C") for name, x in inputs.items()}
        batch, stream = (
            [BatchItem(contiguous, dict.fromkeys(self.program.outputs), rows)],
            self.context.stream,
        )
        with self.context.device.lock:
            stream.copy(to_device(self.uploads(batch)))
            stream.copy(to_host(self.downloads(batch, self.execute(batch))))
            stream.synchronize()
        return {name: array for name, array in batch[0].outputs.items() if array is not None}

    def uploads(self, batch: Sequence[BatchItem]) -> list[BatchCopy]:
        """The copies of a batch's inputs. Raises InputError for an index that is out of bounds."""
        for name, length, node in self.program.index_inputs:
            for indices in (item.tensors[name] for item in batch):
                if indices.min() < -length or indices.max() >= length:
                    raise InputError(
                        f"at the node {node!r}, an index in {name!r} is outside a length of {length}"
                    )
        copies = []
        for name, port in self.program.inputs.items():
            if port.place:
                row_bytes = port.place.nbytes // self.program.batch
                parts = ((start * row_bytes, item.inputs[name]) for start, item in with_starts(batch))
                arrays = [(offset, x) for offset, x in parts if not isinstance(x, JpegImage)]
                copies.append(BatchCopy(self.address(port.place), arrays))
        return copies

    def execute(self, batch: Sequence[BatchItem]) -> dict[str, Array]:
        """Queues the steps, and waits for any that the host runs. Returns the values that the host has."""
        on_host: dict[str, Array] = {}
        if not isinstance(self.graph, PiecewiseGraph):
            self.graph.replay()
            return on_host
        rows = sum(item.rows or self.program.batch for item in batch)
        for name, port in self.program.inputs.items():
            if not port.place:
                on_host[name] = np.empty(port.dims, port.dtype) if 0 in port.dims else batch[0].tensors[name]
                continue
            # A host node may refuse what was left in a spare row, so those repeat the first.
            first, row_bytes = self.address(port.place), port.place.nbytes // self.program.batch
            for spare in range(rows, self.program.batch):
                self.context.stream.copy([(first + spare * row_bytes, first, row_bytes)])
        self.graph.run(on_host)
        return on_host

    def run_steps(self, on_host: dict[str, Array]) -> None:
        """Queues the steps on inputs that are in place. `on_host` has the others, and gains such outputs."""
        if isinstance(self.graph, PiecewiseGraph):
            self.graph.run(on_host)
        else:
            self.graph.replay()

    def downloads(self, batch: Sequence[BatchItem], on_host: Mapping[str, Array]) -> list[BatchCopy]:
        """The copies of the outputs that each caller asked for. Those on the host are handed over at once."""
        copies = []
        for name, port in self.program.outputs.items():
            parts = []
            for start, item in with_starts(batch):
                if name not in item.outputs:
                    continue
                if not port.place:
                    item.take_rows(name, on_host[name], start)
                    continue
                if (array := item.outputs[name]) is None:
                    dims = (item.rows, *port.dims[1:]) if item.rows else port.dims
                    array = item.outputs[name] = np.empty(dims, port.dtype)
                parts.append((start * port.place.nbytes // self.program.batch, array))
            if port.place:
                copies.append(BatchCopy(self.address(port.place), parts))
        return copies

    def write_random_inputs(self) -> None:
        """Fills the inputs with noise, for timing. Kernels run faster on zeros than on real data."""
        for port in self.program.inputs.values():
            if port.place:
                self.context.stream.write(self.address(port.place), noise(port.dims, port.dtype))

    @contextmanager
    def random_inputs(self) -> Iterator[Call]:
        """Gives a call that uploads noise from page-locked memory, as a request would. A replay overwrites
        its inputs, and a copy on the device would leave them in the L2 where an upload may not."""
        with ExitStack() as stack:
            copies = []
            for port in self.program.inputs.values():
                if port.place and (values := noise(port.dims, port.dtype)).size:
                    pages = stack.enter_context(self.context.device.host_memory(values.nbytes))
                    pages.view(values.dtype)[:] = values.ravel()
                    copies.append((self.address(port.place), pages))

            def send() -> None:
                for address, pages in copies:
                    self.context.stream.write(address, pages)

            yield send


@contextmanager
def load_program(
    context: ExecutionContext,
    program: Program,
    weights: int,
    constants: int = 0,
    run_subgraph: SubgraphRunner | None = None,
) -> Iterator[LoadedProgram]:
    """Binds a program's steps to a context and to the addresses of its weights, and captures them.

    Without `run_subgraph`, a program that has a subgraph can only be replayed, for timing.
    """
    stream, calls = context.stream, [bind_step(context, step, weights, constants) for step in program.steps]
    capture = partial(stream.capture, warm_up=any(step.choice.provider == "cudnn" for step in program.steps))
    graph = (
        PiecewiseGraph(context, program, program.graph, calls, capture, run_subgraph)
        if program.graph
        else capture(calls, after=[step.after for step in program.steps])
    )
    with closing(graph):
        yield LoadedProgram(context, program, calls, graph)


def bind_step(context: ExecutionContext, step: Step, weights: int, constants: int = 0) -> Call:
    if not step.is_captured:
        return placeholder(context, step)
    bases = {
        "activations": context.activations,
        "counters": context.counters,
        "weights": weights,
        "constants": constants,
    }
    addresses = {role: bases[arena] + offset for role, (arena, offset, _) in step.buffers.items()}
    return context.stream.bind(
        step.problem,
        step.choice,
        addresses | {"workspace": context.workspace_address + step.workspace_offset},
    )


def with_starts(batch: Sequence[BatchItem]) -> Iterator[tuple[int, BatchItem]]:
    """Each item of a batch, with its first row."""
    return zip(accumulate((item.rows or 0 for item in batch), initial=0), batch, strict=False)


def noise(dims: tuple[int, ...], dtype: str) -> Array:
    return np.resize(_noise(dtype), math.prod(dims)).reshape(dims)


@cache
def _noise(dtype: str) -> Array:
    values = np.random.default_rng(0).standard_normal(100_003)
    return (values if dtype.startswith("float") else values > 0).astype(dtype)
