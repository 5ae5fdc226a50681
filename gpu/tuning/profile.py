"""The profile of a program: each step's time."""

from contextlib import closing
from statistics import median

from gpu.kernels.precision import Precision
from gpu.plan.store.keys import program_key
from gpu.plan.store.records import PROFILES, PlanStore
from gpu.runtime.loaded_program import LoadedProgram

_CHAIN = 8
_REPEATS = 3


def profile(loaded: LoadedProgram, precision: Precision, store: PlanStore | None) -> tuple[float, ...]:
    """Each step's microseconds when it follows itself, as the tuner times it, and on the data that the steps
    before it give. Empty if a frozen store lacks them."""
    stream, key = loaded.context.stream, program_key(PROFILES, loaded.program, precision)
    if store and ((stored := store.peek(key)) or store.frozen):
        return stored or ()
    times = []
    with loaded.context.device.lock:
        loaded.write_random_inputs()
        for step, call in zip(loaded.program.steps, loaded.calls, strict=True):
            if not step.is_captured:
                call()
                times.append(0.0)
                continue
            with closing(stream.capture([call] * _CHAIN)) as chain:
                times.append(round(median(stream.time(chain.replay, _REPEATS, warm_ups=1)) / _CHAIN, 2))
    if store:
        store.save(key, tuple(times))
    return tuple(times)
