"""Replaying a program until a race would show. Some do so once in hundreds of launches."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from gpu.kernels.reference import OUTPUTS
from gpu.plan.program import Step
from gpu.progress import silent
from gpu.runtime.device import Call
from gpu.runtime.loaded import LoadedProgram
from gpu.runtime.testbed import bit_comparison

_REPLAYS_A_TURN = 100


def is_stable(loaded: LoadedProgram, replays: int) -> bool:
    ports = loaded.program.outputs.values()
    outputs = [(loaded.activations + port.place.offset, port.place.nbytes) for port in ports if port.place]
    return _same_bits(loaded, loaded.recording.replay, outputs, replays)


def first_unstable_step(loaded: LoadedProgram, replays: int) -> Step | None:
    """Replays ever longer beginnings of the program, since a race may need the step before it."""
    for count, step in enumerate(loaded.program.steps, 1):
        places = [step.buffers[role] for role in OUTPUTS if role in step.buffers]
        outputs = [(loaded.activations + place.offset, place.nbytes) for place in places]
        with closing(loaded.device.record(loaded.calls[:count])) as beginning:
            if not _same_bits(loaded, beginning.replay, outputs, replays):
                return step
    return None


def _same_bits(loaded: LoadedProgram, replay: Call, outputs: Sequence[tuple[int, int]], replays: int) -> bool:
    """Outputs are addresses and sizes. Comparisons are queued like replays, so the GPU never rests."""
    device = loaded.device
    launches = [bit_comparison(nbytes) for _, nbytes in outputs]
    device.require({launch.kernel for launch in launches}, silent)
    with ExitStack() as stack:
        send_inputs, differs = (
            stack.enter_context(loaded.random_inputs()),
            stack.enter_context(device.memory(4)),
        )
        calls = [send_inputs, replay]
        with device.turn:
            device.fill(differs, 0, 4)
            send_inputs()
            replay()
            for launch, (address, nbytes) in zip(launches, outputs, strict=True):
                device.copy(first := stack.enter_context(device.memory(nbytes)), address, nbytes)
                calls.append(
                    device.bind_launch(launch, {"actual": address, "expected": first, "differs": differs})
                )
        for done in range(0, replays, _REPLAYS_A_TURN):
            with device.turn:
                for call in calls * min(_REPLAYS_A_TURN, replays - done):
                    call()
        device.read(differs, result := np.zeros(1, np.int32))
        device.synchronize()
    return not result[0]
