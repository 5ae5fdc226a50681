"""A model on its device, ready to run. Running allocates nothing and plans nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpu.graph.ir import Array
from gpu.plan.l2 import L2Window
from gpu.plan.program import Program
from gpu.runtime.device import Call, Device, Recording

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class LoadedProgram:
    device: Device
    program: Program
    activations: int
    calls: Sequence[Call]
    recording: Recording

    def run(self, inputs: Sequence[Tensors], outputs: Sequence[Tensors], rows: Sequence[int]) -> None:
        """Lays the callers' rows end to end, replays once, and fills the outputs that each asked for.

        Spare rows of the bucket keep whatever was there; no other row reads them.
        """
        batch, starts = self.program.batch, [sum(rows[:index]) for index in range(len(rows))]
        for start, tensors in zip(starts, inputs, strict=True):
            for name, array in tensors.items():
                place = self.program.inputs[name].place
                self.device.write(self.activations + place.offset + start * place.nbytes // batch, array)
        self.recording.replay()
        for start, tensors in zip(starts, outputs, strict=True):
            for name, array in tensors.items():
                place = self.program.outputs[name].place
                self.device.read(self.activations + place.offset + start * place.nbytes // batch, array)
        self.device.synchronize()

    def infer(self, inputs: Tensors) -> dict[str, Array]:
        """One full batch."""
        outputs = {name: np.empty(port.dims, port.dtype) for name, port in self.program.outputs.items()}
        self.run([inputs], [outputs], [self.program.batch])
        return outputs

    def write_random_inputs(self) -> None:
        """For timing: kernels run faster on zeros than on real data."""
        for port in self.program.inputs.values():
            self.device.write(self.activations + port.place.offset, np.resize(_noise(port.dtype), port.dims))


@dataclass(frozen=True)
class LoadedModel:
    """`programs` is keyed by batch size, in rising order."""

    weights: int
    weight_bytes: int
    programs: Mapping[int, LoadedProgram]

    def set_window(self, window: L2Window) -> None:
        for program in self.programs.values():
            program.recording.set_window(self.weights, window)

    def window(self) -> L2Window:
        """Read back from a captured graph."""
        return next((window for _, window in self.program_for(1).recording.windows()), L2Window())

    def program_for(self, rows: int) -> LoadedProgram:
        return next(program for batch, program in self.programs.items() if batch >= rows)


@cache
def _noise(dtype: str) -> Array:
    return np.random.default_rng(0).standard_normal(100_003).astype(dtype)
