"""The routes under /v2/models/{model}, with or without a version."""

from collections.abc import Sequence
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from gpu.graph.onnx_file import DYNAMIC, TensorSpec
from gpu.plan.report import plan_document
from service.api import pictures, preprocess, schemas
from service.api.body import read_body, read_file
from service.api.predictions import top_classes
from service.api.protocol import HEADER_LENGTH, Call, parse_request, write_response
from service.api.state import state_of, visiting
from service.errors import RequestError, unavailable
from service.tensors import DATATYPES

router = APIRouter()

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_INFER_BODY = {
    "application/json": {"schema": schemas.inline_schema(schemas.InferRequest)},
    "application/octet-stream": _BINARY,
}
_IMAGE_BODY = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY["schema"]}}},
    "application/octet-stream": _BINARY,
}
# JSON of this size takes about a millisecond, which is too long to hold the event loop.
_LARGE_JSON_BYTES = 100_000


async def check_version(request: Request, model: str, version: str) -> None:
    state_of(request).engine.catalog.find(model, version)


@router.get("")
async def model_metadata(request: Request, model: str) -> schemas.ModelMetadata:
    """The model's inputs and outputs. -1 is an axis of any length."""
    state = state_of(request)
    signature = state.engine.info(state.find(request)).signature
    return schemas.ModelMetadata(
        name=model,
        versions=[key.version for key in state.engine.catalog.versions(model)],
        platform="onnx_onnxv1",
        inputs=_tensors(signature.inputs),
        outputs=_tensors(signature.outputs),
    )


@router.get("/ready")
async def model_ready(request: Request, model: str) -> dict[str, str | bool]:
    state = state_of(request)
    state.engine.info(state.find(request))
    if not state.engine.ready:
        raise unavailable("the engine is restarting")
    return {"name": model, "ready": True}


@router.post(
    "/infer",
    response_model=schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _INFER_BODY}},
)
async def infer(request: Request, model: str) -> Response:
    """Runs the model on tensors, in JSON or in Triton's binary extension."""
    with visiting(request) as visit:
        body = await read_body(request, state_of(request).settings.max_body_size)
        source, info = visit.admit()
        header_length = request.headers.get(HEADER_LENGTH)
        if header_length is None and len(body) > _LARGE_JSON_BYTES:
            call = await run_in_threadpool(parse_request, body, None, info.signature)
        else:
            call = parse_request(body, header_length, info.signature)
        return write_response(source, call, await visit.infer(call))


@router.post(
    "/image",
    response_model=schemas.Predictions | schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _IMAGE_BODY}},
)
async def image(request: Request, model: str, top: Annotated[int, Query(ge=1)] = 5) -> Response:
    """Runs the model on a picture. A classifier gives its `top` classes; any other model its outputs."""
    with visiting(request) as visit:
        data = await read_file(request, state_of(request).settings.max_body_size)
        source, info = visit.admit()
        target = preprocess.image_input(info.signature)
        tensor = await run_in_threadpool(
            lambda: preprocess.to_tensor(pictures.decode(data), target, source.image)
        )
        call = Call({target.name: tensor}, {spec.name: False for spec in info.signature.outputs})
        results = await visit.infer(call)
        [first, *others] = results.values()
        if (
            others
            or first.ndim != 2
            or first.dtype.kind != "f"
            or len(first) != len(tensor)
            or first.shape[1] < 2
        ):
            return write_response(source, call, results)
        predictions = top_classes(first[0], info.gives_probabilities, source.labels, top)
        answer = schemas.Predictions(model_name=model, predictions=predictions)
        return Response(answer.model_dump_json(), media_type="application/json")


@router.get("/plan")
async def plan(request: Request, model: str, device: str | None = None) -> Response:
    """Every step's kernel and buffers, the candidates that lost and why, and the L2 decision."""
    state = state_of(request)
    planned = state.engine.info(state.find(request)).plan
    if device not in (None, planned.device):
        raise RequestError(404, f"{model} runs on {planned.device} alone")
    body = await run_in_threadpool(lambda: orjson.dumps(plan_document(planned)))
    return Response(body, media_type="application/json")


def _tensors(specs: Sequence[TensorSpec]) -> list[schemas.TensorMetadata]:
    return [
        schemas.TensorMetadata(
            name=spec.name,
            datatype=DATATYPES[spec.dtype],
            shape=[DYNAMIC] if spec.dims is None else list(spec.dims),
        )
        for spec in specs
    ]
