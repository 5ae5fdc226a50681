"""The status page, and what it asks for. These documents change with the page, and are no API."""

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from service import page
from service.api.state import state_of

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home() -> Response:
    return HTMLResponse(page.render(None))


@router.get("/status/plans")
def plans(request: Request) -> Response:
    engine = state_of(request).engine
    snapshot, sources = engine.snapshot, engine.catalog.sources
    served = [(source, snapshot.models[key]) for key, source in sources.items() if key in snapshot.models]
    served.sort(key=lambda pair: (pair[0].name, -int(pair[0].version)))
    return _json(page.plans_document(served, snapshot.gpu.description if snapshot.gpu else ""))


@router.get("/status/traffic")
async def traffic(request: Request) -> Response:
    """The plans are worth asking for again when `revision` changes."""
    state = state_of(request)
    snapshot, served = state.engine.snapshot, state.engine.catalog.sources
    loads = [
        (key.serial, key in served, [program.shape for program in info.plan.later_programs])
        for key, info in snapshot.models.items()
    ]
    return _json(
        {
            "ready": state.engine.ready,
            "revision": hash(repr(loads)) % (1 << 52),
            "set_aside_bytes": snapshot.gpu and snapshot.gpu.l2.set_aside_bytes,
            "models": [
                {"name": n, "version": v, **totals} for (n, v), totals in state.metrics.traffic().items()
            ],
        }
    )


def _json(document: object) -> Response:
    return Response(
        orjson.dumps(document), media_type="application/json", headers={"Cache-Control": "no-store"}
    )
