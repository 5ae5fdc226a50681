"""The status page and its data. These documents change with the page, and are not a stable API."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from service import page
from service.ipc.worker_messages import GetStatus
from service.worker.state import state_of

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home() -> Response:
    return HTMLResponse(page.render(None))


@router.get("/status/{part}")
async def status(request: Request, part: Literal["plans", "traffic"]) -> Response:
    document = await state_of(request).supervisor.call(GetStatus(part))
    return Response(document, media_type="application/json", headers={"Cache-Control": "no-store"})
