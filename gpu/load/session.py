"""The session: the models on one device, which share its execution contexts and its L2."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

from gpu.device.interface import Device
from gpu.errors import UserError
from gpu.load.l2_pinning.decision import L2Decider
from gpu.load.l2_pinning.manager import L2Manager
from gpu.load.loader import ModelLoader
from gpu.load.memory_limit import requirements_of
from gpu.load.options import Options, open_store
from gpu.plan.budget import Footprint
from gpu.plan.planner import ModelRequest
from gpu.plan.program import ModelPlan, Program
from gpu.progress import Progress, silent
from gpu.providers.limits import Limits
from gpu.runtime.context import ExecutionContext, open_context
from gpu.runtime.model import ModelInstance
from gpu.runtime.paging import open_pager
from gpu.runtime.reservations import Reservations

log = logging.getLogger(__name__)


class Session:
    """Adds models to a device and removes them. One thread at a time may do so, while another runs the rest.

    `instances` has each model by name. One that is being replaced runs on, but has lost its name.
    """

    def __init__(self, contexts: Sequence[ExecutionContext], options: Options) -> None:
        self.contexts, self.context, self._options = contexts, (context := contexts[0]), options
        self.device = context.device
        self._store = open_store(self.device, options)
        self.l2 = L2Manager(context, L2Decider(context, options, self._store))
        self.instances: dict[str, ModelInstance] = {}
        self._replaced: list[ModelInstance] = []

    @property
    def memory(self) -> Footprint:
        return self.context.reservations.footprint()

    def plan(self, name: str) -> ModelPlan:
        model = self.instances[name].model
        plan = model.planned.describe(self.device.name, self.l2.policy, self.memory)
        return replace(plan, planner=self._options.planner, checks=model.checks, profiles=model.profiles)

    def add(
        self,
        requests: Sequence[ModelRequest],
        progress: Progress,
        replacing: Collection[ModelInstance] = (),
        may_refuse: bool = True,
    ) -> list[ModelInstance]:
        """Loads all the models or none, and divides the L2 anew.

        Those that they replace lose their share of the L2, and run until they are removed. A frozen store
        that lacks the L2 trials is an error only if the session `may_refuse`.
        """
        options = self._options
        staying = {name: instance for name, instance in self.instances.items() if instance not in replacing}
        others = requirements_of(instance.model.planned for instance in staying.values())
        with self.l2.paused() as resumed, ExitStack() as undo:
            with self._store.tuning(options.tune_seconds, resumed) if self._store else nullcontext() as store:
                added = ModelLoader(self.contexts, options, store, others, progress).load(requests)
            for instance in added:
                undo.callback(instance.close)
            after = staying | {instance.request.name: instance for instance in added}
            self.l2.divide(after, progress, may_refuse)
            undo.pop_all()
        self.instances = after
        self._replaced += replacing
        _report_unused_denials(
            options.deny, [p for instance in added for p in instance.model.planned.programs]
        )
        for name in (request.name for request in requests if self.plan(request.name).tuning_outdated):
            log.warning(
                "%s was tuned with other kernels or libraries. It keeps the kernels that still pass their "
                "check, and may be slower; run `convserve tune` again, and copy its store here.",
                name,
            )
        return added

    def remove(self, instances: Collection[ModelInstance], progress: Progress) -> None:
        """Unloads models, none of which may be running, and divides the L2 among the others."""
        staying = {name: instance for name, instance in self.instances.items() if instance not in instances}
        if len(staying) < len(self.instances):
            self.l2.divide({}, progress)
        self._replaced = [instance for instance in self._replaced if instance not in instances]
        for instance in instances:
            with self.device.lock:
                instance.close()
        if len(staying) < len(self.instances):
            self.instances = staying
            self.l2.divide(staying, progress)

    def close(self) -> None:
        self.l2.close()
        for instance in (*self.instances.values(), *self._replaced):
            instance.close()


@contextmanager
def open_empty_session(
    device: Device, options: Options, streams: int = 1, pages_weights: bool = False
) -> Iterator[Session]:
    """Opens a session with a context for each stream. Raises UserError if the device cannot page."""
    if pages_weights and device.l2 and not device.l2.has_virtual_memory:
        raise UserError(f"--page-weights needs CUDA's virtual memory calls, which {device.description} lacks")
    with ExitStack() as stack:
        pager = stack.enter_context(open_pager(device)) if pages_weights else None
        reservations = Reservations(options.memory_limit, pager)
        contexts = [
            stack.enter_context(open_context(device, reservations, index)) for index in range(streams)
        ]
        yield stack.enter_context(closing(Session(contexts, options)))


@contextmanager
def open_session(
    device: Device, requests: Sequence[ModelRequest], options: Options, progress: Progress = silent
) -> Iterator[Session]:
    """Opens a session with these models, and with the streams and the paging that they ask for."""
    streams = max((request.streams for request in requests), default=1)
    with open_empty_session(
        device, options, streams, any(each.pages_weights for each in requests)
    ) as session:
        session.add(requests, progress)
        yield session


def _report_unused_denials(patterns: Sequence[str], programs: Sequence[Program]) -> None:
    names = {each.algorithm for program in programs for step in program.steps for each in step.ranking}
    for pattern in patterns if programs else ():
        if not any(map(Limits(deny=(pattern,)).rejection, names)):
            log.info("--deny %s matches no candidate of the steps that were planned.", pattern)
