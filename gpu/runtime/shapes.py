"""Shapes that come after load: each is planned once, beside the traffic, and kept while it is in use."""

from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial

from gpu.graph.ir import InputShapes
from gpu.plan import heuristic, selection
from gpu.plan.planner import build_program
from gpu.plan.tasks import lower
from gpu.plan.weight_arena import lay_out_constants
from gpu.progress import silent
from gpu.runtime.arenas import SharedArenas, recorded, uploaded
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded import LoadedModel, LoadedProgram
from gpu.runtime.planning import PlannedModel, need_of


@dataclass(frozen=True)
class LateProgram:
    """Closing `resources` frees its graph, its constants and its part of the shared arenas."""

    loaded: LoadedProgram
    resources: ExitStack


@dataclass(frozen=True)
class ShapeCache:
    """One thread at a time may `plan`, while the thread that runs the programs does all the rest."""

    planned: PlannedModel
    model: LoadedModel
    shared: SharedArenas
    _programs: OrderedDict[InputShapes, LateProgram] = field(default_factory=OrderedDict)

    def find(self, shapes: InputShapes) -> LoadedProgram | None:
        if shapes in self._programs:
            self._programs.move_to_end(shapes)
            return self._programs[shapes].loaded
        return self.model.programs.get(shapes)

    def plan(self, shapes: InputShapes) -> LateProgram:
        """Raises InputError if the model cannot take them, and OutOfMemoryError if the device cannot."""
        device, limits = self.shared.device, self.planned.limits
        lowered = lower(self.planned.request.network.graph(shapes), self.planned.weights.copy())
        choose = cache(partial(heuristic.choose_quickly, chip=device.chip, limits=limits))
        chosen = selection.by_rule(lowered, device.chip, limits, choose, heuristic.worth_fusing)
        constants = lay_out_constants(chosen, self.planned.arena)
        program = build_program(chosen, self.planned.arena, constants)
        with device.aside(), ExitStack() as stack:
            device.require(kernels_of(program), silent)
            stack.enter_context(self.shared.claim(need_of([program], constants)))
            own = stack.enter_context(uploaded(device, constants)) if constants.weights else 0
            arenas = self.shared.beside(self.model.weights, own)
            loaded = stack.enter_context(recorded(device, program, arenas))
            return LateProgram(loaded, stack.pop_all())

    def keep(self, late: LateProgram) -> InputShapes | None:
        """Returns the shapes that had gone unused for longest, if they had to make room."""
        self._programs[late.loaded.program.shapes] = late
        if len(self._programs) <= self.planned.request.max_shapes:
            return None
        shapes, oldest = self._programs.popitem(last=False)
        with self.shared.device.turn:
            oldest.resources.close()
        return shapes

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].resources.close()
