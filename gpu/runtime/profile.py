"""Where a program's time goes."""

from contextlib import closing
from statistics import median

from gpu.plan import subjects
from gpu.plan.store import PROFILES, PlanStore
from gpu.runtime.loaded import LoadedProgram

_CHAIN = 8
_REPEATS = 3


def profile(loaded: LoadedProgram, store: PlanStore | None) -> tuple[float, ...]:
    """Each step's microseconds when it follows itself, as the tuner times it, and on the data that the steps
    before it give. Empty if a frozen store lacks them."""
    device, subject = loaded.device, subjects.of_program(loaded.program)
    if store and ((stored := store.peek(PROFILES, subject)) or store.frozen):
        return stored or ()
    times = []
    with device.turn:
        loaded.write_random_inputs()
        for step, call in zip(loaded.program.steps, loaded.calls, strict=True):
            if step.choice.provider == "host":
                call()
                times.append(0.0)
                continue
            with closing(device.record([call] * _CHAIN)) as chain:
                times.append(round(median(device.time(chain.replay, _REPEATS, warm_ups=1)) / _CHAIN, 2))
    if store:
        store.save(PROFILES, subject, tuple(times))
    return tuple(times)
