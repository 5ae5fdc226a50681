"""The planner: the one pure function from a model's graph, its shapes and a device's facts to programs.

A load, a later shape, `convserve plan` and the tuner all call `plan_model`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpu.errors import InputError, ModelError
from gpu.graph.ir import InputShapes, format_shapes
from gpu.graph.network import Network
from gpu.kernels.precision import Precision
from gpu.plan.budget import Concessions, Footprint, MemoryRequirement
from gpu.plan.fusion import fusion_options
from gpu.plan.int8_storage import Scales
from gpu.plan.kernel_selection.heuristic import by_rule
from gpu.plan.kernel_selection.selector import KernelSelector
from gpu.plan.l2.policy import L2Policy
from gpu.plan.l2.schemes import L2Demand
from gpu.plan.placement import place_program
from gpu.plan.program import LayerPrecision, LayerReason, ModelPlan, Program, staging_bytes
from gpu.plan.tasks import Task, build_tasks
from gpu.plan.types import TypedGraph, assign_types
from gpu.plan.weight_arena import WeightArena, lay_out_constants, lay_out_weights
from gpu.providers.interface import Target
from gpu.providers.limits import Limits


@dataclass(frozen=True)
class ModelRequest:
    """A model to plan and load, with its own settings.

    With no `tolerance`, the precision's own applies. `max_shapes` bounds the shapes that come after load.
    `layer_precisions` names the graph nodes that do not have the model's precision, and `layer_reasons`
    says why. `scales` are those that calibration has found, for INT8. Its programs run on any
    of `streams` execution contexts.
    """

    name: str
    network: Network
    precision: Precision
    tolerance: float | None = None
    max_shapes: int = 64
    l2_priority: int = 0
    layer_precisions: Mapping[str, Precision] = field(default_factory=dict)
    layer_reasons: Mapping[str, LayerReason] = field(default_factory=dict)
    scales: Scales = field(default_factory=dict)
    streams: int = 1
    pages_weights: bool = False

    def with_layers(self, precisions: Mapping[str, Precision], reason: LayerReason) -> "ModelRequest":
        """The request with a precision for more layers. Those that have one keep it."""
        added = {name: each for name, each in precisions.items() if name not in self.layer_precisions}
        reasons = {**self.layer_reasons, **dict.fromkeys(added, reason)}
        return replace(self, layer_precisions={**self.layer_precisions, **added}, layer_reasons=reasons)


@dataclass(frozen=True)
class PlannedModel:
    """A model's programs, and the arena of the weights that they read.

    `request` and `limits` are what the memory limit has left of those that were asked for.
    """

    request: ModelRequest
    limits: Limits
    programs: tuple[Program, ...]
    arena: WeightArena
    concessions: Concessions = field(default_factory=Concessions)
    failed_kernels: Mapping[str, int] = field(default_factory=dict)
    has_outdated_kernels: bool = False

    @property
    def memory(self) -> MemoryRequirement:
        """What its weights and the first execution context need."""
        steps = [step for program in self.programs for step in program.steps]
        return MemoryRequirement(
            self.arena.nbytes,
            max(program.activation_bytes for program in self.programs),
            max(program.workspace_bytes for program in self.programs),
            len(steps),
            any(step.choice.provider == "cudnn" for step in steps),
            max(staging_bytes(program.inputs) for program in self.programs),
            max(staging_bytes(program.outputs) for program in self.programs),
            is_paged=self.request.pages_weights,
        )

    @property
    def has_host_steps(self) -> bool:
        return any(program.graph for program in self.programs)

    @property
    def requirements(self) -> list[MemoryRequirement]:
        """What it needs in each context. A model that waits for the host runs in the first alone."""
        streams = 1 if self.has_host_steps else self.request.streams
        shared = replace(first := self.memory, weight_bytes=0, is_paged=False)
        return [first, *(replace(shared, context=index) for index in range(1, streams))]

    @property
    def l2_demand(self) -> L2Demand:
        sizes = tuple(program.activation_bytes for program in self.programs)
        return L2Demand(self.request.name, self.arena.ranges, sizes, self.request.l2_priority)

    def keeping(self, request: ModelRequest) -> "PlannedModel":
        """The same plan for a request with fewer buckets."""
        kept = tuple(program for program in self.programs if program.shapes in request.network.graphs)
        return replace(self, request=request, programs=kept)

    def describe(self, device: str, l2: L2Policy, memory: Footprint) -> ModelPlan:
        """What is shown of the model, on a device with that L2 policy and memory."""
        return ModelPlan(
            self.request.name,
            device,
            self.request.precision.value,
            l2,
            memory,
            tuple(program.description for program in self.programs),
            self.arena.nbytes,
            failed_kernels=self.failed_kernels,
            concessions=self.concessions,
            has_outdated_kernels=self.has_outdated_kernels,
            layer_precisions={
                name: LayerPrecision(precision.value, self.request.layer_reasons.get(name, "configured"))
                for name, precision in self.request.layer_precisions.items()
            },
        )


def plan_model(
    request: ModelRequest,
    target: Target,
    selectors: Mapping[InputShapes, KernelSelector] | None = None,
    loaded_weights: WeightArena | None = None,
    keep_inputs: bool = False,
) -> PlannedModel:
    """Plans a program for each shape in `selectors`; by default, for each of the network's own by rule.

    With `loaded_weights`, the programs read those, and the plan's arena has only what they need beyond.
    To `keep_inputs` takes more memory, and lets a replay be repeated for timing with nothing between.
    Raises InputError if the model cannot take a shape that is not one of the network's own.
    """
    selectors = selectors or dict.fromkeys(request.network.graphs, by_rule(target))
    graphs, selections = [], []
    for shapes, selector in selectors.items():
        typed, options = lower(request, shapes)
        graphs.append(typed)
        selections.append(selector.select(options))
    arena = lay_out_constants(selections, loaded_weights) if loaded_weights else lay_out_weights(selections)
    arenas = [loaded_weights, arena] if loaded_weights else [arena]
    programs = (
        place_program(*each, arenas, keep_inputs, target.limits.workspace_bytes)
        for each in zip(graphs, selections, strict=True)
    )
    return PlannedModel(request, target.limits, tuple(programs), arena)


def lower(request: ModelRequest, shapes: InputShapes) -> tuple[TypedGraph, list[list[Task]]]:
    """The stages that need no device: one shape's typed graph, and the steps that could compute it.

    The result is kept for the network's own shapes, which the tuner plans many times.
    """
    network = request.network
    key = (
        shapes,
        request.precision,
        *(tuple(each.items()) for each in (request.layer_precisions, request.scales)),
        *network.on_host,
    )
    memo, is_own = network.folded.memo, shapes in network.graphs
    lowered: tuple[TypedGraph, list[list[Task]]] | None = memo.get(key) if is_own else None
    if not lowered:
        typed = assign_types(
            network.graph(shapes), request.precision, request.layer_precisions, request.scales
        )
        try:
            lowered = typed, fusion_options(build_tasks(typed, memo))
        except InputError as error:
            if not is_own:
                raise
            raise ModelError(
                f"{request.name} is too large at {format_shapes(shapes)}: {error}; lower --max-batch-size"
            ) from error
    if is_own:
        memo[key] = lowered
    return lowered
