"""The ASGI application: the server's own routes, and one format for every error."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gpu.errors import InputError
from service import __version__
from service.ipc.worker_messages import Scrape
from service.protocol import schemas
from service.protocol.errors import RequestError, server_failed
from service.tasks.answers.classify import TOP_CLASSES
from service.worker import operations
from service.worker.middleware import RequestMiddleware, error_response
from service.worker.routes import images, models, repository, shared_memory, status_page
from service.worker.state import WorkerState, state_of

log = logging.getLogger(__name__)
router = APIRouter()

_RUNS_A_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer|image|predict)")
_PLAIN_QUERY = re.compile(rb"(?:top=([1-9]\d{0,8}))?")


def create_app(state: WorkerState) -> ASGIApp:
    """Builds the application, wrapped in its middleware."""
    errors: dict[int | str, dict[str, object]] = {
        status: {"model": schemas.Error} for status in ("4XX", "5XX")
    }
    app = FastAPIOffline(title="convserve", version=__version__, redoc_url=None, responses=errors)
    versioned = [Depends(models.declare_version)]
    for of_model in (images.router, models.router):
        app.include_router(of_model, prefix="/v2/models/{model}")
        app.include_router(of_model, prefix="/v2/models/{model}/versions/{version}", dependencies=versioned)
    app.include_router(router)
    app.include_router(status_page.router)
    app.include_router(repository.router, prefix="/v2/repository")
    app.include_router(shared_memory.router, prefix="/v2")
    for kind in (RequestError, InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    if state.credentials.key_digests:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return RequestMiddleware(partial(_take_shortcut, app), state)


async def _take_shortcut(app: FastAPI, scope: Scope, receive: Receive, send: Send) -> None:
    """Calls the routes that run a model directly, since FastAPI's layers take longer than they do."""
    path, query = _RUNS_A_MODEL.fullmatch(scope["path"]), _PLAIN_QUERY.fullmatch(scope["query_string"])
    if not (path and query and scope["method"] == "POST"):
        # Every GET route also answers HEAD. uvicorn keeps its own scope, and so leaves the body out.
        return await app({**scope, "method": "GET"} if scope["method"] == "HEAD" else scope, receive, send)
    model, version, route = path.groups()
    scope["path_params"], request = {"version": version}, Request(scope)
    try:
        if route == "infer":
            response = await models.infer(request, model)
        elif route == "image":
            response = await images.image(request, model, int(query[1] or TOP_CLASSES))
        else:
            response = await images.predict(request, model, int(query[1]) if query[1] else None)
    except Exception as error:
        if not isinstance(error, RequestError | InputError):
            log.exception("A request failed")
        response = await _explain(request, error)
    return await response(scope, receive, send)


@router.get("/v2", response_model=schemas.ServerMetadata)
async def server_metadata(request: Request) -> Any:
    return operations.server_metadata(state_of(request))


@router.get("/v2/health/live")
async def live(request: Request) -> dict[str, bool]:
    operations.require_live(state_of(request))
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(request: Request) -> dict[str, bool]:
    operations.require_ready(state_of(request))
    return {"ready": True}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    text, content_type = await state_of(request).supervisor.call(Scrape(request.headers.get("accept", "")))
    return Response(text, headers={"Content-Type": content_type})


async def _explain(request: Request, error: Exception) -> Response:
    """Turns any exception into a JSON error response."""
    headers: Mapping[str, str] | None = None
    match error:
        case RequestError(status=status):
            message = str(error)
        case InputError():
            status, message = 400, str(error)
        case RequestValidationError():
            problem = error.errors()[0]
            status, message = 400, f"{problem['loc'][-1]}: {problem['msg']}"
        case HTTPException(status_code=status, headers=headers):
            message = (
                f"{error.detail}: {request.method} {request.scope['path'][:200]}; /docs lists the routes"
            )
        case _:
            status, message = 500, str(server_failed())
    return error_response(status, message, headers)
