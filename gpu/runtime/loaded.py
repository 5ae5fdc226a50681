"""A model on its device, ready to run. Running allocates no device memory and plans nothing."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpu.graph.ir import InputShapes
from gpu.graph.probe import Tensors
from gpu.graph.tensors import Array
from gpu.plan.l2 import L2Window
from gpu.plan.program import Program
from gpu.runtime.device import Call, Device, Recording
from gpu.runtime.staged import Staged


@dataclass(frozen=True)
class LoadedProgram:
    device: Device
    program: Program
    activations: int
    calls: Sequence[Call]
    recording: Recording

    def run(
        self,
        inputs: Sequence[Tensors],
        outputs: Sequence[dict[str, Array | None]],
        rows: Sequence[int | None],
    ) -> None:
        """Lays the callers' rows end to end, replays once, and fills the outputs that each asked for. One
        that is None is made here. A caller whose `rows` is None is the only one, and has the program's shape.

        Spare rows of the bucket keep whatever was there; no other row reads them. Call it in a turn.
        """
        on_host = self._write(inputs)
        if isinstance(self.recording, Staged):
            self.recording.run(on_host)
        else:
            self.recording.replay()
        start = 0
        for count, tensors in zip(rows, outputs, strict=True):
            for name, array in tensors.items():
                port = self.program.outputs[name]
                if port.place:
                    dims = (count, *port.dims[1:]) if count else port.dims
                    tensors[name] = target = np.empty(dims, port.dtype) if array is None else array
                    skipped = start * port.place.nbytes // self.program.batch
                    self.device.read(self.activations + port.place.offset + skipped, target)
                elif array is None:
                    tensors[name] = on_host[name][slice(start, start + count) if count else ...]
                else:
                    array[...] = on_host[name][slice(start, start + count) if count else ...]
            start += count or 0
        self.device.synchronize()

    def infer(self, inputs: Tensors, rows: int | None = None) -> dict[str, Array]:
        """For one caller, who wants every output."""
        outputs: dict[str, Array | None] = dict.fromkeys(self.program.outputs)
        with self.device.turn:
            self.run([{name: np.asarray(x, order="C") for name, x in inputs.items()}], [outputs], [rows])
        return {name: array for name, array in outputs.items() if array is not None}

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

    def _write(self, inputs: Sequence[Tensors]) -> dict[str, Array]:
        """Returns the inputs that stay on the host."""
        on_host = {}
        for name, port in self.program.inputs.items():
            if not port.place:
                on_host[name] = np.empty(port.dims, port.dtype) if 0 in port.dims else inputs[0][name]
                continue
            address = first = self.activations + port.place.offset
            for tensors in inputs:
                self.device.write(address, tensors[name])
                address += tensors[name].nbytes
            # A host node may refuse what was left in a spare row, so those repeat the first.
            if self.program.graph and address < (end := first + port.place.nbytes):
                row_bytes = port.place.nbytes // self.program.batch
                for spare in range(address, end, row_bytes):
                    self.device.copy(spare, first, row_bytes)
        return on_host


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


def noise(dims: tuple[int, ...], dtype: str) -> Array:
    return np.resize(_noise(dtype), math.prod(dims)).reshape(dims)


@cache
def _noise(dtype: str) -> Array:
    values = np.random.default_rng(0).standard_normal(100_003)
    return (values if dtype.startswith("float") else values > 0).astype(dtype)
