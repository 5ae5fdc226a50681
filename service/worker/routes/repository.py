"""Triton's model repository extension, under /v2/repository."""

from typing import Any

from fastapi import APIRouter, Depends, Request

from service.protocol import schemas
from service.worker import operations
from service.worker.body import read_document
from service.worker.cross_site import refuse_other_sites
from service.worker.state import state_of

router = APIRouter(dependencies=[Depends(refuse_other_sites)])

_BODY = schemas.json_body(schemas.RepositoryRequest)


@router.post("/index", openapi_extra=_BODY, response_model=list[schemas.RepositoryEntry])
async def index(request: Request) -> Any:
    """The repositories' models and their states; with `ready`, only those that are served."""
    return await operations.repository_index(state_of(request), (await _read(request)).ready)


@router.post("/models/{model}/load", openapi_extra=_BODY)
async def load(request: Request, model: str) -> dict[str, str]:
    """Loads a model from its repository, or reloads it without dropping a request."""
    await operations.change_model(state_of(request), "load", model, (await _read(request)).parameters)
    return {}


@router.post("/models/{model}/unload", openapi_extra=_BODY)
async def unload(request: Request, model: str) -> dict[str, str]:
    """Stops serving a model, and frees its memory and its share of the L2."""
    await operations.change_model(state_of(request), "unload", model, (await _read(request)).parameters)
    return {}


async def _read(request: Request) -> schemas.RepositoryRequest:
    return await read_document(request, schemas.RepositoryRequest, 'no body, or one such as {"ready": true}')
