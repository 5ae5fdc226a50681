"""What the supervisor and an engine say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
from gpu.graph.onnx_file import Signature
from gpu.plan.budget import Footprint
from gpu.plan.l2 import L2Policy
from gpu.plan.program import ModelPlan, Program
from service.config.settings import Settings
from service.ipc.layout import ServerLayout
from service.ipc.memory import Region
from service.ipc.view import ModelKey
from service.models.source import ModelSource

DeviceReason = Literal[
    "gpu", "requested", "no_gpu", "missing_libraries", "unsupported_operator", "dynamic_shape"
]


@dataclass(frozen=True)
class ModelInfo:
    signature: Signature
    mergeable: bool
    max_rows: int
    gives_probabilities: bool
    plan: ModelPlan
    reason: DeviceReason
    detail: str
    decodes_jpeg: bool = False

    @classmethod
    def on_gpu(cls, network: Network, gives_probabilities: bool, plan: ModelPlan) -> "ModelInfo":
        rows = max(network.buckets, default=1)
        return cls(network.signature, bool(network.buckets), rows, gives_probabilities, plan, "gpu", "")


@dataclass(frozen=True)
class GpuState:
    name: str
    description: str
    uuid: str
    l2: L2Policy
    memory: Footprint
    allocations: int


@dataclass(frozen=True)
class StartEngine:
    """It is answered by Changed or LoadFailed, as every order is. The settings name one device, and
    `suffix` tells the engine from earlier ones on that device."""

    index: int
    suffix: str
    layout: ServerLayout
    settings: Settings
    sources: Mapping[ModelKey, ModelSource]
    regions: Sequence[Region]
    skip_broken: bool = False


@dataclass(frozen=True)
class LoadModels:
    """The models that it is `replacing` run until they are unloaded."""

    sources: Mapping[ModelKey, ModelSource]
    replacing: Sequence[ModelKey]


@dataclass(frozen=True)
class UnloadModels:
    keys: Sequence[ModelKey]


@dataclass(frozen=True)
class SetRegions:
    regions: Sequence[Region]


@dataclass(frozen=True)
class ChangeApplied:
    added: Mapping[ModelKey, ModelInfo]
    removed: Sequence[ModelKey]
    gpu: GpuState | None


@dataclass(frozen=True)
class ChangeFailed:
    message: str


@dataclass(frozen=True)
class GpuReadings:
    """Of the GPU, after a batch that found them changed."""

    allocations: int
    set_aside_bytes: int


@dataclass(frozen=True)
class WorkerDetached:
    """The link to that worker has closed, and the engine no longer touches its memory."""

    worker: int


@dataclass(frozen=True)
class ShapePlanned:
    """A program that entered a model's cache, and the one that left it."""

    model: ModelKey
    program: Program
    evicted: InputShapes | None
    seconds: float
    memory: Footprint


EngineCommand = LoadModels | UnloadModels | SetRegions
EngineReport = ChangeApplied | ChangeFailed | GpuReadings | WorkerDetached | ShapePlanned
