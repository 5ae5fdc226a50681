"""Timing programs, in rounds that alternate with the peer's."""

import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np

from gpu.bench.floor import floor_us
from gpu.bench.peer import Case, Peer, rebuild
from gpu.errors import UserError
from gpu.graph.ir import Array
from gpu.progress import Progress
from gpu.runtime.loaded import LoadedModel, LoadedProgram
from gpu.runtime.planning import ModelRequest

ROUNDS = 7
REPEATS = 30


@dataclass(frozen=True)
class Measurement:
    """`peer_difference` is the relative L2 distance between the two outputs: both ran the same model."""

    batch: int
    steps: int
    device_us: float
    floor_us: float
    peer_us: float | None
    peer_difference: float | None


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(
            "--against torch needs PyTorch with CUDA in this environment: pip install torch==2.11.0"
        )


def measure(
    request: ModelRequest, model: LoadedModel, against_torch: bool, progress: Progress
) -> list[Measurement]:
    inputs = {batch: _random_inputs(program) for batch, program in model.programs.items()}
    with ExitStack() as stack:
        peers: dict[int, Peer] = {}
        for batch, program in model.programs.items() if against_torch else ():
            build = partial(rebuild, request.network.graphs[batch])
            case = Case(build, list(inputs[batch].values()), request.precision, program.device.name)
            peers[batch] = stack.enter_context(closing(Peer(case)))
        for done, peer in enumerate(peers.values()):
            progress("Compiling the peer", done, len(peers))
            peer.wait_until_compiled()
            progress("Compiling the peer", done + 1, len(peers))
        results = []
        for batch, program in model.programs.items():
            results.append(_measure_one(program, inputs[batch], peers.get(batch)))
            progress("Timing", len(results), len(model.programs))
        return results


def _measure_one(loaded: LoadedProgram, inputs: Mapping[str, Array], peer: Peer | None) -> Measurement:
    outputs = list(loaded.infer(inputs).values())
    difference = _relative_distance(outputs, peer.capture()) if peer else None
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(ROUNDS):
        ours += loaded.device.time(loaded.recording.replay, REPEATS)
        theirs += peer.time(REPEATS) if peer else []
    program = loaded.program
    return Measurement(
        program.batch,
        len(program.steps),
        median(ours),
        floor_us(program),
        median(theirs) if peer else None,
        difference,
    )


def _random_inputs(loaded: LoadedProgram) -> dict[str, Array]:
    generator = np.random.default_rng(0)
    ports = loaded.program.inputs.items()
    return {name: generator.standard_normal(port.dims, np.float32).astype(port.dtype) for name, port in ports}


def _relative_distance(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    a, b = (
        np.concatenate([array.ravel() for array in arrays]).astype(np.float64) for arrays in (ours, theirs)
    )
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))
