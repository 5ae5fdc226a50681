"""L2 trials: putting a scheme into effect, and timing programs under several."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median

from gpu.device.streams import Call, CapturedGraph
from gpu.plan.l2 import verdict
from gpu.plan.l2.policy import CACHES, L2Facts, L2Scheme, L2Share, L2Trial, L2Window
from gpu.progress import silent
from gpu.runtime.context import ExecutionContext
from gpu.runtime.finite import read_only_scan
from gpu.runtime.loaded_program import LoadedProgram
from gpu.runtime.model import ModelInstance

_MAX_ROUNDS = 100
_MAX_REPEATS = 5
_TIMED_US = 1000
_HEAD_START_SWEEPS = 3


def set_window(loaded: LoadedProgram, weights: int, share: L2Share) -> None:
    if share.activation_bytes:
        loaded.graph.set_window(loaded.context.activations, L2Window(share.activation_bytes, 1.0))
    else:
        loaded.graph.set_window(weights, share.weights)


@contextmanager
def primer(context: ExecutionContext, weights: int, window: L2Window) -> Iterator[CapturedGraph]:
    """Gives a graph that reads the weights with plain loads under the window. cuDNN's kernels ignore a
    window, but lines that persist already stay so."""
    launch = read_only_scan(window.nbytes)
    context.device.require([launch.kernel], silent)
    call = context.stream.bind_launch(launch, {"values": weights, "found": context.workspace_address})
    with closing(context.stream.capture([call])) as graph:
        graph.set_window(weights, window)
        graph.use_window(True)
        yield graph


class L2Timer:
    """Times programs under schemes, leaving the device unpinned after each. Close it to free its memory."""

    def __init__(self, context: ExecutionContext, facts: L2Facts) -> None:
        self._context, self._stream, self._facts = context, context.stream, facts
        self._stack = ExitStack()
        self._primers: dict[tuple[int, L2Window], CapturedGraph] = {}
        nbytes = 2 * facts.cache_bytes
        self.sweep = partial(
            context.stream.fill, self._stack.enter_context(context.device.memory(nbytes)), 1, nbytes
        )

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def under(
        self, scheme: L2Scheme | None, weights: Mapping[str, int], programs: Mapping[str, LoadedProgram]
    ) -> Iterator[None]:
        """Holds the device's lock with a scheme in force. `weights` has each model's address.

        Two copies of one graph differ by up to 2%, according to where the driver puts them. So with no
        scheme too the graphs are copied anew, into the same place.
        """
        device, shares = self._context.device, scheme.shares if scheme else ()
        with device.lock:
            primers = [self._primer(weights[s.model], s.weights) for s in shares if s.weights.nbytes]
            try:
                device.resize_set_aside(
                    scheme.set_aside_bytes if scheme else self._facts.default_set_aside_bytes
                )
                for name, loaded in programs.items():
                    set_window(loaded, weights[name], scheme.share(name) if scheme else L2Share(name))
                    loaded.graph.use_window(True)
                for graph in primers:
                    graph.replay()
                yield
            finally:
                for loaded in programs.values():
                    loaded.graph.set_window(0, None)
                device.resize_set_aside(self._facts.default_set_aside_bytes)

    def warm_and_swept_us(self, replay: Call, send_inputs: Call, repeats: int) -> tuple[float, float]:
        """A replay's time with a warm cache, and after a sweep.

        As in serving, the inputs arrive after whatever swept the cache. The swept time includes the
        handover from the copy engine, which the sweep slows and pinning can speed up again.
        """

        def sweep_and_send() -> None:
            self.sweep()
            send_inputs()

        def send_and_fill() -> None:
            # With a warm cache that handover only adds noise, of more than the loss that is looked for.
            send_inputs()
            self._stream.fill(self._context.workspace_address, 0, 4)

        def median_us(before: Call, warm_ups: int) -> float:
            # These keep the GPU busy while the host queues replays that are shorter than their own launch.
            for _ in range(_HEAD_START_SWEEPS * min(repeats, _MAX_REPEATS)):
                self.sweep()
            return median(self._stream.time(replay, repeats, before, warm_ups))

        swept_us = median_us(sweep_and_send, 1)
        return median_us(send_and_fill, repeats), swept_us

    def _primer(self, address: int, window: L2Window) -> CapturedGraph:
        if (address, window) not in self._primers:
            made = self._stack.enter_context(primer(self._context, address, window))
            self._primers[address, window] = made
        return self._primers[address, window]


def repeats_for(loaded: LoadedProgram, send_inputs: Call) -> int:
    [once_us] = loaded.context.stream.time(loaded.graph.replay, 1, send_inputs, warm_ups=1)
    return max(1, min(_MAX_REPEATS, round(_TIMED_US / once_us)))


def measure_schemes(
    timer: L2Timer,
    instances: Mapping[str, ModelInstance],
    schemes: Sequence[L2Scheme],
    min_rounds: int,
    seconds: float,
    report: Callable[[int, int], None],
) -> dict[L2Scheme, tuple[L2Trial, ...]]:
    """Times every scheme at every bucket. Each bucket gets the same time, so the small ones, whose effects
    are the smallest, get the most rounds. A round takes the schemes, and no scheme, in a random order."""
    cases = [(name, loaded) for name, instance in instances.items() for loaded in instance.buckets]
    weights = {name: instance.model.weights for name, instance in instances.items()}
    trials: dict[L2Scheme, tuple[L2Trial, ...]] = dict.fromkeys(schemes, ())
    arms, order = [None, *schemes], random.Random(0)
    for done, (name, loaded) in enumerate(cases):
        report(done, len(cases))
        times: dict[L2Scheme | None, list[tuple[float, float]]] = {arm: [] for arm in arms}
        with loaded.random_inputs() as send_inputs:
            repeats, deadline = repeats_for(loaded, send_inputs), time.monotonic() + seconds / len(cases)
            while len(times[None]) < (_MAX_ROUNDS if time.monotonic() < deadline else min_rounds):
                for arm in order.sample(arms, len(arms)):
                    with timer.under(arm, weights, {name: loaded}):
                        times[arm].append(timer.warm_and_swept_us(loaded.graph.replay, send_inputs, repeats))
        for scheme in schemes:
            for index, cache in enumerate(CACHES):
                off, on = ([pair[index] for pair in times[arm]] for arm in (None, scheme))
                trials[scheme] += (verdict.trial(name, loaded.program.batch, cache, off, on),)
    return trials
