"""The routes under /v2/models/{model} that take image files."""

import base64
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Request, Response

from gpu.errors import InputError
from service.config.units import format_size
from service.ipc.pools import SMALL_BYTES
from service.ipc.view import ServedModel
from service.protocol import schemas
from service.protocol.errors import RequestError, check_classes, over_limit
from service.protocol.http_codec import ResponseBody
from service.protocol.requests import OutputOptions, ParsedRequest
from service.tasks import task as tasks
from service.tasks.answers.classify import TOP_CLASSES, Classify, is_scores
from service.tasks.geometry import Geometry
from service.tasks.preprocess import image_input
from service.worker.body import read_file, read_images
from service.worker.exchange import exchange_of
from service.worker.image_inference import ImageInference
from service.worker.responses import response_of
from service.worker.routes.models import BINARY, inference_of, tensors_response
from service.worker.state import state_of

router = APIRouter()

_FORM = {"schema": {"type": "object", "properties": {"file": BINARY["schema"]}}}
_IMAGE_BODY = {"multipart/form-data": _FORM, "application/octet-stream": BINARY}
_PREDICT_BODY = {**_IMAGE_BODY, "application/json": {"schema": schemas.inline_schema(schemas.PredictRequest)}}
Fraction = Annotated[float | None, Query(ge=0, le=1)]


@router.post(
    "/predict",
    response_model=schemas.PredictResponse,
    responses={200: {"content": {"image/png": {}}}},
    openapi_extra={"requestBody": {"required": True, "content": _PREDICT_BODY}},
)
async def predict(
    request: Request,
    model: str,
    top: Annotated[int | None, Query(ge=1)] = None,
    confidence: Fraction = None,
    iou: Fraction = None,
) -> Response:
    """Runs the model on one image or several, and answers by its task: with classes, boxes, a mask, an image,
    an embedding or text."""
    state = state_of(request)
    with await inference_of(request, model) as inference:
        _check_parameters(request, state.task_of(inference.check()))
        files, served = await read_images(request), await inference.admit()
        task, query = state.task_of(served), tasks.Query(state.settings, top, confidence, iou)
        as_png, effort = _wants_png(request, task, len(files)), task.effort(query)
        if isinstance(task, Classify) and task.classes > 0:
            check_classes(len(files) * min(top or TOP_CLASSES, task.classes), state.settings.max_classes)
        results, limit_bytes = [b""] * len(files), state.settings.max_output_size

        def written(outputs: tasks.Outputs, geometry: Geometry) -> bytes:
            result = task.result(outputs, geometry, query)
            if as_png:
                return base64.b64decode(result[task.png_key])
            size = {"width": geometry.x.length, "height": geometry.y.length}
            return orjson.dumps(size | result, option=orjson.OPT_SERIALIZE_NUMPY)

        async def consume(index: int, outputs: tasks.Outputs, geometry: Geometry) -> None:
            is_slow, is_long = effort != "quick", effort == "long"
            results[index] = await state.compute(lambda: written(outputs, geometry), is_slow, is_long)
            if len(files) > 1 or len(results[index]) > SMALL_BYTES:
                inference.charge(len(results[index]))
            if (nbytes := sum(map(len, results))) > limit_bytes:
                what = f"the results take {format_size(nbytes)} or more"
                raise over_limit(what, format_size(limit_bytes), "--max-output-size", "send fewer images")

        wanted = ParsedRequest({}, dict.fromkeys(task.outputs, OutputOptions()))
        await ImageInference(state, inference, served, wanted, has_json=False).run_each(files, consume)
        if as_png:
            return await response_of(request, ResponseBody([results[0]]), "image/png")
        head = orjson.dumps({"model_name": model, "model_version": served.key.version, "task": task.name})
        listed = [part for result in results for part in (b",", result)][1:]
        return await response_of(request, ResponseBody([head[:-1], b',"results":[', *listed, b"]}"]))


@router.post(
    "/image",
    response_model=schemas.Predictions | schemas.InferResponse,
    openapi_extra={"requestBody": {"required": True, "content": _IMAGE_BODY}},
)
async def image(
    request: Request,
    model: str,
    top: Annotated[int, Query(ge=1)] = TOP_CLASSES,
    binary_data_output: bool = False,
) -> Response:
    """Runs the model on an image. A classifier gives its `top` classes; any other model its outputs. With
    `binary_data_output`, any model gives its outputs as binary tensors."""
    state, is_binary = (
        state_of(request),
        binary_data_output or _accepts_only(request, "application/octet-stream"),
    )
    with await inference_of(request, model) as inference:
        inference.check()
        file, served = await read_file(request), await inference.admit()
        wanted = ParsedRequest({}, dict.fromkeys(served.description.outputs, OutputOptions(is_binary)))
        outputs, geometry = await ImageInference(state, inference, served, wanted).run_one(file)
        if is_binary or not _are_scores(outputs, served):
            return await tensors_response(request, inference, wanted, outputs)
        task, query = Classify(served.description), tasks.Query(state.settings, top)
        answer = await state.compute(
            lambda: orjson.dumps({"model_name": model} | task.result(outputs, geometry, query)),
            task.effort(query) != "quick",
        )
        return Response(answer, media_type="application/json")


def _are_scores(outputs: tasks.Outputs, model: ServedModel) -> bool:
    """Whether the outputs are a classifier's: one float tensor with a row of several scores for each row that
    went in."""
    first, *others = outputs.values()
    rows = image_input(model.description.signature).batch
    is_always = is_scores(model.description.lone_shape or first.shape)
    return not others and is_always and first.dtype.kind == "f" and len(first) == rows and first.shape[1] > 1


def _check_parameters(request: Request, task: tasks.PredictTask) -> None:
    for name in request.query_params if request.scope["query_string"] else ():
        if name not in task.parameters:
            known = f"it takes {', '.join(task.parameters)}" if task.parameters else "leave it out"
            raise InputError(f"the task {task.name} has no parameter {name[:100]!r}; {known}")


def _accepts_only(request: Request, media_type: str) -> bool:
    return exchange_of(request.scope).header(b"accept").partition(";")[0].strip().lower() == media_type


def _wants_png(request: Request, task: tasks.PredictTask, count: int) -> bool:
    if (wants := _accepts_only(request, "image/png")) and not (task.png_key and count == 1):
        raise RequestError(
            406, "a PNG is the answer only for one image and the task image or segment; accept JSON"
        )
    return wants
