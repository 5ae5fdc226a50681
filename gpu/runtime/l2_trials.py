"""Putting a scheme into effect, and timing programs under several in turn."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median

from gpu.plan import l2_verdict
from gpu.plan.l2 import CACHES, L2Facts, L2Trial, L2Window, Scheme, Share
from gpu.plan.l2_schemes import Tenant
from gpu.progress import silent
from gpu.runtime.device import Call, Device, Recording
from gpu.runtime.finite import reading
from gpu.runtime.loaded import LoadedModel, LoadedProgram

_MOST_ROUNDS = 100
_MOST_REPEATS = 5
_TIMED_US = 1000
_HEAD_START_SWEEPS = 3


@dataclass(frozen=True)
class Occupant:
    tenant: Tenant
    model: LoadedModel

    @property
    def buckets(self) -> list[LoadedProgram]:
        """Of a model with several heights and widths, the first stands for all."""
        found: dict[int, LoadedProgram] = {}
        for loaded in self.model.programs.values():
            found.setdefault(loaded.program.batch, loaded)
        return list(found.values())


def set_window(loaded: LoadedProgram, weights: int, share: Share) -> None:
    if share.activation_bytes:
        loaded.recording.set_window(loaded.activations, L2Window(share.activation_bytes, 1.0))
    else:
        loaded.recording.set_window(weights, share.weights)


@contextmanager
def primer(device: Device, weights: int, window: L2Window, workspace: int) -> Iterator[Recording]:
    """Reads the weights with plain loads under the window. cuDNN's kernels ignore a window, but lines that
    persist already stay so."""
    launch = reading(window.nbytes)
    device.require([launch.kernel], silent)
    call = device.bind_launch(launch, {"values": weights, "found": workspace})
    with closing(device.record([call])) as recording:
        recording.set_window(weights, window)
        recording.use_window(True)
        yield recording


class Stopwatch:
    """Each time is taken in one turn, which leaves the device unpinned. Close it to free its memory."""

    def __init__(self, device: Device, facts: L2Facts, workspace: int) -> None:
        self._device, self._facts, self._workspace = device, facts, workspace
        self._stack = ExitStack()
        self._primers: dict[tuple[int, L2Window], Recording] = {}
        nbytes = 2 * facts.cache_bytes
        self.sweep = partial(device.fill, self._stack.enter_context(device.memory(nbytes)), 1, nbytes)

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def under(
        self, scheme: Scheme | None, weights: Mapping[str, int], programs: Mapping[str, LoadedProgram]
    ) -> Iterator[None]:
        """`weights` has each model's address. Two copies of one graph differ by up to 2%, according to where
        the driver puts them. So with no scheme too the graphs are copied anew, into the same place."""
        device, shares = self._device, scheme.shares if scheme else ()
        with device.turn:
            primers = [self._primer(weights[s.model], s.weights) for s in shares if s.weights.nbytes]
            try:
                device.resize_set_aside(
                    scheme.set_aside_bytes if scheme else self._facts.default_set_aside_bytes
                )
                for name, loaded in programs.items():
                    set_window(loaded, weights[name], scheme.share(name) if scheme else Share(name))
                    loaded.recording.use_window(True)
                for recording in primers:
                    recording.replay()
                yield
            finally:
                for loaded in programs.values():
                    loaded.recording.set_window(0, None)
                device.resize_set_aside(self._facts.default_set_aside_bytes)

    def warm_and_swept_us(self, replay: Call, send_inputs: Call, repeats: int) -> tuple[float, float]:
        """As in serving, the inputs arrive after whatever swept the cache. The swept time includes the
        handover from the copy engine, which the sweep slows and pinning can speed up again."""

        def sweep_and_send() -> None:
            self.sweep()
            send_inputs()

        def send_and_settle() -> None:
            # With a warm cache that handover only adds noise, of more than the loss that is looked for.
            send_inputs()
            self._device.fill(self._workspace, 0, 4)

        swept = self._device.time(replay, repeats, sweep_and_send, warm_ups=1)
        # These keep the GPU busy while the host queues replays that are shorter than their own launch.
        for _ in range(_HEAD_START_SWEEPS):
            self.sweep()
        return median(self._device.time(replay, repeats, send_and_settle, warm_ups=repeats)), median(swept)

    def _primer(self, address: int, window: L2Window) -> Recording:
        if (address, window) not in self._primers:
            made = self._stack.enter_context(primer(self._device, address, window, self._workspace))
            self._primers[address, window] = made
        return self._primers[address, window]


def repeats_for(loaded: LoadedProgram, send_inputs: Call) -> int:
    [once_us] = loaded.device.time(loaded.recording.replay, 1, send_inputs, warm_ups=1)
    return max(1, min(_MOST_REPEATS, round(_TIMED_US / once_us)))


def measure(
    watch: Stopwatch,
    occupants: Mapping[str, Occupant],
    schemes: Sequence[Scheme],
    fewest_rounds: int,
    seconds: float,
    report: Callable[[int, int], None],
) -> dict[Scheme, tuple[L2Trial, ...]]:
    """Every scheme at every bucket. Each bucket gets the same time, so the small ones, whose effects are the
    smallest, get the most rounds. A round takes the schemes, and no scheme, in a random order."""
    cases = [(name, loaded) for name, occupant in occupants.items() for loaded in occupant.buckets]
    weights = {name: occupant.model.weights for name, occupant in occupants.items()}
    trials: dict[Scheme, tuple[L2Trial, ...]] = dict.fromkeys(schemes, ())
    arms, order = [None, *schemes], random.Random(0)
    for done, (name, loaded) in enumerate(cases):
        report(done, len(cases))
        times: dict[Scheme | None, list[tuple[float, float]]] = {arm: [] for arm in arms}
        with loaded.random_inputs() as send_inputs:
            repeats, deadline = repeats_for(loaded, send_inputs), time.monotonic() + seconds / len(cases)
            while len(times[None]) < (_MOST_ROUNDS if time.monotonic() < deadline else fewest_rounds):
                for arm in order.sample(arms, len(arms)):
                    with watch.under(arm, weights, {name: loaded}):
                        times[arm].append(
                            watch.warm_and_swept_us(loaded.recording.replay, send_inputs, repeats)
                        )
        for scheme in schemes:
            for index, cache in enumerate(CACHES):
                off, on = ([pair[index] for pair in times[arm]] for arm in (None, scheme))
                trials[scheme] += (l2_verdict.trial(name, loaded.program.batch, cache, off, on),)
    return trials
