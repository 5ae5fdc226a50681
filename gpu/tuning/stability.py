"""The repeatability check: replaying a program until a race would show, as some do once in hundreds."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from gpu.device.streams import Call
from gpu.kernels.reference import OUTPUTS
from gpu.plan.program import Step
from gpu.progress import silent
from gpu.runtime.loaded_program import LoadedProgram
from gpu.tuning.harness import bit_comparison

_REPLAYS_PER_LOCK = 100


def is_stable(loaded: LoadedProgram, replays: int) -> bool:
    ports = loaded.program.outputs.values()
    outputs = [(loaded.address(port.place), port.place.nbytes) for port in ports if port.place]
    return _same_bits(loaded, loaded.graph.replay, outputs, replays)


def first_unstable_step(loaded: LoadedProgram, replays: int) -> Step | None:
    """The first step whose output changes. Ever longer prefixes run, as a race may need the step before."""
    for count, step in enumerate(loaded.program.steps, 1):
        places = [step.buffers[role] for role in OUTPUTS if role in step.buffers]
        outputs = [(loaded.address(place), place.nbytes) for place in places]
        with closing(loaded.context.stream.capture(loaded.calls[:count])) as prefix:
            if not _same_bits(loaded, prefix.replay, outputs, replays):
                return step
    return None


def _same_bits(loaded: LoadedProgram, replay: Call, outputs: Sequence[tuple[int, int]], replays: int) -> bool:
    """Whether every replay gives the same `outputs`, which are addresses and sizes. The comparisons run on
    the device, so the GPU never rests."""
    device, stream = loaded.context.device, loaded.context.stream
    launches = [bit_comparison(nbytes) for _, nbytes in outputs]
    device.require({launch.kernel for launch in launches}, silent)
    with ExitStack() as stack:
        send_inputs, differs = (
            stack.enter_context(loaded.random_inputs()),
            stack.enter_context(device.memory(4)),
        )
        calls = [send_inputs, replay]
        with device.lock:
            stream.fill(differs, 0, 4)
            send_inputs()
            replay()
            for launch, (address, nbytes) in zip(launches, outputs, strict=True):
                first = stack.enter_context(device.memory(nbytes))
                stream.copy([(first, address, nbytes)])
                calls.append(
                    stream.bind_launch(launch, {"actual": address, "expected": first, "differs": differs})
                )
        for done in range(0, replays, _REPLAYS_PER_LOCK):
            with device.lock:
                for call in calls * min(_REPLAYS_PER_LOCK, replays - done):
                    call()
        with device.lock:
            stream.read(differs, result := np.zeros(1, np.int32))
            stream.synchronize()
    return not result[0]
