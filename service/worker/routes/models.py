"""The routes under /v2/models/{model}, with or without a version."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gpu.graph.tensors import Array
from service.ipc.worker_messages import GetPlan
from service.protocol import schemas
from service.protocol.http_codec import LARGE_JSON_BYTES, json_length, parse_request, write_response
from service.protocol.requests import ParsedRequest
from service.worker import operations
from service.worker.body import read_body
from service.worker.exchange import JSON_LENGTH_HEADER, exchange_of
from service.worker.image_inference import run_request
from service.worker.inference import InferenceRequest
from service.worker.responses import response_of
from service.worker.state import LONG_WORK_BYTES, state_of

router = APIRouter()

BINARY = {"schema": {"type": "string", "format": "binary"}}
_INFER_BODY = {
    "application/json": {"schema": schemas.inline_schema(schemas.InferRequest)},
    "application/octet-stream": BINARY,
}


async def declare_version(version: str) -> None:
    """Declares the path's version in the OpenAPI document. The routes read it from the request."""


@router.post(
    "/infer",
    response_model=schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _INFER_BODY}},
)
async def infer(request: Request, model: str) -> Response:
    """Runs the model on tensors: in JSON, in Triton's binary extension, or in shared memory. An image
    input may be a BYTES tensor of files."""
    with await inference_of(request, model) as inference:
        inference.check()
        body, given = await read_body(request), exchange_of(request.scope).headers.get(JSON_LENGTH_HEADER)
        header_length = None if given is None else given.decode("latin-1")
        served, regions = await inference.admit(), inference.regions
        text_bytes = len(body) if served.interface.takes_strings else json_length(header_length, len(body))
        parsed = await state_of(request).compute(
            lambda: parse_request(body, header_length, served.interface, regions),
            text_bytes > LARGE_JSON_BYTES,
            text_bytes > LONG_WORK_BYTES,
        )
        results = await run_request(state_of(request), inference, served, parsed)
        return await tensors_response(request, inference, parsed, results)


@router.get("", response_model=schemas.ModelMetadata)
async def model_metadata(request: Request, model: str) -> Any:
    """The model's inputs and outputs. -1 is an axis of any length."""
    if model == "stats" and model not in (state := state_of(request)).view.versions and not _version(request):
        # Triton's route for all models' statistics, which a model of that name takes over.
        return JSONResponse(operations.statistics(state, None, None))
    return await operations.model_metadata(state_of(request), model, _version(request))


@router.get("/ready")
async def model_ready(request: Request, model: str) -> dict[str, str | bool]:
    operations.require_ready(state_of(request), model, _version(request))
    return {"name": model, "ready": True}


@router.get("/config")
async def model_config(request: Request, model: str) -> dict[str, Any]:
    """What is served, in the form of Triton's model configuration."""
    return await operations.model_config(state_of(request), model, _version(request))


@router.get("/stats")
async def model_statistics(request: Request, model: str) -> dict[str, Any]:
    """Counts and times since the model was loaded, in the form of Triton's statistics."""
    return operations.statistics(state_of(request), model, _version(request))


@router.get("/plan")
async def plan(request: Request, model: str, device: str | None = None) -> Response:
    """Every step's kernel and buffers, the candidates that lost and why, and the L2 decision."""
    state = state_of(request)
    document = await state.supervisor.call(GetPlan(state.view.find(model, _version(request)), device))
    return Response(document, media_type="application/json")


async def tensors_response(
    request: Request, inference: InferenceRequest, parsed: ParsedRequest, results: dict[str, Array]
) -> Response:
    key, is_slow = inference.key, inference.is_slow_to_write
    body = await state_of(request).compute(
        lambda: write_response(key.name, key.version, parsed, results),
        is_slow,
        is_slow and inference.cost.nbytes > LONG_WORK_BYTES,
    )
    return await response_of(request, body)


def _version(request: Request) -> str | None:
    return request.path_params.get("version")


async def inference_of(request: Request, model: str) -> InferenceRequest:
    state, exchange = state_of(request), exchange_of(request.scope)
    await state.demand(model)
    inference = InferenceRequest(state, model, _version(request), exchange.lease)
    exchange.server_timing = inference.server_timing
    return inference
