"""Shapes that come after load: each is planned once, beside the traffic, and kept while it is in use."""

from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial

from gpu.graph.ir import InputShapes
from gpu.plan import heuristic, selection
from gpu.plan.l2 import L2Window
from gpu.plan.limits import Limits
from gpu.plan.planner import build_program, lay_out_constants
from gpu.plan.tasks import lower
from gpu.progress import silent
from gpu.runtime.arenas import SharedArenas, recorded, uploaded
from gpu.runtime.device import Device
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded import LoadedModel, LoadedProgram
from gpu.runtime.planning import ModelRequest, PlannedModel


@dataclass(frozen=True)
class LateProgram:
    """Closing `resources` frees its graph and its constants."""

    loaded: LoadedProgram
    resources: ExitStack


@dataclass(frozen=True)
class ShapeCache:
    """One thread at a time may `plan`, while the thread that runs the programs does all the rest."""

    device: Device
    request: ModelRequest
    planned: PlannedModel
    model: LoadedModel
    shared: SharedArenas
    limits: Limits
    window: L2Window
    _programs: OrderedDict[InputShapes, LateProgram] = field(default_factory=OrderedDict)

    def find(self, shapes: InputShapes) -> LoadedProgram | None:
        if shapes in self._programs:
            self._programs.move_to_end(shapes)
            return self._programs[shapes].loaded
        return self.model.programs.get(shapes)

    def plan(self, shapes: InputShapes) -> LateProgram:
        """Raises InputError if the model cannot take them, and OutOfMemoryError if the device cannot."""
        device = self.device
        lowered = lower(self.request.network.graph(shapes), self.planned.weights.copy())
        choose = cache(partial(heuristic.choose_quickly, chip=device.chip, limits=self.limits))
        chosen = selection.by_rule(lowered, device.chip, self.limits, choose, heuristic.worth_fusing)
        constants = lay_out_constants(chosen, self.planned.arena)
        program = build_program(chosen, self.planned.arena, constants)
        with device.aside(), ExitStack() as stack:
            device.require(kernels_of(program), silent)
            self.shared.fit(program)
            own = stack.enter_context(uploaded(device, constants)) if constants.weights else 0
            arenas = self.shared.beside(self.model.weights, own)
            loaded = stack.enter_context(recorded(device, program, arenas))
            loaded.recording.set_window(self.model.weights, self.window)
            return LateProgram(loaded, stack.pop_all())

    def keep(self, late: LateProgram) -> InputShapes | None:
        """Returns the shapes that had gone unused for longest, if they had to make room."""
        self._programs[late.loaded.program.shapes] = late
        if len(self._programs) <= self.request.max_shapes:
            return None
        shapes, oldest = self._programs.popitem(last=False)
        oldest.resources.close()
        return shapes

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].resources.close()
