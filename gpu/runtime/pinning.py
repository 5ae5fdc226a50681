"""The one owner of a context's set-aside. It divides it among the models, and follows their traffic."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from gpu.errors import DeviceError, OutOfMemoryError
from gpu.plan import l2, l2_schemes, l2_verdict, subjects
from gpu.plan.l2 import Finding, L2Facts, L2Policy, L2Window, Scheme
from gpu.plan.l2_traffic import Follower
from gpu.plan.store import L2_FINDINGS, PlanStore
from gpu.progress import Progress
from gpu.runtime.arenas import SharedArenas
from gpu.runtime.device import Recording
from gpu.runtime.l2_trials import Occupant, Stopwatch, measure, primer, set_window
from gpu.runtime.loaded import LoadedModel, LoadedProgram
from gpu.runtime.options import Options

log = logging.getLogger(__name__)

_SEARCH_SECONDS = 1.5
_FINAL_SECONDS = 1.0
_FEWEST_SEARCH_ROUNDS = 2
# Another process can evict persisting lines, and those that only priming marks would not come back.
_PRIMED_SECONDS = 1.0


class L2Owner:
    """Call `before` and `after` around each batch, in its turn."""

    def __init__(self, shared: SharedArenas, options: Options, store: PlanStore | None) -> None:
        self._device, self._workspace = shared.device, shared.workspace.address
        self._options, self._store = options, store
        self._policy = l2.policy_without_gpu(options.l2_mode)
        self._occupants: Mapping[str, Occupant] = {}
        # For each model that pins: the activations of the largest program that is not harmed by it.
        self._most_bytes: dict[str, float] = {}
        self._windowed: WeakSet[Recording] = WeakSet()
        self._primers: list[Recording] = []
        self._resources = ExitStack()
        self._follower, self._held, self._primed = Follower(), False, 0.0

    @property
    def policy(self) -> L2Policy:
        return replace(self._policy, set_aside_bytes=self._device.set_aside_bytes)

    def divide(self, occupants: Mapping[str, Occupant], progress: Progress, may_refuse: bool = False) -> None:
        self._vacate()
        if facts := self._device.l2:
            policy = self._decide(facts, occupants, progress, may_refuse)
            sizes = replace(
                policy, max_set_aside_bytes=facts.max_set_aside_bytes, cache_bytes=facts.cache_bytes
            )
            self._install(sizes, occupants)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is pinned within it until `divide`. After a failure, all is as it was."""
        policy, occupants = self._policy, self._occupants
        self._vacate()
        try:
            yield
        except BaseException:
            with suppress(DeviceError):
                self._install(policy, occupants)
            raise

    def before(self, name: str, model: LoadedModel, loaded: LoadedProgram) -> None:
        if not self._most_bytes:
            return
        is_current = name in self._occupants and self._occupants[name].model is model
        is_harmed = not is_current or loaded.program.activation_bytes > self._most_bytes[name]
        self._hold(self._follower.holds_for(is_harmed))
        if self._held and loaded.recording not in self._windowed:
            self._put_window(name, loaded)
        loaded.recording.use_window(self._held)

    def after(self) -> None:
        if self._held and time.monotonic() > self._primed + _PRIMED_SECONDS:
            self._prime()

    def close(self) -> None:
        with suppress(DeviceError):
            self._vacate()

    def _decide(
        self, facts: L2Facts, occupants: Mapping[str, Occupant], progress: Progress, may_refuse: bool
    ) -> L2Policy:
        mode, budget = self._options.l2_mode, self._options.l2_budget
        if obstacle := l2.obstacle(mode, facts):
            return L2Policy(mode, *obstacle)
        if not (tenants := [occupant.tenant for occupant in occupants.values()]):
            return L2Policy(mode, "no_gain", "no model is on the GPU")
        try:
            step_bytes = self._smallest_grant(facts)
        except DeviceError as error:
            return L2Policy(mode, "not_granted", f"the driver refused to set any of the L2 aside: {error}")
        if not step_bytes or budget == 0:
            return L2Policy(mode, "not_granted", "the request set nothing aside")
        if mode == "on":
            scheme = l2_schemes.forced(facts, tenants, budget, step_bytes)
            return _forced(scheme, occupants, self._findings(facts, occupants, [scheme], progress, False))
        schemes = l2_schemes.candidates(facts, tenants, budget, step_bytes)
        if findings := self._findings(facts, occupants, schemes, progress, may_refuse):
            return l2_verdict.decide(findings, _priorities(occupants))
        return L2Policy(mode, "no_gain", "it was not measured, as the plans are frozen or the GPU is full")

    def _smallest_grant(self, facts: L2Facts) -> int:
        with self._device.turn:
            granted = self._device.resize_set_aside(1)
            self._device.resize_set_aside(facts.default_set_aside_bytes)
        return granted

    def _findings(
        self,
        facts: L2Facts,
        occupants: Mapping[str, Occupant],
        schemes: Sequence[Scheme],
        progress: Progress,
        may_refuse: bool,
    ) -> tuple[Finding, ...]:
        """From the store, or else measured: all schemes briefly, and then the best few thoroughly."""
        programs = [(name, each.program) for name, occupant in occupants.items() for each in occupant.buckets]
        store, options, priorities = self._store, self._options, _priorities(occupants)
        subject = subjects.of_pinning(programs, priorities, options.l2_mode, options.l2_budget)
        stored = store and (store.find if may_refuse else store.peek)(L2_FINDINGS, subject)
        if store and (stored or store.frozen):
            return stored if isinstance(stored, tuple) else ()
        findings: list[Finding] = []
        with suppress(OutOfMemoryError), closing(Stopwatch(self._device, facts, self._workspace)) as watch:
            if schemes[1:]:
                report = partial(progress, "Searching ways to pin")
                found = measure(watch, occupants, schemes, _FEWEST_SEARCH_ROUNDS, _SEARCH_SECONDS, report)
                findings = [Finding(scheme, trials, False) for scheme, trials in found.items()]
                schemes = l2_verdict.finalists(findings, priorities)
            report = partial(progress, "Measuring L2 pinning")
            found = measure(watch, occupants, schemes, l2_verdict.FEWEST_FINAL_ROUNDS, _FINAL_SECONDS, report)
            result = (*findings, *(Finding(scheme, trials, True) for scheme, trials in found.items()))
            if store:
                store.save(L2_FINDINGS, subject, result)
            return result
        return ()

    def _install(self, policy: L2Policy, occupants: Mapping[str, Occupant]) -> None:
        with self._device.turn:
            self._policy, self._occupants, windows = policy, occupants, {}
            if not policy.active:
                return
            for name, occupant in occupants.items():
                self._most_bytes[name] = _most_bytes(policy, name, occupant)
                if (share := policy.share(name)).weights.nbytes:
                    made = primer(self._device, occupant.model.weights, share.weights, self._workspace)
                    self._primers.append(self._resources.enter_context(made))
                for loaded in occupant.model.programs.values():
                    if loaded.program.activation_bytes <= self._most_bytes[name]:
                        self._put_window(name, loaded)
                windows[name] = occupant.model.window() if policy.largest_batches[name] else L2Window()
            self._policy, self._follower = replace(policy, windows=windows), Follower()
            self._hold(True)

    def _vacate(self) -> None:
        """The lines become normal ones, and the limit is the context's default again."""
        with self._device.turn:
            self._occupants, self._most_bytes, self._primers = {}, {}, []
            for recording in self._windowed:
                recording.set_window(0, None)
            self._windowed.clear()
            self._resources.close()
            self._hold(False)

    def _put_window(self, name: str, loaded: LoadedProgram) -> None:
        set_window(loaded, self._occupants[name].model.weights, self._policy.share(name))
        loaded.recording.use_window(True)
        self._windowed.add(loaded.recording)

    def _hold(self, held: bool) -> None:
        if held != self._held and (facts := self._device.l2):
            self._device.resize_set_aside(
                self._policy.requested_bytes if held else facts.default_set_aside_bytes
            )
            self._held = held
            if held:
                self._prime()

    def _prime(self) -> None:
        for recording in self._primers:
            recording.replay()
        self._primed = time.monotonic()


def _forced(scheme: Scheme, occupants: Mapping[str, Occupant], findings: tuple[Finding, ...]) -> L2Policy:
    trials, detail = findings[0].trials if findings else (), "--l2-pinning is on"
    if loss := l2_verdict.worst_loss(trials):
        detail += f", although it is {loss}"
        log.warning("%s. --l2-pinning auto lets go where pinning loses.", detail)
    largest = {name: max(each.program.batch for each in o.buckets) for name, o in occupants.items()}
    return L2Policy("on", "forced", detail, scheme, trials, largest, findings)


def _most_bytes(policy: L2Policy, name: str, occupant: Occupant) -> float:
    """What harms is the size of the activations, which also decides for the shapes that were not timed."""
    if policy.mode == "on":
        return math.inf
    pinned = (each.program for each in occupant.buckets if each.program.batch <= policy.largest_batches[name])
    return max((program.activation_bytes for program in pinned), default=-1)


def _priorities(occupants: Mapping[str, Occupant]) -> dict[str, int]:
    return {name: occupant.tenant.priority for name, occupant in occupants.items()}
