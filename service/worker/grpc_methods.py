"""The methods of the inference service. Each is named after its RPC, and returns a message or its fields."""

from collections.abc import Awaitable, Callable
from typing import Any

from service.protocol import grpc_codec, schemas
from service.worker import operations
from service.worker.grpc_flow import StreamFlow, UnaryFlow
from service.worker.image_inference import run_request
from service.worker.inference import InferenceRequest
from service.worker.operations import Document
from service.worker.state import LONG_WORK_BYTES, WorkerState

# Lists of typed values of this size take about a millisecond to read.
_LARGE_CONTENTS_BYTES = 50_000


async def model_infer(state: WorkerState, message: Any, nbytes: int, flow: UnaryFlow | StreamFlow) -> Any:
    """Runs one ModelInferRequest, whose size on the wire was `nbytes`."""
    lease = flow.lease
    try:
        await state.demand(message.model_name)
        with InferenceRequest(state, message.model_name, message.model_version or None, lease) as inference:
            state.pools.charge(nbytes, lease)
            model, regions = await inference.admit(), inference.regions
            is_slow = nbytes > _LARGE_CONTENTS_BYTES and (
                not message.raw_input_contents or model.interface.takes_strings
            )
            parsed = await state.compute(
                lambda: grpc_codec.parse_request(message, model.interface, regions),
                is_slow,
                nbytes > LONG_WORK_BYTES,
            )
            results = await run_request(
                state, inference, model, parsed, has_json=False, before_large=flow.wait
            )
            return await state.compute(
                lambda: grpc_codec.write_response(model.key.name, model.key.version, parsed, results),
                inference.is_slow_to_write or inference.cost.nbytes > LONG_WORK_BYTES,
                is_long=True,
            )
    finally:
        lease.release()


async def server_live(state: WorkerState, message: Any) -> Document:
    return {"live": state.view.live}


async def server_ready(state: WorkerState, message: Any) -> Document:
    return {"ready": operations.is_ready(state)}


async def model_ready(state: WorkerState, message: Any) -> Document:
    return {"ready": operations.is_ready(state, message.name, message.version or None)}


async def server_metadata(state: WorkerState, message: Any) -> Document:
    return operations.server_metadata(state)


async def model_metadata(state: WorkerState, message: Any) -> Document:
    return await operations.model_metadata(state, message.name, message.version or None)


async def model_config(state: WorkerState, message: Any) -> Document:
    return {"config": await operations.model_config(state, message.name, message.version or None)}


async def model_statistics(state: WorkerState, message: Any) -> Document:
    return operations.statistics(state, message.name or None, message.version or None)


async def repository_index(state: WorkerState, message: Any) -> Document:
    return {"models": await operations.repository_index(state, message.ready)}


async def repository_model_load(state: WorkerState, message: Any) -> None:
    await operations.change_model(state, "load", message.model_name, message.parameters)


async def repository_model_unload(state: WorkerState, message: Any) -> None:
    await operations.change_model(state, "unload", message.model_name, message.parameters)


async def system_shared_memory_status(state: WorkerState, message: Any) -> Document:
    return {
        "regions": {
            region["name"]: region for region in operations.region_status(state, message.name or None)
        }
    }


async def system_shared_memory_register(state: WorkerState, message: Any) -> None:
    fields = {"key": message.key, "offset": message.offset, "byte_size": message.byte_size}
    region = schemas.checked(lambda: schemas.RegionRequest.model_validate(fields), "a key and a byte_size")
    await operations.register_region(state, message.name, region)


async def system_shared_memory_unregister(state: WorkerState, message: Any) -> None:
    await operations.unregister_region(state, message.name or None)


async def cuda_shared_memory_unregister(state: WorkerState, message: Any) -> None:
    """Does nothing. There are no CUDA regions, but Triton's clients clear both kinds together."""


# Every method but inference, by its RPC's name.
METHODS: dict[str, Callable[[WorkerState, Any], Awaitable[Document | None]]] = {
    method.__name__.title().replace("_", ""): method
    for method in (
        server_live, server_ready, server_metadata, model_ready, model_metadata, model_config,
        model_statistics, repository_index, repository_model_load, repository_model_unload,
        system_shared_memory_status, system_shared_memory_register, system_shared_memory_unregister,
        cuda_shared_memory_unregister,
    )
}  # fmt: skip
