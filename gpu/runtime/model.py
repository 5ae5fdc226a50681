"""A model on a device: the weights that never change, and its graphs in an execution context."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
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
from gpu.runtime.subgraphs import SubgraphCache
from gpu.runtime.weights import upload_weights


@dataclass(frozen=True)
class LoadedModel:
    """A plan, and the address of its weights on the device. No run writes to either.

    The last of the `checks` is of the precision in use. `profiles` has each step's time, by shape.
    """

    planned: PlannedModel
    weights: int
    checks: tuple[AccuracyCheck, ...] = ()
    profiles: Mapping[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class LaterProgram:
    """The program of a shape that came after load. Closing `resources` frees its graph and its memory."""

    loaded: LoadedProgram
    resources: ExitStack


@dataclass(eq=False)
class ModelInstance:
    """A loaded model's graphs in one execution context, with a cache of the shapes that came after load.

    `programs` were planned at load; those of one height and width are in rising order of batch. One thread
    at a time may call `plan_shape`, while the thread that runs the programs does all the rest. Closing it
    also closes `resources`.
    """

    model: LoadedModel
    context: ExecutionContext
    programs: Mapping[InputShapes, LoadedProgram]
    resources: ExitStack
    subgraphs: SubgraphCache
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

    def find(self, shapes: InputShapes) -> LoadedProgram | None:
        """The program for these shapes, if one has been planned."""
        if shapes in self._later:
            self._later.move_to_end(shapes)
            return self._later[shapes].loaded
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
        request, target = replace(self.request, network=network), Target(device.chip, loaded.limits)
        planned = plan_model(request, target, {shapes: selector}, loaded.arena)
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
            return LaterProgram(captured, stack.pop_all())

    def keep(self, later: LaterProgram) -> InputShapes | None:
        """Adds a program to the cache. Returns the least recently used shapes if they had to make room."""
        self._later[later.loaded.program.shapes] = later
        if len(self._later) <= self.request.max_shapes:
            return None
        shapes, oldest = self._later.popitem(last=False)
        with self.context.device.lock:
            oldest.resources.close()
        return shapes

    def close(self) -> None:
        while self._later:
            self._later.popitem()[1].resources.close()
        self.resources.close()
