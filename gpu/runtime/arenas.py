"""Putting a plan on the device: its weights, and each program as a recording."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

from gpu.plan.planner import WeightArena
from gpu.plan.program import Program
from gpu.runtime.device import Device
from gpu.runtime.loaded import LoadedProgram

_PACKING_THREADS = 4


@dataclass(frozen=True)
class Arenas:
    """Where a model's three kinds of memory start."""

    weights: int
    activations: int
    workspace: int


@contextmanager
def uploaded(device: Device, arena: WeightArena) -> Iterator[int]:
    with device.memory(arena.nbytes) as address:
        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            packed = pool.map(lambda weight: weight.values(), arena.weights)
            for weight, values in zip(arena.weights, packed, strict=True):
                device.write(address + arena.places[weight.key].offset, values)
        yield address


@contextmanager
def shared_memory(device: Device, programs: Sequence[Program]) -> Iterator[tuple[int, int]]:
    """One activation arena and one workspace, each as large as the largest need."""
    with (
        device.memory(max(program.activation_bytes for program in programs)) as activations,
        device.memory(max(program.workspace_bytes for program in programs)) as workspace,
    ):
        yield activations, workspace


@contextmanager
def recorded(device: Device, program: Program, arenas: Arenas) -> Iterator[LoadedProgram]:
    calls = []
    for step in program.steps:
        addresses = {
            role: getattr(arenas, place.arena) + place.offset for role, place in step.buffers.items()
        }
        calls.append(device.bind(step.problem, step.choice, addresses | {"workspace": arenas.workspace}))
    with closing(device.record(calls)) as recording:
        yield LoadedProgram(device, program, arenas.activations, calls, recording)
