"""The models on one device. Adding one reads top to bottom: plan, load, check, profile, pin."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass

from gpu.errors import ModelError
from gpu.plan.budget import Footprint, Need, footprint, mebibytes
from gpu.plan.limits import Limits
from gpu.plan.program import ModelPlan, Program
from gpu.progress import Progress, silent
from gpu.runtime.arenas import SharedArenas, shared_arenas
from gpu.runtime.device import Device
from gpu.runtime.l2_trials import Occupant
from gpu.runtime.loaded import LoadedModel
from gpu.runtime.options import Options, open_store
from gpu.runtime.pinning import L2Owner
from gpu.runtime.planning import ModelRequest
from gpu.runtime.profile import profile
from gpu.runtime.settling import Settled, Settler
from gpu.runtime.shapes import ShapeCache

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Resident:
    """A model on the device. While it is being replaced, another has its name."""

    settled: Settled
    cache: ShapeCache
    profiles: Mapping[str, tuple[float, ...]]

    @property
    def name(self) -> str:
        return self.settled.planned.request.name


class Session:
    """Its models share one activation arena, one workspace and the L2, so they run in `device.turn`.

    One thread at a time may add and remove models, while another runs the rest.
    """

    def __init__(self, shared: SharedArenas, options: Options) -> None:
        self.device, self.shared, self._options = shared.device, shared, options
        self._store = open_store(self.device, options)
        self.l2 = L2Owner(shared, options, self._store)
        self.residents: dict[str, Resident] = {}
        self._replaced: list[Resident] = []

    @property
    def memory(self) -> Footprint:
        return self.shared.footprint()

    @property
    def models(self) -> dict[str, LoadedModel]:
        return {name: resident.settled.model for name, resident in self.residents.items()}

    def plan(self, name: str) -> ModelPlan:
        resident = self.residents[name]
        planned = resident.settled.planned
        return ModelPlan(
            name,
            self.device.name,
            planned.request.precision.value,
            self.l2.policy,
            self.memory,
            tuple(program.description for program in planned.programs),
            planned.arena.nbytes,
            self._options.planner,
            planned.failed_kernels,
            resident.settled.checks,
            planned.concessions,
            resident.profiles,
        )

    def add(
        self,
        requests: Sequence[ModelRequest],
        progress: Progress,
        replacing: Collection[Resident] = (),
        may_refuse: bool = True,
    ) -> list[Resident]:
        """All of them, or none. Those that they replace lose their share of the L2, and run until removed.
        A frozen store that lacks their L2 verdict is an error only if it `may_refuse`."""
        staying = {name: resident for name, resident in self.residents.items() if resident not in replacing}
        others = [resident.settled.planned.need for resident in staying.values()]
        with self.l2.paused(), ExitStack() as undo:
            with self._store.tuning(self._options.tune_seconds) if self._store else nullcontext() as store:
                settler = Settler(self.shared, self._options, store, others, progress)
                added = settler.settle(requests, self._require_room)
            for settled in added:
                undo.enter_context(settled.resources)
            residents = [self._move_in(settled) for settled in added]
            after = staying | {resident.name: resident for resident in residents}
            self.l2.divide(_occupants(after), progress, may_refuse)
            undo.pop_all()
        self.residents = after
        self._replaced += replacing
        _check_denials(self._options.deny, [p for settled in added for p in settled.planned.programs])
        return residents

    def remove(self, residents: Collection[Resident], progress: Progress) -> None:
        """None of them may be running. Their memory goes back, and the others divide the L2 anew."""
        staying = {name: resident for name, resident in self.residents.items() if resident not in residents}
        if len(staying) < len(self.residents):
            self.l2.divide({}, progress)
        self._replaced = [resident for resident in self._replaced if resident not in residents]
        for resident in residents:
            with self.device.turn:
                resident.settled.resources.close()
        if len(staying) < len(self.residents):
            self.residents = staying
            self.l2.divide(_occupants(staying), progress)

    def close(self) -> None:
        self.l2.close()
        for resident in (*self.residents.values(), *self._replaced):
            resident.settled.resources.close()

    def _move_in(self, settled: Settled) -> Resident:
        cache = settled.resources.enter_context(
            closing(ShapeCache(settled.planned, settled.model, self.shared))
        )
        programs = settled.model.programs.values() if self._options.profile else ()
        times = {loaded.program.shape: profile(loaded, self._store) for loaded in programs}
        return Resident(settled, cache, {shape: steps for shape, steps in times.items() if steps})

    def _require_room(self, needs: Sequence[Need]) -> None:
        """The plans fit the limit once the change is made. This is about the time until then."""
        if not (meanwhile := footprint([*self.shared.needs, *needs], self._options.memory_limit)).fits:
            raise ModelError(
                f"loading it takes {mebibytes(meanwhile.total_bytes)} while the version that it replaces, "
                "and shapes that came after load, still hold theirs; unload one, or raise --memory-limit"
            )


@contextmanager
def open_session(
    device: Device, requests: Sequence[ModelRequest], options: Options, progress: Progress = silent
) -> Iterator[Session]:
    with (
        shared_arenas(device, options.memory_limit) as shared,
        closing(Session(shared, options)) as session,
    ):
        session.add(requests, progress)
        yield session


def _occupants(residents: Mapping[str, Resident]) -> dict[str, Occupant]:
    return {
        name: Occupant(r.settled.planned.tenant, r.settled.model) for name, r in sorted(residents.items())
    }


def _check_denials(patterns: Sequence[str], programs: Sequence[Program]) -> None:
    names = {
        ranked.algorithm for program in programs for step in program.steps for ranked in step.choice.ranking
    }
    for pattern in patterns if programs else ():
        if not any(map(Limits(deny=(pattern,)).rejection, names)):
            log.info("--deny %s matches no candidate of the steps that were planned.", pattern)
