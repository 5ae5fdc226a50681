"""Timing programs, in rounds that alternate with the peer's."""

import importlib.util
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

from gpu.bench.floor import floor_us
from gpu.bench.listing import list_model
from gpu.bench.peer import Peer, PeerCase, rebuild
from gpu.errors import UserError
from gpu.graph.ir import InputShapes
from gpu.graph.probe import distance
from gpu.graph.tensors import Array
from gpu.load.session import Session
from gpu.plan.l2.hysteresis import REPIN_BATCHES
from gpu.progress import Progress
from gpu.runtime.loaded_program import LoadedProgram, noise

ROUNDS = 7
REPEATS = 30


@dataclass(frozen=True)
class Measurement:
    """One program's times. `peer_difference` is the relative L2 distance of the outputs that differ most."""

    batch: int
    shape: str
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


def measure(session: Session, name: str, against_torch: bool, progress: Progress) -> list[Measurement]:
    """Times each of a model's programs, which must keep their inputs."""
    request, model = session.instances[name].request, session.instances[name]
    inputs = {
        shapes: {name: noise(port.dims, port.dtype) for name, port in loaded.program.inputs.items()}
        for shapes, loaded in model.programs.items()
    }
    with ExitStack() as stack:
        peers: dict[InputShapes, Peer] = {}
        for shapes in model.programs if against_torch else ():
            build = partial(rebuild, list_model(request.network, shapes))
            case = PeerCase(build, list(inputs[shapes].values()), request.precision, session.device.name)
            peers[shapes] = stack.enter_context(closing(Peer(case)))
        for done, peer in enumerate(peers.values()):
            progress("Compiling the peer", done, len(peers))
            peer.wait_until_compiled()
            progress("Compiling the peer", done + 1, len(peers))
        results = []
        for shapes, program in model.programs.items():
            # As after a long run of such batches.
            for _ in range(REPIN_BATCHES):
                session.l2.before(model, program)
            results.append(measure_program(program, inputs[shapes], peers.get(shapes)))
            progress("Timing", len(results), len(model.programs))
        return results


def measure_program(loaded: LoadedProgram, inputs: Mapping[str, Array], peer: Peer | None) -> Measurement:
    """Times one program, and the peer if there is one, which must have compiled."""
    outputs = loaded.infer(inputs)
    difference = max(map(distance, outputs.values(), peer.capture())) if peer else None
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(ROUNDS):
        ours += loaded.context.stream.time(loaded.graph.replay, REPEATS)
        theirs += peer.time(REPEATS) if peer else []
    program = loaded.program
    return Measurement(
        program.batch,
        program.shape,
        len(program.steps),
        median(ours),
        floor_us(program),
        median(theirs) if peer else None,
        difference,
    )
