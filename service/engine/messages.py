"""What the HTTP process and the engine say to each other. Tensors stay in shared memory."""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpu.graph.ir import InputShapes
from gpu.graph.onnx_file import Signature
from gpu.graph.tensors import Array
from gpu.plan.program import ModelPlan, Program
from service.engine.shared_memory import SharedTensor
from service.models.source import ModelSource
from service.settings import Settings

LENGTH = struct.Struct("<Q")
DeviceReason = Literal[
    "gpu", "requested", "no_gpu", "missing_libraries", "unsupported_operator", "dynamic_shape"
]


@dataclass(frozen=True)
class ModelInfo:
    signature: Signature
    mergeable: bool
    gives_probabilities: bool
    plan: ModelPlan
    reason: DeviceReason
    detail: str


@dataclass(frozen=True)
class GpuInfo:
    name: str
    description: str
    uuid: str


@dataclass(frozen=True)
class Start:
    settings: Settings
    sources: Sequence[ModelSource]


@dataclass(frozen=True)
class Ready:
    models: Mapping[str, ModelInfo]
    gpu: GpuInfo | None
    allocations: int


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class Infer:
    """`rows` is None for a request that must run alone, as it is. An output whose size is not known
    ahead has no shared tensor, and comes back in the reply."""

    id: int
    model: str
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

    model: str
    rows: int
    compute_seconds: float
    queue_seconds: Sequence[float]
    allocations: int
    replies: Sequence[Reply]
    non_finite: int = 0


@dataclass(frozen=True)
class ShapePlanned:
    """A program that entered a model's cache, and the one that left it."""

    model: str
    program: Program
    evicted: InputShapes | None
    seconds: float


Message = Start | Ready | LoadFailed | Infer | Cancel | Reply | BatchRan | ShapePlanned


def encode(message: Message) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def decode(body: bytes) -> Message:
    """Only for the socket pair between the two processes, which nobody else can reach."""
    message: Message = pickle.loads(body)
    return message
