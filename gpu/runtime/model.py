"""A model on a device: the weights that never change, and its graphs in each execution context."""

import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from gpu.device.streams import Stream
from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
from gpu.plan.budget import arena_sizes
from gpu.plan.kernel_selection.heuristic import by_rule_quickly
from gpu.plan.kernel_selection.selector import KernelSelector
from gpu.plan.l2.policy import L2Window
from gpu.plan.planner import ModelRequest, PlannedModel, plan_model
from gpu.plan.program import AccuracyCheck
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.runtime.context import ExecutionContext
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded_program import LoadedProgram, load_program
from gpu.runtime.paging import PagedWeights
from gpu.runtime.subgraphs import SubgraphCache
from gpu.runtime.weights import upload_weights

# A later shape that adds less than this to its model's memory is not worth planning again.
_LARGE_BYTES = 16 << 20


@dataclass(frozen=True)
class LoadedModel:
    """A plan, and the address of its weights on the device. No run writes to either.

    The last of the `checks` is of the precision in use. `profiles` has each step's time, by shape. If
    the weights are `paged`, hold them for as long as a program runs.
    """

    planned: PlannedModel
    weights: int
    paged: PagedWeights | None = None
    checks: tuple[AccuracyCheck, ...] = ()
    profiles: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    def resident(self) -> AbstractContextManager[None]:
        """Waits until the weights are on the device, and keeps them there. Do not hold the device's lock."""
        return self.paged.resident() if self.paged else nullcontext()

    @contextmanager
    def if_resident(self, reader: Stream | None = None) -> Iterator[bool]:
        """Gives whether the weights are on the device, and if so keeps them there. They also stay until a
        `reader` has done the work that was queued meanwhile; with one, hold the device's lock."""
        is_held = bool((paged := self.paged) and paged.pager.try_hold(paged))
        try:
            yield is_held or not paged
        finally:
            if paged and is_held:
                paged.pager.release(paged, reader.record_event() if reader else None)


@contextmanager
def load_weights(context: ExecutionContext, planned: PlannedModel) -> Iterator[LoadedModel]:
    """Puts a model's weights on the device until exit, or gives them to the pager."""
    if planned.request.pages_weights and (pager := context.reservations.pager):
        with pager.add(planned.arena) as paged:
            yield LoadedModel(planned, paged.range.address, paged)
    else:
        with upload_weights(context.device, planned.arena) as address:
            yield LoadedModel(planned, address)


@dataclass
class LaterProgram:
    """The program of a shape that came after load. Closing `resources` frees its graph and its memory.

    It `is_large` if it takes much more than the model's own shapes. `used_at` is on the monotonic clock.
    """

    loaded: LoadedProgram
    resources: ExitStack
    is_large: bool = False
    used_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ModelInstance:
    """A loaded model's graphs, with a cache of the shapes that came after load.

    `programs` were planned at load; those of one height and width are in rising order of batch. They and the
    later shapes are in the first `context`, and `copies` has the same `programs` in each of the others. One
    thread at a time may call `plan_shape`, while the thread that runs the programs does all the rest. Closing
    it also closes `resources`.
    """

    model: LoadedModel
    context: ExecutionContext
    programs: Mapping[InputShapes, LoadedProgram]
    resources: ExitStack
    subgraphs: SubgraphCache
    copies: Sequence[Mapping[InputShapes, LoadedProgram]] = ()
    _later: OrderedDict[InputShapes, LaterProgram] = field(default_factory=OrderedDict)

    @property
    def request(self) -> ModelRequest:
        return self.model.planned.request

    @property
    def buckets(self) -> list[LoadedProgram]:
        """One program for each batch size. Of several heights and widths, the first stands for all."""
        found: dict[int, LoadedProgram] = {}
        for loaded in self.programs.values():
            found.setdefault(loaded.program.batch, loaded)
        return list(found.values())

    def program_for(self, rows: int) -> LoadedProgram:
        """The first program that holds that many rows."""
        return next(loaded for loaded in self.programs.values() if loaded.program.batch >= rows)

    def window(self) -> L2Window:
        """The access-policy window, read back from a captured graph."""
        return next((window for _, window in self.program_for(0).graph.windows()), L2Window())

    def find(self, shapes: InputShapes, context: int = 0) -> LoadedProgram | None:
        """The program for these shapes in that context, if one has been planned."""
        if context:
            return self.copies[context - 1].get(shapes)
        if later := self._later.get(shapes):
            self._later.move_to_end(shapes)
            later.used_at = time.monotonic()
            return later.loaded
        return self.programs.get(shapes)

    def plan_shape(self, shapes: InputShapes) -> LaterProgram:
        """Plans and captures a new shape while other programs run, with convserve's own kernels alone.

        Raises InputError if the model cannot take it, and OutOfMemoryError if the device cannot.
        """
        target = Target(self.context.device.chip, self.model.planned.limits)
        return self.plan_variant(self.request.network, shapes, by_rule_quickly(target))

    def plan_variant(self, network: Network, shapes: InputShapes, selector: KernelSelector) -> LaterProgram:
        """Plans and captures one shape of a network that shares this model's weights."""
        context, device, loaded = self.context, self.context.device, self.model.planned
        request = replace(self.request, network=network, pages_weights=False)
        planned = plan_model(request, Target(device.chip, loaded.limits), {shapes: selector}, loaded.arena)
        [program] = planned.programs
        device.make_current()
        device.require(kernels_of(program), silent)
        with ExitStack() as stack:
            context = stack.enter_context(context.reserve(planned.memory))
            constants = (
                stack.enter_context(upload_weights(device, planned.arena)) if planned.arena.weights else 0
            )
            captured = stack.enter_context(
                load_program(context, program, self.model.weights, constants, self.subgraphs.run)
            )
            own, both = (arena_sizes([loaded.memory, *more], 0) for more in ((), [planned.memory]))
            added_bytes = sum(both) - sum(own) + planned.arena.nbytes
            return LaterProgram(captured, stack.pop_all(), added_bytes > _LARGE_BYTES)

    def keep(self, later: LaterProgram) -> InputShapes | None:
        """Adds a program to the cache. Returns the least recently used shapes if they had to make room."""
        self._later[later.loaded.program.shapes] = later
        if len(self._later) <= self.request.max_shapes:
            return None
        self.drop(shapes := next(iter(self._later)))
        return shapes

    def large_shapes(self) -> dict[InputShapes, float]:
        """When each later shape that holds much memory was last used."""
        return {shapes: later.used_at for shapes, later in self._later.items() if later.is_large}

    def drop(self, shapes: InputShapes) -> None:
        """Frees a later shape, with the subgraphs that lie above its activations. It must not be running."""
        later = self._later.pop(shapes)
        with self.context.device.lock:
            if later.is_large:
                self.subgraphs.drop_from(later.loaded.program.activation_bytes)
            later.resources.close()

    def close(self) -> None:
        while self._later:
            self._later.popitem()[1].resources.close()
        self.resources.close()
