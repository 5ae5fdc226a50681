"""The application: the server's own routes, and one shape for every error."""

from collections.abc import Mapping

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from gpu.errors import InputError
from service import __version__
from service.api import model_routes, page_routes, repository_routes, schemas
from service.api.state import State, state_of
from service.errors import RequestError, unavailable

router = APIRouter()


def create_app(state: State) -> FastAPI:
    errors: dict[int | str, dict[str, object]] = {
        status: {"model": schemas.Error} for status in ("4XX", "5XX")
    }
    app = FastAPI(title="convserve", version=__version__, redoc_url=None, responses=errors)
    app.state.convserve = state
    app.include_router(router)
    app.include_router(page_routes.router)
    app.include_router(repository_routes.router, prefix="/v2/repository")
    app.include_router(model_routes.router, prefix="/v2/models/{model}")
    versioned = [Depends(model_routes.check_version)]
    app.include_router(
        model_routes.router, prefix="/v2/models/{model}/versions/{version}", dependencies=versioned
    )
    for kind in (RequestError, InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    return app


@router.get("/v2")
async def server_metadata(request: Request) -> schemas.ServerMetadata:
    extensions = ["binary_tensor_data", *(["model_repository"] if state_of(request).control else [])]
    return schemas.ServerMetadata(name="convserve", version=__version__, extensions=extensions)


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(request: Request) -> dict[str, bool]:
    if not state_of(request).engine.ready:
        raise unavailable("the engine is loading its models")
    return {"ready": True}


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(state_of(request).metrics.registry), headers={"Content-Type": content_type})


async def _explain(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    match error:
        case RequestError(status=status):
            message, headers = str(error), {"Retry-After": "1"} if status == 503 else None
        case InputError():
            status, message = 400, str(error)
        case RequestValidationError():
            problem = error.errors()[0]
            status, message = 400, f"{problem['loc'][-1]}: {problem['msg']}"
        case HTTPException(status_code=status, headers=headers):
            message = f"{error.detail}: {request.method} {request.url.path[:200]}; /docs lists the routes"
        case _:
            status, message = 500, "the server failed; its log has the details"
    return JSONResponse({"error": message}, status, headers)
