"""Carrying out the L2 policy: the set-aside, the windows, and the trials that `auto` decides by."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Literal

from gpu.errors import DeviceError
from gpu.plan import l2
from gpu.plan.l2 import L2Facts, L2Mode, L2Policy, L2Trial, L2Window
from gpu.progress import Progress
from gpu.runtime.device import Device
from gpu.runtime.loaded import LoadedModel

_ROUNDS = 7
_REPEATS = 9
_Times = dict[tuple[str, int, Literal["warm", "swept"]], list[float]]


@contextmanager
def pinning(
    device: Device,
    models: Mapping[str, LoadedModel],
    mode: L2Mode,
    budget_bytes: int | None,
    trials: tuple[L2Trial, ...],
    progress: Progress,
) -> Iterator[L2Policy]:
    """`auto` decides by the `trials`, or measures if there are none.

    On exit the lines are released, and the limit is the context's default again.
    """
    facts = device.l2
    if facts is None:
        yield l2.policy_without_gpu(mode)
        return

    def read_back(policy: L2Policy) -> L2Policy:
        return replace(
            policy, set_aside_bytes=device.set_aside_bytes(), max_set_aside_bytes=facts.max_set_aside_bytes
        )

    if obstacle := l2.obstacle(mode, facts):
        yield read_back(L2Policy(mode, *obstacle))
        return
    requested = l2.request_bytes(facts, sum(model.weight_bytes for model in models.values()), budget_bytes)
    pinner = _Pinner(device, facts, models, requested)
    try:
        if refusal := pinner.pin():
            policy = L2Policy(mode, "not_granted", refusal, requested)
        elif mode == "on":
            policy = L2Policy(mode, "forced", "--l2-pinning is on", requested)
        else:
            trials = trials or pinner.measure(progress)
            policy = L2Policy(mode, *l2.verdict(trials), requested, trials=trials)
        if not policy.active:
            with suppress(DeviceError):
                pinner.unpin()
        yield read_back(policy)
    finally:
        with suppress(DeviceError):
            device.resize_set_aside(facts.default_set_aside_bytes)


@dataclass(frozen=True)
class _Pinner:
    device: Device
    facts: L2Facts
    models: Mapping[str, LoadedModel]
    requested_bytes: int

    def pin(self) -> str | None:
        """Returns why it could not."""
        try:
            granted = self.device.resize_set_aside(self.requested_bytes)
        except DeviceError as error:
            return f"the driver refused to set {self.requested_bytes} bytes aside: {error}"
        if not granted:
            return f"a request for {self.requested_bytes} bytes set nothing aside"
        windows = l2.windows(self.facts, [model.weight_bytes for model in self.models.values()], granted)
        for model, window in zip(self.models.values(), windows, strict=True):
            model.set_window(window)
        return None

    def unpin(self) -> None:
        for model in self.models.values():
            model.set_window(L2Window())
        self.device.resize_set_aside(self.facts.default_set_aside_bytes)

    def measure(self, progress: Progress) -> tuple[L2Trial, ...]:
        """Off and on alternate, so that a drifting clock favours neither. It ends pinned."""
        off: _Times = defaultdict(list)
        on: _Times = defaultdict(list)
        sweep_bytes = 2 * self.facts.cache_bytes
        with self.device.memory(sweep_bytes) as swept:
            for done in range(1, _ROUNDS + 1):
                for switch, times in ((self.unpin, off), (self.pin, on)):
                    switch()
                    self._time_round(times, partial(self.device.fill, swept, 1, sweep_bytes))
                progress("Measuring L2 pinning", done, _ROUNDS)
        return tuple(L2Trial(*case, tuple(off[case]), tuple(on[case])) for case in off)

    def _time_round(self, times: _Times, sweep: partial[None]) -> None:
        """Of a model with several heights and widths, the first stands for all."""
        for name, model in self.models.items():
            for batch in dict.fromkeys(loaded.program.batch for loaded in model.programs.values()):
                program = next(loaded for loaded in model.programs.values() if loaded.program.batch == batch)
                program.write_random_inputs()
                replay = program.recording.replay
                times[name, batch, "warm"].append(median(self.device.time(replay, _REPEATS)))
                times[name, batch, "swept"].append(median(self.device.time(replay, _REPEATS, sweep)))
