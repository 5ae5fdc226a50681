"""The operations other than inference that HTTP and gRPC share. Documents use the protocol's field names."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpu.graph.onnx_file import DYNAMIC, TensorSpec
from service import __version__
from service.ipc import counters, worker_messages
from service.ipc.view import ModelKey
from service.protocol import schemas
from service.protocol.errors import RequestError, unavailable
from service.protocol.interface import Reshape, TensorConfig, data_type
from service.protocol.tensors import DATATYPES
from service.worker.state import WorkerState

Document = dict[str, Any]
_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "statistics")


def require_live(state: WorkerState) -> None:
    if not state.view.live:
        raise RequestError(503, "the server has given up restarting a process; its log says why", "failed")


def require_ready(state: WorkerState, model: str | None = None, version: str | None = None) -> None:
    """Raises RequestError unless the server, and the model if one is named, can take requests."""
    if model is not None:
        state.view.model(model, version)
    require_live(state)
    if state.view.draining:
        raise unavailable("the server is stopping")
    if not state.dispatcher.links:
        raise unavailable("the engine is loading its models")


def is_ready(state: WorkerState, model: str | None = None, version: str | None = None) -> bool:
    try:
        require_ready(state, model, version)
    except RequestError:
        return False
    return True


def server_metadata(state: WorkerState) -> Document:
    switches = {
        "model_repository": state.settings.model_control,
        "system_shared_memory": state.settings.client_shared_memory,
    }
    extensions = [*_EXTENSIONS, *(name for name, is_on in switches.items() if is_on)]
    return {"name": "convserve", "version": __version__, "extensions": extensions}


async def model_metadata(state: WorkerState, name: str, version: str | None) -> Document:
    def tensors(specs: Sequence[TensorSpec]) -> list[Document]:
        return [{"name": s.name, "datatype": DATATYPES[s.dtype], "shape": _dims(s)} for s in specs]

    await state.demand(name)
    signature = state.view.model(name, version).interface.shown
    return {
        "name": name,
        "versions": [key.version for key in state.view.versions[name]],
        "platform": "onnx_onnxv1",
        "inputs": tensors(signature.inputs),
        "outputs": tensors(signature.outputs),
    }


async def model_config(state: WorkerState, name: str, version: str | None) -> Document:
    """Builds Triton's model configuration. As there, a model that batches has no batch axis in its `dims`,
    and any other has a `max_batch_size` of 0."""
    await state.demand(name)
    model = state.view.model(name, version)
    interface, config, is_batched = model.interface, model.interface.config, model.interface.has_batch_axis
    has_one_row = any((spec.dims or ())[:1] == (1,) for spec in interface.required.inputs)

    def tensor(spec: TensorSpec, reshape: Reshape | None) -> Document:
        document: Document = {
            "name": spec.name,
            "data_type": data_type(spec),
            "dims": _dims(spec)[is_batched:],
        }
        is_reshaped = reshape and reshape.client == spec.dims
        return document | (
            {"reshape": {"shape": list(reshape.file[is_batched:])}} if reshape and is_reshaped else {}
        )

    def configured(spec: TensorSpec, tensors: Sequence[TensorConfig]) -> TensorConfig:
        return next((each for each in tensors if each.name == spec.name), TensorConfig(spec.name))

    def input_of(spec: TensorSpec) -> Document:
        more = {"format": configured(spec, config.inputs).format, "optional": spec.name in config.defaults}
        return tensor(spec, interface.input_reshapes.get(spec.name)) | more

    def output_of(spec: TensorSpec) -> Document:
        more = {"label_filename": configured(spec, config.outputs).label_filename}
        return tensor(spec, interface.output_reshapes.get(spec.name)) | more

    def instance(device: str) -> Document:
        kind, _, number = device.partition(".")[0].partition(":")
        return {
            "name": device,
            "count": 1,
            "kind": "KIND_CPU" if kind == "cpu" else "KIND_GPU",
            "gpus": [int(number)] if number else [],
        }

    batching = {"max_queue_delay_microseconds": round(model.max_delay_seconds * 1e6)}
    return {
        "name": name,
        "platform": "onnx_onnxv1",
        "backend": "convserve",
        "version_policy": {"specific": {"versions": [int(key.version) for key in state.view.versions[name]]}},
        "max_batch_size": (1 if has_one_row else model.max_rows) * is_batched,
        "input": [input_of(spec) for spec in interface.shown.inputs],
        "output": [output_of(spec) for spec in interface.shown.outputs],
        "parameters": {key: {"string_value": value} for key, value in config.parameters.items()},
        "instance_group": [instance(device) for device in model.devices],
        **({"dynamic_batching": batching} if model.takes_rows and is_batched else {}),
    }


def statistics(state: WorkerState, name: str | None, version: str | None) -> Document:
    """Builds Triton's statistics. With no name they cover every model, and with no version every version."""
    keys = list(state.view.loaded)
    if name is not None:
        found = state.view.find(name, version)
        keys = [found] if version else list(state.view.versions[name])
    return {"model_stats": [_statistics(state, key) for key in keys]}


async def repository_index(state: WorkerState, only_ready: bool) -> list[Document]:
    _require_control(state)
    entries: list[Document] = await state.supervisor.call(worker_messages.ListRepositories(only_ready))
    return entries


async def change_model(
    state: WorkerState, action: Literal["load", "unload"], name: str, parameters: Mapping[str, Any] | None
) -> None:
    _require_control(state)
    if parameters and action == "load":
        raise RequestError(400, "a load takes no parameters; put the config and the files in the repository")
    await state.supervisor.call(worker_messages.ChangeModel(action, name))


def region_status(state: WorkerState, name: str | None) -> list[Document]:
    _require_shared_memory(state)
    found = [region for region in state.view.regions.values() if name in (None, region.name)]
    if name is not None and not found:
        raise RequestError(404, f"no shared memory region {name[:100]!r} is registered")
    return [{"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.nbytes} for r in found]


async def register_region(state: WorkerState, name: str, region: schemas.RegionRequest) -> None:
    _require_shared_memory(state)
    if not 0 < len(name) < 256:
        raise RequestError(400, "a region's name has from 1 to 255 characters")
    await state.supervisor.call(
        worker_messages.RegisterRegion(name, region.key, region.offset, region.byte_size)
    )


async def unregister_region(state: WorkerState, name: str | None) -> None:
    _require_shared_memory(state)
    await state.supervisor.call(worker_messages.UnregisterRegion(name))


def _require_control(state: WorkerState) -> None:
    if not state.settings.model_control:
        raise RequestError(403, "the repository routes are off; start the server with --model-control")


def _require_shared_memory(state: WorkerState) -> None:
    if not state.settings.client_shared_memory:
        raise RequestError(403, "shared memory is off; start the server with --client-shared-memory")


def _dims(spec: TensorSpec) -> list[int]:
    return [DYNAMIC] if spec.dims is None else list(spec.dims)


def _statistics(state: WorkerState, key: ModelKey) -> Document:
    """Builds one version's statistics. Copies overlap other batches' kernels, so they count as
    `compute_infer`."""
    totals = state.shared_counters.totals(key.slot)
    failures = sum(int(totals[cell]) for outcome, cell in counters.OUTCOMES.items() if outcome != "ok")
    ran = counters.QUEUE_SECONDS.count(totals)
    durations = {
        "success": (counters.REQUEST_SECONDS.count(totals), counters.REQUEST_SECONDS.total(totals)),
        "fail": (failures, totals[counters.FAILED_SECONDS]),
        "queue": (ran, counters.QUEUE_SECONDS.total(totals)),
        "compute_input": (ran, 0),
        "compute_infer": (ran, totals[counters.CALLER_SECONDS]),
        "compute_output": (ran, 0),
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return {
        "name": key.name,
        "version": key.version,
        "last_inference": int(totals[counters.LAST_REQUEST_TIME] * 1e3),
        "inference_count": int(counters.BATCH_SIZE.total(totals)),
        "execution_count": counters.BATCH_SIZE.count(totals),
        "inference_stats": {
            name: {"count": n, "ns": int(seconds * 1e9)} for name, (n, seconds) in durations.items()
        },
        "batch_stats": [],
        "memory_usage": [],
    }
