"""Putting a plan on the device: its weights, and each program as a recording."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from gpu.errors import OutOfMemoryError
from gpu.plan.budget import Footprint, Need, footprint, mebibytes
from gpu.plan.program import Program
from gpu.plan.weight_arena import WeightArena
from gpu.runtime.device import Device, Growable, Recording
from gpu.runtime.loaded import LoadedProgram
from gpu.runtime.staged import Staged, stand_in

# The workspace always has room for the flag that a scan of the outputs sets.
_FLAG_BYTES = 4
_PACKING_THREADS = 4
_LEAST_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Arenas:
    """Where each kind of memory that a program uses starts."""

    weights: int
    activations: int
    workspace: int
    constants: int = 0


@dataclass(frozen=True)
class SharedArenas:
    """All models share them, so each is as large as the largest of the `needs`."""

    device: Device
    activations: Growable
    workspace: Growable
    inbound: Growable
    outbound: Growable
    limit_bytes: int | None
    needs: list[Need] = field(default_factory=list)

    def footprint(self) -> Footprint:
        return footprint(tuple(self.needs), self.limit_bytes)

    @contextmanager
    def claim(self, need: Need) -> Iterator[None]:
        """Raises OutOfMemoryError beyond the limit. On exit the arenas shrink to what the others need."""
        try:
            with self.device.turn:
                self.needs.append(need)
                if not (memory := self.footprint()).fits:
                    raise OutOfMemoryError(f"it takes {mebibytes(memory.total_bytes)}, over --memory-limit")
                self.activations.grow(need.activation_bytes)
                self.workspace.grow(need.workspace_bytes)
                self.inbound.grow(need.inbound_bytes)
                self.outbound.grow(need.outbound_bytes)
            yield
        finally:
            with self.device.turn:
                self.needs.remove(need)
                memory = self.footprint()
                self.activations.shrink(memory.activation_bytes)
                self.workspace.shrink(max(_FLAG_BYTES, memory.workspace_bytes))
                self.inbound.shrink(memory.inbound_bytes)
                self.outbound.shrink(memory.outbound_bytes)

    def beside(self, weights: int, constants: int = 0) -> Arenas:
        return Arenas(weights, self.activations.address, self.workspace.address, constants)


@contextmanager
def shared_arenas(device: Device, limit_bytes: int | None) -> Iterator[SharedArenas]:
    with (
        device.growable(0) as activations,
        device.growable(_FLAG_BYTES) as workspace,
        device.growable(0) as inbound,
        device.growable(0) as outbound,
    ):
        yield SharedArenas(device, activations, workspace, inbound, outbound, limit_bytes)


@contextmanager
def uploaded(device: Device, arena: WeightArena) -> Iterator[int]:
    with device.memory(arena.nbytes) as address:
        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            apply = pool.map if arena.nbytes > _LEAST_SHARED_BYTES else map
            packed = apply(lambda weight: weight.values(), arena.weights)
            for weight, values in zip(arena.weights, packed, strict=True):
                device.write(address + arena.places[weight.key].offset, values)
        yield address


@contextmanager
def recorded(device: Device, program: Program, arenas: Arenas) -> Iterator[LoadedProgram]:
    calls = []
    for step in program.steps:
        if step.choice.provider == "host":
            calls.append(stand_in(device, step, arenas.activations))
            continue
        addresses = {
            role: getattr(arenas, arena) + offset for role, (arena, offset, _) in step.buffers.items()
        }
        calls.append(device.bind(step.problem, step.choice, addresses | {"workspace": arenas.workspace}))
    if program.graph:
        recording: Recording = Staged(device, program.graph, program.steps, calls, arenas.activations)
    else:
        recording = device.record(calls)
    with closing(recording):
        yield LoadedProgram(device, program, arenas.activations, calls, recording)
