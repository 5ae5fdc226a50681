"""What the HTTP process and the engine say to each other. Tensors stay in shared memory."""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
from gpu.graph.onnx_file import Signature
from gpu.graph.tensors import Array
from gpu.plan.budget import Footprint
from gpu.plan.l2 import L2Policy
from gpu.plan.program import ModelPlan, Program
from service.engine.shared_memory import SharedTensor
from service.models.source import ModelSource
from service.settings import Settings

LENGTH = struct.Struct("<Q")
DeviceReason = Literal[
    "gpu", "requested", "no_gpu", "missing_libraries", "unsupported_operator", "dynamic_shape"
]


class ModelKey(NamedTuple):
    """One load of one version. A reload gets another `serial`, so that both can run for a while."""

    name: str
    version: str
    serial: int = 0

    @property
    def labels(self) -> tuple[str, str]:
        return self.name, self.version

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ModelInfo:
    signature: Signature
    mergeable: bool
    max_rows: int
    gives_probabilities: bool
    plan: ModelPlan
    reason: DeviceReason
    detail: str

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
class Start:
    """It is answered by Changed or LoadFailed, as Load and Unload are."""

    settings: Settings
    sources: Mapping[ModelKey, ModelSource]
    skip_broken: bool = False


@dataclass(frozen=True)
class Load:
    """The models that it is `replacing` run until they are unloaded."""

    sources: Mapping[ModelKey, ModelSource]
    replacing: Sequence[ModelKey]


@dataclass(frozen=True)
class Unload:
    """No request for them may be under way."""

    keys: Sequence[ModelKey]


@dataclass(frozen=True)
class Changed:
    added: Mapping[ModelKey, ModelInfo]
    removed: Sequence[ModelKey]
    gpu: GpuState | None


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class Infer:
    """`rows` is None for a request that must run alone, as it is. An output whose size is not known
    ahead has no shared tensor, and comes back in the reply."""

    id: int
    model: ModelKey
    rows: int | None
    inputs: Mapping[str, SharedTensor]
    outputs: Mapping[str, SharedTensor | None]


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Reply:
    """After it, the engine no longer touches the request's shared memory."""

    id: int
    outcome: Literal["ok", "invalid", "cancelled", "failed"]
    message: str = ""
    outputs: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchRan:
    """`non_finite` counts the callers whose finite inputs gave NaN or infinity."""

    model: ModelKey
    rows: int
    compute_seconds: float
    queue_seconds: Sequence[float]
    allocations: int
    set_aside_bytes: int
    replies: Sequence[Reply]
    non_finite: int = 0


@dataclass(frozen=True)
class ShapePlanned:
    """A program that entered a model's cache, and the one that left it."""

    model: ModelKey
    program: Program
    evicted: InputShapes | None
    seconds: float
    memory: Footprint


Message = Start | Load | Unload | Changed | LoadFailed | Infer | Cancel | Reply | BatchRan | ShapePlanned


def encode(message: Message) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def decode(body: bytes) -> Message:
    """Only for the socket pair between the two processes, which nobody else can reach."""
    message: Message = pickle.loads(body)
    return message
