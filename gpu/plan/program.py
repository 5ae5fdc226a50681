"""A plan is data. The runtime, the metrics, the plan route and `convserve plan` all read these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpu.kernels.launch import Launch
from gpu.kernels.problems import Problem
from gpu.plan.l2 import L2Policy, L2Window

Provider = Literal["cudnn", "triton"]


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


@dataclass(frozen=True)
class Place:
    arena: Literal["activations", "weights"]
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


@dataclass(frozen=True)
class PlacedPort:
    dims: tuple[int, ...]
    dtype: str
    place: Place


@dataclass(frozen=True)
class Program:
    """The steps for one batch size, which become one CUDA graph."""

    batch: int
    inputs: Mapping[str, PlacedPort]
    steps: tuple[Step, ...]
    outputs: Mapping[str, PlacedPort]
    activation_bytes: int

    @property
    def shape(self) -> str:
        """Such as "8x3x224x224", with a comma between inputs."""
        return ",".join("x".join(map(str, port.dims)) for port in self.inputs.values())

    @property
    def workspace_bytes(self) -> int:
        return max(step.choice.workspace_bytes for step in self.steps)


@dataclass(frozen=True)
class ModelPlan:
    """A model on the CPU has no programs. The workspace and the arena are the device's, and shared.

    `failed_kernels` counts, by reason, the candidates that did not pass the tuner's checks.
    """

    device: str
    precision: str
    l2: L2Policy
    l2_window: L2Window = L2Window()  # noqa: RUF009 (frozen)
    programs: tuple[Program, ...] = ()
    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
    planner: str = "heuristic"
    failed_kernels: Mapping[str, int] = field(default_factory=dict)
