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
from service.protocol.http_codec import (
    HEADER_LENGTH,
    LARGE_JSON_BYTES,
    json_length,
    parse_request,
    write_response,
)
from service.protocol.requests import OutputOptions, ParsedRequest
from service.tasks import jpeg, preprocess
from service.tasks.classify import class_scores, top_classes
from service.worker import operations
from service.worker.body import read_body, read_file
from service.worker.exchange import exchange_of
from service.worker.image_decoding import image_tensor
from service.worker.inference import InferenceRequest
from service.worker.output_limits import check_classes
from service.worker.responses import response_of
from service.worker.state import LONG_WORK_BYTES, WorkerState, state_of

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
# Checking this much JPEG, or ranking this many classes, takes a millisecond or two: too long for the event
# loop.
_LARGE_JPEG_BYTES, _MANY_CLASSES, _MANY_PREDICTIONS = 200_000, 50_000, 1000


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
        text_bytes = len(body) if served.interface.takes_strings else json_length(header_length, len(body))
        parsed = await state_of(request).compute(
            lambda: parse_request(body, header_length, served.interface, regions),
            text_bytes > LARGE_JSON_BYTES,
            text_bytes > LONG_WORK_BYTES,
        )
        return await _tensors_response(request, inference, parsed, await inference.infer(served, parsed))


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
        *_, x = parsed.inputs.values()
        if (scores := class_scores(results, x.shape[0])) is None:
            return await _tensors_response(request, inference, parsed, results)
        check_classes(count := min(top, len(scores)), state_of(request).settings)
        [labels] = served.labels.values()

        def answer() -> bytes:
            predictions = top_classes(scores, served.gives_probabilities, labels, top)
            return orjson.dumps({"model_name": model, "predictions": predictions})

        is_slow = len(scores) > _MANY_CLASSES or count > _MANY_PREDICTIONS
        return Response(await state_of(request).compute(answer, is_slow), media_type="application/json")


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


async def _tensors_response(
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


def _inference(request: Request, model: str) -> InferenceRequest:
    return InferenceRequest(state_of(request), model, _version(request), exchange_of(request.scope).lease)


async def _run_image(
    state: WorkerState, inference: InferenceRequest, model: ServedModel, data: memoryview
) -> tuple[ParsedRequest, dict[str, Array]]:
    """Runs the model on an encoded image, decoded on the GPU where possible and otherwise here."""
    target = preprocess.image_input(model.interface.required)
    outputs = {spec.name: OutputOptions() for spec in model.interface.signature.outputs}
    is_large = len(data) > _LARGE_JPEG_BYTES
    if model.decodes_jpeg and (
        encoded := await state.compute(
            lambda: jpeg.for_gpu(data, target, model.image, state.settings.image_limits), is_large
        )
    ):
        with suppress(UndecodableError):
            results = await inference.infer(model, parsed := ParsedRequest({target.name: encoded}, outputs))
            inference.count(counters.GPU_IMAGES)
            return parsed, results
    tensor = await image_tensor(state, data, target, model.image)
    inference.count(counters.CPU_IMAGES)
    parsed = ParsedRequest({**model.interface.config.defaults, target.name: tensor}, outputs)
    return parsed, await inference.infer(model, parsed)
