"""The routes under /v2/models/{model}, with or without a version."""

from contextlib import suppress
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from gpu.graph.tensors import Array
from service.ipc import counters
from service.ipc.view import ServedModel
from service.ipc.worker_messages import GetPlan
from service.protocol import schemas
from service.protocol.errors import UndecodableError
from service.protocol.http_codec import HEADER_LENGTH, json_length, parse_request, write_response
from service.protocol.requests import OutputOptions, ParsedRequest
from service.tasks import images, jpeg, preprocess
from service.tasks.classify import class_scores, top_classes
from service.worker import operations
from service.worker.body import compressed, read_body, read_file
from service.worker.exchange import exchange_of
from service.worker.inference import InferenceRequest
from service.worker.state import WorkerState, state_of

router = APIRouter()

TOP_CLASSES = 5
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_INFER_BODY = {
    "application/json": {"schema": schemas.inline_schema(schemas.InferRequest)},
    "application/octet-stream": _BINARY,
}
_IMAGE_BODY = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY["schema"]}}},
    "application/octet-stream": _BINARY,
}
# Reading this much JSON, or checking this much JPEG, takes a millisecond or two: too long for the event loop.
_LARGE_JSON_BYTES, _LARGE_JPEG_BYTES = 100_000, 200_000


async def declare_version(version: str) -> None:
    """Declares the path's version in the OpenAPI document. The routes read it from the request."""


@router.post(
    "/infer",
    response_model=schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _INFER_BODY}},
)
async def infer(request: Request, model: str) -> Response:
    """Runs the model on tensors: in JSON, in Triton's binary extension, or in shared memory."""
    with _inference(request, model) as inference:
        inference.check()
        body, header_length = await read_body(request), request.headers.get(HEADER_LENGTH)
        served, regions = inference.admit(), inference.regions
        parsed = await state_of(request).compute(
            lambda: parse_request(body, header_length, served.signature, regions),
            json_length(header_length, len(body)) > _LARGE_JSON_BYTES,
        )
        results = await inference.infer(served, parsed)
        return await compressed(request, write_response(model, served.key.version, parsed, results))


@router.post(
    "/image",
    response_model=schemas.Predictions | schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _IMAGE_BODY}},
)
async def image(request: Request, model: str, top: Annotated[int, Query(ge=1)] = TOP_CLASSES) -> Response:
    """Runs the model on an image. A classifier gives its `top` classes; any other model its outputs."""
    with _inference(request, model) as inference:
        inference.check()
        data, served = await read_file(request), inference.admit()
        parsed, results = await _run_image(state_of(request), inference, served, data)
        [x] = parsed.inputs.values()
        if (scores := class_scores(results, x.shape[0])) is None:
            return await compressed(request, write_response(model, served.key.version, parsed, results))
        predictions = top_classes(scores, served.gives_probabilities, served.labels, top)
        return Response(
            orjson.dumps({"model_name": model, "predictions": predictions}), media_type="application/json"
        )


@router.get("", response_model=schemas.ModelMetadata)
async def model_metadata(request: Request, model: str) -> Any:
    """The model's inputs and outputs. -1 is an axis of any length."""
    if model == "stats" and model not in (state := state_of(request)).view.versions and not _version(request):
        # Triton's route for all models' statistics, which a model of that name takes over.
        return JSONResponse(operations.statistics(state, None, None))
    return operations.model_metadata(state_of(request), model, _version(request))


@router.get("/ready")
async def model_ready(request: Request, model: str) -> dict[str, str | bool]:
    operations.require_ready(state_of(request), model, _version(request))
    return {"name": model, "ready": True}


@router.get("/config")
async def model_config(request: Request, model: str) -> dict[str, Any]:
    """What is served, in the form of Triton's model configuration."""
    return operations.model_config(state_of(request), model, _version(request))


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


def _version(request: Request) -> str | None:
    return request.path_params.get("version")


def _inference(request: Request, model: str) -> InferenceRequest:
    return InferenceRequest(state_of(request), model, _version(request), exchange_of(request.scope).lease)


async def _run_image(
    state: WorkerState, inference: InferenceRequest, model: ServedModel, data: memoryview
) -> tuple[ParsedRequest, dict[str, Array]]:
    """Runs the model on an encoded image, decoded on the GPU where possible and otherwise here."""
    target = preprocess.image_input(model.signature)
    outputs = {spec.name: OutputOptions() for spec in model.signature.outputs}
    is_large = len(data) > _LARGE_JPEG_BYTES
    if model.decodes_jpeg and (
        encoded := await state.compute(lambda: jpeg.for_gpu(data, target, model.image), is_large)
    ):
        with suppress(UndecodableError):
            results = await inference.infer(model, parsed := ParsedRequest({target.name: encoded}, outputs))
            inference.count(counters.GPU_IMAGES)
            return parsed, results
    tensor = await state.compute(
        lambda: preprocess.to_tensor(images.decode(bytes(data)), target, model.image)
    )
    inference.count(counters.CPU_IMAGES)
    return (parsed := ParsedRequest({target.name: tensor}, outputs)), await inference.infer(model, parsed)
