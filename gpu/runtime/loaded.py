"""A model on its device, ready to run. Running allocates no device memory and plans nothing."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpu.graph.ir import InputShapes
from gpu.graph.probe import Tensors
from gpu.graph.tensors import Array
from gpu.kernels.resample import Picture
from gpu.plan.l2 import L2Window
from gpu.plan.program import Program
from gpu.runtime.device import Call, Device, Recording
from gpu.runtime.queues import Copy
from gpu.runtime.staged import Staged


@dataclass(frozen=True)
class Work:
    """One caller's part of a batch. An output that is None is made by the run. A caller whose `rows` is None
    is the only one, and has the program's shape."""

    inputs: Mapping[str, Array | Picture]
    outputs: dict[str, Array | None]
    rows: int | None

    @property
    def tensors(self) -> dict[str, Array]:
        return {name: x for name, x in self.inputs.items() if not isinstance(x, Picture)}

    def give(self, name: str, result: Array, start: int) -> None:
        """Takes its own rows of a whole batch's output."""
        own = result[slice(start, start + self.rows) if self.rows else ...]
        if (array := self.outputs[name]) is None:
            self.outputs[name] = own
        else:
            array[...] = own


class Transfer(NamedTuple):
    """An input or an output on the device, and the callers' contiguous arrays by their offsets in it."""

    address: int
    parts: Sequence[tuple[int, Array]]

    @property
    def nbytes(self) -> int:
        return self.parts[-1][0] + self.parts[-1][1].nbytes


def inward(transfers: Iterable[Transfer]) -> list[Copy]:
    return [(start + offset, x.ctypes.data, x.nbytes) for start, parts in transfers for offset, x in parts]


def outward(transfers: Iterable[Transfer]) -> list[Copy]:
    return [(host, device, nbytes) for device, host, nbytes in inward(transfers)]


@dataclass(frozen=True)
class LoadedProgram:
    """A batch's rows lie end to end. Spare rows keep whatever was there; no other row reads them."""

    device: Device
    program: Program
    activations: int
    calls: Sequence[Call]
    recording: Recording

    def infer(self, inputs: Tensors, rows: int | None = None) -> dict[str, Array]:
        """For one caller, who wants every output and waits for it."""
        contiguous = {name: np.asarray(x, order="C") for name, x in inputs.items()}
        batch, main = [Work(contiguous, dict.fromkeys(self.program.outputs), rows)], self.device.queues.main
        with self.device.turn:
            main.copy(inward(self.uploads(batch)))
            main.copy(outward(self.downloads(batch, self.execute(batch))))
            self.device.synchronize()
        return {name: array for name, array in batch[0].outputs.items() if array is not None}

    def uploads(self, batch: Sequence[Work]) -> list[Transfer]:
        transfers = []
        for name, port in self.program.inputs.items():
            if port.place:
                row_bytes = port.place.nbytes // self.program.batch
                parts = ((start * row_bytes, work.inputs[name]) for start, work in with_starts(batch))
                arrays = [(offset, x) for offset, x in parts if not isinstance(x, Picture)]
                transfers.append(Transfer(self.activations + port.place.offset, arrays))
        return transfers

    def execute(self, batch: Sequence[Work]) -> dict[str, Array]:
        """Queues the steps, and waits for any that the host runs. Returns the values that the host has."""
        on_host: dict[str, Array] = {}
        if not isinstance(self.recording, Staged):
            self.recording.replay()
            return on_host
        rows = sum(work.rows or self.program.batch for work in batch)
        for name, port in self.program.inputs.items():
            if not port.place:
                on_host[name] = np.empty(port.dims, port.dtype) if 0 in port.dims else batch[0].tensors[name]
                continue
            # A host node may refuse what was left in a spare row, so those repeat the first.
            first, row_bytes = self.activations + port.place.offset, port.place.nbytes // self.program.batch
            for spare in range(rows, self.program.batch):
                self.device.copy(first + spare * row_bytes, first, row_bytes)
        self.recording.run(on_host)
        return on_host

    def downloads(self, batch: Sequence[Work], on_host: Mapping[str, Array]) -> list[Transfer]:
        """Of the outputs that each caller asked for. Those that are on the host are handed over at once."""
        transfers = []
        for name, port in self.program.outputs.items():
            parts = []
            for start, work in with_starts(batch):
                if name not in work.outputs:
                    continue
                if not port.place:
                    work.give(name, on_host[name], start)
                    continue
                if (array := work.outputs[name]) is None:
                    dims = (work.rows, *port.dims[1:]) if work.rows else port.dims
                    array = work.outputs[name] = np.empty(dims, port.dtype)
                parts.append((start * port.place.nbytes // self.program.batch, array))
            if port.place:
                transfers.append(Transfer(self.activations + port.place.offset, parts))
        return transfers

    def write_random_inputs(self) -> None:
        """For timing: kernels run faster on zeros than on real data."""
        for port in self.program.inputs.values():
            if port.place:
                self.device.write(self.activations + port.place.offset, noise(port.dims, port.dtype))

    @contextmanager
    def random_inputs(self) -> Iterator[Call]:
        """A call that sends them as a request's are sent, from page-locked memory. A replay overwrites its
        inputs, and a copy on the device would leave them in the L2 where one from the host may not."""
        with ExitStack() as stack:
            copies = []
            for port in self.program.inputs.values():
                if port.place and (values := noise(port.dims, port.dtype)).size:
                    # Pages of their own, since no page can be locked twice.
                    pages = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype)
                    pages[:] = values.ravel()
                    stack.enter_context(self.device.pinned(pages))
                    copies.append((self.activations + port.place.offset, pages))

            def send() -> None:
                for address, pages in copies:
                    self.device.write(address, pages)

            yield send


@dataclass(frozen=True)
class LoadedModel:
    """The programs that were planned at load. Those of one height and width are in rising order of batch."""

    weights: int
    weight_bytes: int
    programs: Mapping[InputShapes, LoadedProgram]

    def window(self) -> L2Window:
        """Read back from a captured graph."""
        return next((window for _, window in self.program_for(0).recording.windows()), L2Window())

    def program_for(self, rows: int) -> LoadedProgram:
        return next(loaded for loaded in self.programs.values() if loaded.program.batch >= rows)


def with_starts(batch: Sequence[Work]) -> Iterator[tuple[int, Work]]:
    """Each part with its first row."""
    return zip(accumulate((work.rows or 0 for work in batch), initial=0), batch, strict=False)


def noise(dims: tuple[int, ...], dtype: str) -> Array:
    return np.resize(_noise(dtype), math.prod(dims)).reshape(dims)


@cache
def _noise(dtype: str) -> Array:
    values = np.random.default_rng(0).standard_normal(100_003)
    return (values if dtype.startswith("float") else values > 0).astype(dtype)
