"""The L2 manager, which applies a pinning policy to the device and follows the batches that come."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from weakref import WeakSet

from gpu.device.streams import CapturedGraph
from gpu.errors import DeviceError
from gpu.load.l2_pinning.decision import Instances, L2Decider
from gpu.plan.budget import whole_pages
from gpu.plan.l2.hysteresis import PinningHysteresis
from gpu.plan.l2.policy import L2Policy, L2Window, obstacle, policy_without_gpu
from gpu.progress import Progress
from gpu.runtime.context import ExecutionContext
from gpu.runtime.loaded_program import LoadedProgram
from gpu.runtime.model import LoadedModel, ModelInstance
from gpu.tuning.l2_trials import primer, set_window

# Another process can evict persisting lines, and those that only priming marks would not come back.
_PRIMED_SECONDS = 1.0


class L2Manager:
    """The one owner of a device's set-aside. Call `before` and `after` around each batch, under the lock."""

    def __init__(self, context: ExecutionContext, decider: L2Decider) -> None:
        self._context, self._device, self._decider = context, context.device, decider
        self._policy = policy_without_gpu(decider.options.l2_mode)
        self._instances: Instances = {}
        # For each model that pins: the activations of the largest program that is not harmed by it.
        self._max_activation_bytes: dict[str, float] = {}
        self._windowed: WeakSet[CapturedGraph] = WeakSet()
        self._primers: list[tuple[LoadedModel, CapturedGraph]] = []
        self._resources = ExitStack()
        self._hysteresis, self._is_pinned, self._primed = PinningHysteresis(), False, 0.0
        self._is_shared = False

    @property
    def policy(self) -> L2Policy:
        policy = replace(self._policy, set_aside_bytes=self._device.set_aside_bytes)
        if not self._has_let_go:
            return policy
        detail = f"another process uses the GPU, where pinning loses; with the GPU to itself, {policy.detail}"
        return replace(policy, reason="shared_gpu", detail=detail, largest_batches={}, windows={})

    @property
    def _has_let_go(self) -> bool:
        return self._is_shared and self._policy.reason == "measured_gain"

    def follow_sharing(self) -> bool:
        """Under `auto`, unpins while another process uses the GPU. Returns whether the policy has changed."""
        if self._policy.reason != "measured_gain" or not self._max_activation_bytes:
            return False
        if (is_shared := self._device.other_processes() > 0) == self._is_shared:
            return False
        with self._device.lock:
            self._is_shared, self._hysteresis = is_shared, PinningHysteresis()
            self._set_pinned(not is_shared)
        return True

    def divide(self, instances: Instances, progress: Progress, may_refuse: bool = False) -> None:
        """Decides how these models share the set-aside, and pins them so."""
        self._unpin_all()
        if facts := self._device.l2:
            with _held(self._candidates(instances)) as held:
                policy = self._decider.decide(facts, held, progress, may_refuse)
                sizes = replace(
                    policy, max_set_aside_bytes=facts.max_set_aside_bytes, cache_bytes=facts.cache_bytes
                )
                self._install(sizes, held)

    @contextmanager
    def paused(self) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """Unpins everything until `divide` is called. After an exception, the old policy is back.

        It gives a context manager that brings the old policy back for a while, as during a wait.
        """
        policy, instances = self._policy, self._instances

        @contextmanager
        def resumed() -> Iterator[None]:
            self._install(policy, instances)
            try:
                yield
            finally:
                self._unpin_all()

        self._unpin_all()
        try:
            yield resumed
        except BaseException:
            with suppress(DeviceError):
                self._install(policy, instances)
            raise

    def before(self, instance: ModelInstance, loaded: LoadedProgram) -> None:
        """Pins or unpins for a batch of this program."""
        if not self._max_activation_bytes:
            return
        is_current = self._instances.get(name := instance.request.name) is instance
        if is_current:
            is_harmed = loaded.program.activation_bytes > self._max_activation_bytes[name]
        else:
            # It has been replaced, or it is a paged model that the scheme does not cover.
            is_harmed = name in self._instances or self._policy.mode != "on"
        self._set_pinned(self._hysteresis.should_pin(is_harmed))
        if self._is_pinned and is_current and loaded.graph not in self._windowed:
            self._put_window(name, loaded)
        loaded.graph.use_window(self._is_pinned)

    def after(self) -> None:
        """Primes the pinned weights again, if that is due."""
        if self._is_pinned and time.monotonic() > self._primed + _PRIMED_SECONDS:
            self._prime()

    def close(self) -> None:
        with suppress(DeviceError):
            self._unpin_all()

    def _candidates(self, instances: Instances) -> Instances:
        """The models that a scheme may cover. They are resident while it is measured, so if not all weights
        fit they are those of highest priority, in half of the room. The other half goes on serving."""
        if obstacle(self._decider.options.l2_mode, self._device.l2):
            return {}
        if (memory := self._context.reservations.footprint()).resident_bytes == memory.paged_bytes:
            return instances
        chosen, room_bytes = dict[str, ModelInstance](), memory.resident_bytes // 2
        for name in sorted(instances, key=lambda name: (-instances[name].request.l2_priority, name)):
            room_bytes -= whole_pages(instances[name].model.planned.arena.nbytes)
            if room_bytes < 0 and chosen:
                break
            chosen[name] = instances[name]
        return chosen

    def _install(self, policy: L2Policy, instances: Instances) -> None:
        with self._device.lock:
            self._policy, self._instances, windows = policy, instances, {}
            if not policy.active:
                return
            for name, instance in instances.items():
                self._max_activation_bytes[name] = _max_activation_bytes(policy, name, instance)
                with instance.model.if_resident(self._context.stream) as is_resident:
                    if is_resident:
                        self._prepare(name, instance)
                windows[name] = instance.window() if policy.largest_batches[name] else L2Window()
            self._policy, self._hysteresis = replace(policy, windows=windows), PinningHysteresis()
            self._set_pinned(True)

    def _prepare(self, name: str, instance: ModelInstance) -> None:
        """Makes a model's primer, and the windowed graphs of the programs that run pinned."""
        if (share := self._policy.share(name)).weights.nbytes:
            made = primer(self._context, instance.model.weights, share.weights)
            self._primers.append((instance.model, self._resources.enter_context(made)))
        for programs in (instance.programs, *instance.copies):
            for loaded in programs.values():
                if loaded.program.activation_bytes <= self._max_activation_bytes[name]:
                    self._put_window(name, loaded)

    def _unpin_all(self) -> None:
        """Drops the windows, resets the persisting lines, and restores the default set-aside."""
        with self._device.lock:
            self._instances, self._max_activation_bytes, self._primers = {}, {}, []
            for graph in self._windowed:
                graph.set_window(0, None)
            self._windowed.clear()
            self._resources.close()
            self._set_pinned(False)

    def _put_window(self, name: str, loaded: LoadedProgram) -> None:
        set_window(loaded, self._instances[name].model.weights, self._policy.share(name))
        loaded.graph.use_window(True)
        self._windowed.add(loaded.graph)

    def _set_pinned(self, is_pinned: bool) -> None:
        is_pinned = is_pinned and not self._has_let_go
        if is_pinned != self._is_pinned and (facts := self._device.l2):
            self._device.resize_set_aside(
                self._policy.requested_bytes if is_pinned else facts.default_set_aside_bytes
            )
            self._is_pinned = is_pinned
            if is_pinned:
                self._prime()

    def _prime(self) -> None:
        for model, graph in self._primers:
            with model.if_resident(self._context.stream) as is_resident:
                if is_resident:
                    graph.replay()
        self._primed = time.monotonic()


@contextmanager
def _held(instances: Instances) -> Iterator[Instances]:
    """Pages the models in, and gives those that are then resident, by name. Waiting for one while holding
    another could last for ever."""
    for instance in instances.values():
        with instance.model.resident():
            pass
    with ExitStack() as stack:
        yield {
            name: instance
            for name, instance in sorted(instances.items())
            if stack.enter_context(instance.model.if_resident())
        }


def _max_activation_bytes(policy: L2Policy, name: str, instance: ModelInstance) -> float:
    """The largest activations that run pinned. Their size is what makes pinning lose, so it also decides
    for the shapes that were not timed."""
    if policy.mode == "on":
        return math.inf
    pinned = (each.program for each in instance.buckets if each.program.batch <= policy.largest_batches[name])
    return max((program.activation_bytes for program in pinned), default=-1)
