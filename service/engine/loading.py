"""Deciding where each model runs, and loading it there."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx

from gpu.errors import ModelError, NoDeviceError, UnsupportedModelError, UserError
from gpu.graph.network import Network, buckets, build_network
from gpu.graph.onnx_file import ends_in_probabilities, signature
from gpu.kernels.precision import Precision
from gpu.plan.l2 import policy_without_gpu
from gpu.plan.program import ModelPlan
from gpu.progress import Progress
from gpu.runtime.discovery import open_gpu
from gpu.runtime.planning import ModelRequest
from gpu.runtime.session import Options, open_session
from service.engine.messages import DeviceReason, ModelInfo
from service.engine.runners import CpuRunner, GpuRunner, Runner
from service.models.source import ModelSource
from service.settings import Settings

if TYPE_CHECKING:
    from gpu.runtime.cuda_device import CudaDevice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    models: Mapping[str, ModelInfo]
    runners: Mapping[str, Runner]
    gpu: "CudaDevice | None"


@contextmanager
def load_models(sources: Sequence[ModelSource], settings: Settings, progress: Progress) -> Iterator[Loaded]:
    with ExitStack() as stack:
        gpu, no_gpu = None, None
        if settings.device != "cpu":
            try:
                gpu = stack.enter_context(open_device(settings))
            except NoDeviceError as error:
                if settings.device != "auto":
                    raise NoDeviceError(f"--device {settings.device} cannot be used: {error}") from error
                no_gpu = error
        models: dict[str, ModelInfo] = {}
        runners: dict[str, Runner] = {}
        requests: list[ModelRequest] = []
        probabilities: dict[str, bool] = {}
        for source in sources:
            with _naming(source):
                model = source.read()
                probabilities[source.name] = ends_in_probabilities(model)
                network, unsupported = _try_network(
                    model, buckets(source.settings.max_batch_size) if gpu else [1]
                )
                if gpu and network:
                    requests.append(model_request(source, model, network))
                    continue
                if unsupported and settings.device.startswith("cuda"):
                    raise ModelError(f"{unsupported}; --device auto would serve it on the CPU")
                runners[source.name] = CpuRunner(model)
                cause = unsupported if gpu else no_gpu
                models[source.name] = _on_cpu(source, model, network, settings, cause)
        del model
        if gpu and requests:
            session = stack.enter_context(open_session(gpu, requests, session_options(settings), progress))
            for request in requests:
                name, network = request.name, request.network
                runners[name] = GpuRunner(session.models[name])
                models[name] = ModelInfo(
                    network.signature,
                    network.mergeable,
                    True,
                    probabilities[name],
                    session.plans[name],
                    "gpu",
                    "",
                )
        yield Loaded({source.name: models[source.name] for source in sources}, runners, gpu)


def open_device(settings: Settings) -> "CudaDevice":
    return open_gpu(int(settings.device.partition(":")[2] or 0), settings.cache_dir)


def require_device(settings: Settings, command: str) -> "CudaDevice":
    if settings.device == "cpu":
        raise UserError(f"{command} measures time on a GPU, so it cannot run with --device cpu")
    try:
        return open_device(settings)
    except NoDeviceError as error:
        raise UserError(f"{command} measures time on a GPU, but {error}") from error


def model_request(source: ModelSource, model: onnx.ModelProto, network: Network) -> ModelRequest:
    precision: str = source.settings.precision
    if precision == "auto":
        precision = "fp16" if _file_precision(model) == "fp16" else "tf32"
    return ModelRequest(source.name, network, Precision(precision))


def session_options(settings: Settings) -> Options:
    return Options(
        planner=settings.planner,
        workspace_limit=settings.workspace_limit,
        deny=settings.deny,
        l2_mode=settings.l2_pinning,
        l2_budget=settings.l2_budget,
        store=settings.plan_folder,
        frozen=settings.frozen_plans,
        tune_seconds=settings.tune_budget,
    )


def _try_network(
    model: onnx.ModelProto, sizes: Sequence[int]
) -> tuple[Network | None, UnsupportedModelError | None]:
    try:
        return build_network(model, sizes), None
    except UnsupportedModelError as error:
        return None, error


def _on_cpu(
    source: ModelSource,
    model: onnx.ModelProto,
    network: Network | None,
    settings: Settings,
    cause: NoDeviceError | UnsupportedModelError | None,
) -> ModelInfo:
    """Only a model that the importer understands is known to have independent rows."""
    reason: DeviceReason = cause.reason if cause else "requested"
    detail = str(cause or "--device is cpu")
    precision = _file_precision(model)
    level = logging.INFO if reason in ("requested", "no_gpu") else logging.WARNING
    log.log(level, "%s runs on the CPU, in the file's own %s: %s", source.name, precision, detail)
    plan = ModelPlan("cpu", precision, policy_without_gpu(settings.l2_pinning))
    mergeable = bool(network and network.mergeable)
    declared = network.signature if network else signature(model)
    return ModelInfo(declared, mergeable, bool(network), ends_in_probabilities(model), plan, reason, detail)


def _file_precision(model: onnx.ModelProto) -> str:
    """The type of the largest weight, or else of the first input."""
    graph, names = model.graph, {"FLOAT16": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64", "INT8": "int8"}
    constants = (
        attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")
    )
    weights = [
        (len(tensor.dims), tensor.ByteSize(), tensor.data_type) for tensor in (*graph.initializer, *constants)
    ]
    data_type = max(weights, default=(0, 0, 0))[2] or next(
        (v.type.tensor_type.elem_type for v in graph.input), 0
    )
    return names.get(onnx.TensorProto.DataType.Name(data_type), "fp32")


@contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot load {source.name}: {error}") from error
