"""Programs and plans as data, which the runtime, the metrics and `convserve plan` all read."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gpu.graph.ir import Graph, IndexInput, InputShapes, format_shapes
from gpu.kernels.problems import HostProblem, Problem
from gpu.plan.budget import Concessions, Footprint
from gpu.plan.l2.policy import L2Policy, L2Window
from gpu.plan.memory import Lifetime, peak_bytes
from gpu.providers.interface import Candidate, Ranking

# A smaller copy takes about 20 µs, which is not worth a page of memory to hide.
MIN_STAGED_BYTES = 1 << 20

# "constants" are those of one shape that came after load, and "counters" are those of split-K.
ArenaName = Literal["activations", "weights", "constants", "counters"]


LayerReason = Literal["configured", "sensitive", "slower"]


class LayerPrecision(NamedTuple):
    """The precision of a layer that does not have its model's, and why."""

    precision: str
    reason: LayerReason


class Placement(NamedTuple):
    """Where an operand lies: from its first element to the end of its buffer."""

    arena: ArenaName
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Step:
    """One kernel launch, or one piece of work for the host, named after its main node.

    `nodes` are all that it computes, `convolutions` among them. A convolution has a `ranking`. It starts
    `after` the steps at those indices, and its part of the workspace starts at `workspace_offset`.
    """

    name: str
    op_type: str
    problem: Problem
    choice: Candidate
    ranking: Ranking
    buffers: Mapping[str, Placement]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...]
    after: tuple[int, ...] = ()
    workspace_offset: int = 0

    @property
    def is_captured(self) -> bool:
        """Whether it is a kernel in the program's CUDA graph, and not work that the host does or launches."""
        return not isinstance(self.problem, HostProblem)

    @property
    def runs_on_host(self) -> bool:
        """Whether ONNX Runtime computes it. That is false of a copy to or from the host."""
        return self.choice.algorithm == "onnxruntime"


@dataclass(frozen=True)
class Binding:
    """A program's input or output. One with no place is on the host, where its shape may depend on data."""

    dims: tuple[int, ...]
    dtype: str
    place: Placement | None


def staging_bytes(ports: Mapping[str, Binding]) -> int:
    """The size of the buffer through which these inputs, or outputs, are copied while another batch runs."""
    nbytes = sum(port.place.nbytes for port in ports.values() if port.place)
    return nbytes if nbytes >= MIN_STAGED_BYTES else 0


@dataclass(frozen=True)
class Program:
    """The steps for one shape, which become one CUDA graph, or one between each two runs of host steps.

    `layout` has the offset and the life of each buffer in the activation arena.
    A program with work for the host keeps its `graph`, which says what that work is.
    """

    inputs: Mapping[str, Binding]
    steps: tuple[Step, ...]
    outputs: Mapping[str, Binding]
    activation_bytes: int
    layout: tuple[tuple[int, Lifetime], ...]
    graph: Graph | None = None
    index_inputs: tuple[IndexInput, ...] = ()

    @property
    def shapes(self) -> InputShapes:
        return tuple(port.dims for port in self.inputs.values())

    @property
    def shape(self) -> str:
        return format_shapes(self.shapes)

    @cached_property
    def batch(self) -> int:
        return next((dims[0] for dims in self.shapes if dims), 1)

    @property
    def description(self) -> "Program":
        """The program without its graph, so that it can be sent to another process."""
        return replace(self, graph=None)

    @cached_property
    def host_trips(self) -> int:
        """How many times a run waits for the device, so that the host can work on its results."""
        runs = itertools.groupby(self.steps, lambda step: step.is_captured)
        return sum(not is_captured for is_captured, _ in runs)

    @cached_property
    def host_trip_bytes(self) -> int:
        """The bytes that those trips move either way, apart from tensors whose size depends on the data."""
        return sum(step.problem.nbytes for step in self.steps if isinstance(step.problem, HostProblem))

    @property
    def peak_live_bytes(self) -> int:
        return peak_bytes(life for _, life in self.layout)

    @property
    def workspace_bytes(self) -> int:
        return max((step.workspace_offset + step.choice.workspace_bytes for step in self.steps), default=0)


@dataclass(frozen=True)
class AccuracyCheck:
    """The check at load: how far the worst output was from ONNX Runtime's, on a sample or on noise."""

    precision: str
    error: float
    tolerance: float
    on_sample: bool
    detail: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class ModelPlan:
    """All that is shown of a served model. One on the CPU has no programs.

    `l2` and `memory` are the device's, and cover all its models.
    `failed_kernels` counts, by reason, the candidates that did not pass the tuner's checks.
    The last of the `checks` is of the precision in use. One before it is of a precision that failed.
    `programs` were planned at load, and `later_programs` are the shapes that are in the cache now.
    `profiles` has each step's time, by the shape of its program.
    """

    name: str
    device: str
    precision: str
    l2: L2Policy
    memory: Footprint = field(default_factory=Footprint)
    programs: tuple[Program, ...] = ()
    weight_bytes: int = 0
    planner: str = "heuristic"
    failed_kernels: Mapping[str, int] = field(default_factory=dict)
    checks: tuple[AccuracyCheck, ...] = ()
    concessions: Concessions = field(default_factory=Concessions)
    profiles: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    later_programs: tuple[Program, ...] = ()
    has_outdated_kernels: bool = False
    layer_precisions: Mapping[str, LayerPrecision] = field(default_factory=dict)

    @property
    def tuning_outdated(self) -> bool:
        """Whether a frozen store's measurements were made with other kernels, so that tuning is advised."""
        return self.has_outdated_kernels or (self.l2.outdated and bool(self.programs))

    @property
    def l2_window(self) -> L2Window:
        return self.l2.windows.get(self.name, L2Window())
