"""A plan is data. The runtime, the metrics, the plan route and `convserve plan` all read these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gpu.graph.ir import Graph, InputShapes, format_shapes
from gpu.kernels.launch import Launch
from gpu.kernels.problems import Problem
from gpu.plan.budget import Concessions, Footprint
from gpu.plan.l2 import L2Policy, L2Window
from gpu.plan.memory import Lifetime, peak_bytes

# A smaller copy takes about 20 µs, which is not worth a page of memory to hide.
LEAST_STAGED_BYTES = 1 << 20

Provider = Literal["cudnn", "triton", "host"]
# Constants are those of one shape that came after load.
Arena = Literal["activations", "weights", "constants"]


@dataclass(frozen=True)
class Ranked:
    """A candidate for a step, and what is known of it. Only the tuner measures `time_us` and `error`."""

    provider: Provider
    algorithm: str
    rejected: str | None = None
    detail: str | None = None
    math: str | None = None
    workspace_bytes: int | None = None
    time_us: float | None = None
    error: float | None = None


@dataclass(frozen=True)
class Choice:
    """The kernel of a step. cuDNN's is known by its `algorithm`; a Triton kernel has a `launch`."""

    provider: Provider
    algorithm: str
    math: str
    workspace_bytes: int = 0
    launch: Launch | None = None
    ranking: tuple[Ranked, ...] = ()

    @property
    def time_us(self) -> float | None:
        return next((ranked.time_us for ranked in self.ranking if ranked.algorithm == self.algorithm), None)

    @classmethod
    def of(cls, launch: Launch, math: str) -> "Choice":
        return cls("triton", launch.algorithm, math, launch.workspace_bytes, launch)

    @classmethod
    def of_engine(cls, ranked: Ranked) -> "Choice":
        return cls("cudnn", ranked.algorithm, ranked.math or "", ranked.workspace_bytes or 0)

    def ranked(self, rejected: str | None = None, detail: str | None = None) -> Ranked:
        return Ranked(self.provider, self.algorithm, rejected, detail, self.math, self.workspace_bytes)


class Place(NamedTuple):
    """From a tensor's first element to the end of its buffer."""

    arena: Arena
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Step:
    """Named after its main node. `nodes` are all that it computes, `convolutions` among them."""

    name: str
    op_type: str
    problem: Problem
    choice: Choice
    buffers: Mapping[str, Place]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...]

    @property
    def runs_on_host(self) -> bool:
        """A copy to or from the host does not."""
        return self.choice.algorithm == "onnxruntime"


@dataclass(frozen=True)
class PlacedPort:
    """One with no place is on the host, and an output there may have a shape that depends on the data."""

    dims: tuple[int, ...]
    dtype: str
    place: Place | None


def staging_bytes(ports: Mapping[str, PlacedPort]) -> int:
    """The buffer through which a program's inputs, or its outputs, travel while another batch runs."""
    nbytes = sum(port.place.nbytes for port in ports.values() if port.place)
    return nbytes if nbytes >= LEAST_STAGED_BYTES else 0


@dataclass(frozen=True)
class Program:
    """The steps for one shape, which become one CUDA graph, or one between each two runs of host steps.

    `layout` has the offset and the life of each buffer in the activation arena.
    A program with work for the host keeps its `graph`, which says what that work is.
    """

    inputs: Mapping[str, PlacedPort]
    steps: tuple[Step, ...]
    outputs: Mapping[str, PlacedPort]
    activation_bytes: int
    layout: tuple[tuple[int, Lifetime], ...]
    graph: Graph | None = None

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
        """All that is shown of it, and nothing that cannot be sent to another process."""
        return replace(self, graph=None)

    @property
    def peak_live_bytes(self) -> int:
        return peak_bytes(life for _, life in self.layout)

    @property
    def workspace_bytes(self) -> int:
        return max((step.choice.workspace_bytes for step in self.steps), default=0)


@dataclass(frozen=True)
class Check:
    """How far a program's worst output was from ONNX Runtime's, on the user's sample or on noise."""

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
    """A model on the CPU has no programs. `l2` and `memory` are the device's, and cover all its models.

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
    checks: tuple[Check, ...] = ()
    concessions: Concessions = field(default_factory=Concessions)
    profiles: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    later_programs: tuple[Program, ...] = ()

    @property
    def l2_window(self) -> L2Window:
        return self.l2.windows.get(self.name, L2Window())
