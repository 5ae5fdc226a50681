"""A plan is data. The runtime, the metrics, the plan route and `convserve plan` all read these."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpu.kernels.launch import Launch
from gpu.kernels.problems import Problem
from gpu.plan.l2 import L2Policy, L2Window


@dataclass(frozen=True)
class Ranked:
    """A candidate for a step. Those ranked below the chosen one were not examined."""

    provider: str
    algorithm: str
    rejected: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Choice:
    """The kernel of a step. cuDNN's is known by its `algorithm`; a Triton kernel has a `launch`."""

    provider: Literal["cudnn", "triton"]
    algorithm: str
    math: str
    workspace_bytes: int = 0
    launch: Launch | None = None
    ranking: tuple[Ranked, ...] = ()


@dataclass(frozen=True)
class Place:
    arena: Literal["activations", "weights"]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Step:
    name: str
    op_type: str
    problem: Problem
    choice: Choice
    buffers: Mapping[str, Place]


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
    """A model on the CPU has no programs. The workspace and the arena are the device's, and shared."""

    device: str
    precision: str
    l2: L2Policy
    l2_window: L2Window = L2Window()  # noqa: RUF009 (frozen)
    programs: tuple[Program, ...] = ()
    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
