"""Triton's model repository extension, under /v2/repository."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import ValidationError

from service.api import schemas
from service.api.body import read_body
from service.api.state import state_of
from service.engine.control import ModelControl
from service.errors import RequestError

router = APIRouter()

_BODY: dict[str, Any] = {
    "requestBody": {
        "content": {"application/json": {"schema": schemas.inline_schema(schemas.RepositoryRequest)}}
    }
}


@router.post("/index", openapi_extra=_BODY)
async def index(request: Request) -> list[schemas.RepositoryEntry]:
    """The repositories' models and their states; with `ready`, only those that are served."""
    control, asked = await _read(request)
    entries = (entry for entry in await control.index() if entry.state == "READY" or not asked.ready)
    return [schemas.RepositoryEntry(**entry._asdict()) for entry in entries]


@router.post("/models/{model}/load", openapi_extra=_BODY)
async def load(request: Request, model: str) -> dict[str, str]:
    """Loads a model from its repository, or reloads it without dropping a request."""
    control, asked = await _read(request)
    if asked.parameters:
        raise RequestError(400, "a load takes no parameters; put the config and the files in the repository")
    await control.load(model)
    return {}


@router.post("/models/{model}/unload", openapi_extra=_BODY)
async def unload(request: Request, model: str) -> dict[str, str]:
    """Stops serving a model, and frees its memory and its share of the L2."""
    control, _ = await _read(request)
    await control.unload(model)
    return {}


async def _read(request: Request) -> tuple[ModelControl, schemas.RepositoryRequest]:
    state = state_of(request)
    if not state.control:
        raise RequestError(403, "the repository routes are off; start the server with --model-control")
    # Any web page can make its visitor's browser send a POST to a server on their machine.
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise RequestError(403, "the repository routes take no request from another site's page")
    body = await read_body(request, state.settings.max_body_size)
    try:
        return state.control, schemas.RepositoryRequest.model_validate_json(body.strip() or b"{}")
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the body"
        raise RequestError(
            400, f'{where}: {problem["msg"]}; send no body, or one such as {{"ready": true}}'
        ) from error
