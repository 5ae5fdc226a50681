"""The messages between the supervisor and an engine: commands one way, and reports the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
from gpu.graph.onnx_file import Signature
from gpu.graph.probe import Probe
from gpu.graph.tensors import Dims
from gpu.plan.budget import Footprint
from gpu.plan.l2.policy import L2Policy
from gpu.plan.program import ModelPlan, Program
from service.config.settings import Settings
from service.ipc.layout import ServerLayout
from service.ipc.memory import Region
from service.ipc.view import ModelKey
from service.models.description import ModelDescription
from service.models.source import ModelSource
from service.protocol.interface import ModelInterface

DeviceReason = Literal[
    "gpu",
    "requested",
    "no_gpu",
    "missing_libraries",
    "unsupported_operator",
    "dynamic_shape",
    "failed_check",
    "failed_kernel",
]


@dataclass(frozen=True)
class ModelInfo:
    """What an engine reports of a loaded model. `reason` and `detail` say why it runs on its device.
    `probed` has the shapes of the probe's outputs. A model that `is_rewritten` merges callers, but each still
    sends the one row that its file takes."""

    signature: Signature
    mergeable: bool
    max_rows: int
    gives_probabilities: bool
    plan: ModelPlan
    reason: DeviceReason
    detail: str
    decodes_jpeg: bool = False
    shape_graph: bytes = b""
    probed: Mapping[str, Dims] = field(default_factory=dict)
    is_rewritten: bool = False

    @classmethod
    def on_gpu(cls, network: Network, gives_probabilities: bool, plan: ModelPlan) -> "ModelInfo":
        rows = max(network.buckets, default=1)
        info = cls(network.signature, bool(network.buckets), rows, gives_probabilities, plan, "gpu", "")
        return info.with_probe(network.probe)

    def with_probe(self, probe: Probe | None) -> "ModelInfo":
        return replace(self, probed={name: y.shape for name, y in probe.outputs.items()} if probe else {})

    def as_rewritten(self) -> "ModelInfo":
        """The report with the file's batch size of 1 in its signature again."""
        inputs, outputs = (
            tuple(replace(x, dims=(1, *x.dims[1:])) if x.dims else x for x in specs)
            for specs in (self.signature.inputs, self.signature.outputs)
        )
        return replace(self, signature=Signature(inputs, outputs), is_rewritten=True)

    def interface(self, source: ModelSource) -> ModelInterface:
        return ModelInterface.of(self.signature, self.mergeable and not self.is_rewritten, source.interface)

    def description(self, source: ModelSource) -> ModelDescription:
        outputs = {y.name: replace(y, dims=self.probed.get(y.name, y.dims)) for y in self.signature.outputs}
        return ModelDescription(
            self.interface(source).required, outputs,
            source.labels_of(list(outputs)), self.gives_probabilities, source.settings.task, source.metadata,
            source.image, source.image_problem,
        )  # fmt: skip


@dataclass(frozen=True)
class GpuState:
    """An engine's GPU, with its current L2 policy and memory use."""

    name: str
    description: str
    uuid: str
    l2: L2Policy
    memory: Footprint
    allocations: int


@dataclass(frozen=True)
class StartEngine:
    """An engine's first command. Like every command, it is answered by ChangeApplied or ChangeFailed. The
    settings name one device, and `suffix` tells this engine from earlier ones on that device."""

    index: int
    suffix: str
    layout: ServerLayout
    settings: Settings
    sources: Mapping[ModelKey, ModelSource]
    regions: Sequence[Region]
    skip_broken: bool = False


@dataclass(frozen=True)
class LoadModels:
    """Loads models. Those that it is `replacing` keep running until they are unloaded."""

    sources: Mapping[ModelKey, ModelSource]
    replacing: Sequence[ModelKey]


@dataclass(frozen=True)
class UnloadModels:
    """Unloads models and frees their memory. To undo a reload, those that they had replaced are
    `restoring`."""

    keys: Sequence[ModelKey]
    restoring: Sequence[ModelKey] = ()


@dataclass(frozen=True)
class SetRegions:
    """Replaces the set of clients' regions that the engine has mapped."""

    regions: Sequence[Region]


@dataclass(frozen=True)
class ChangeApplied:
    """Reports a command's success, with the models that it added and removed."""

    added: Mapping[ModelKey, ModelInfo]
    removed: Sequence[ModelKey]
    gpu: GpuState | None


@dataclass(frozen=True)
class ChangeFailed:
    """Reports why a command failed."""

    message: str


@dataclass(frozen=True)
class GpuReadings:
    """Reports the GPU's allocation count and L2 set-aside, after a batch that found them changed."""

    allocations: int
    set_aside_bytes: int


@dataclass(frozen=True)
class WorkerDetached:
    """Reports that a worker's link has closed, and that the engine no longer touches its memory."""

    worker: int


@dataclass(frozen=True)
class ShapePlanned:
    """Reports a program that entered a model's shape cache, and the shape that it evicted."""

    model: ModelKey
    program: Program
    evicted: InputShapes | None
    seconds: float
    memory: Footprint


@dataclass(frozen=True)
class ShapesReleased:
    """Reports later shapes that were dropped for being idle."""

    model: ModelKey
    shapes: Sequence[InputShapes]
    memory: Footprint


@dataclass(frozen=True)
class PinningChanged:
    """Reports the L2 policy, after another process has come to the GPU or has left it."""

    l2: L2Policy


EngineCommand = LoadModels | UnloadModels | SetRegions
EngineReport = (
    ChangeApplied
    | ChangeFailed
    | GpuReadings
    | WorkerDetached
    | ShapePlanned
    | ShapesReleased
    | PinningChanged
)
