"""Triton's system shared memory extension."""

from typing import Any

from fastapi import APIRouter, Depends, Request

from service.protocol import schemas
from service.worker import operations
from service.worker.body import read_document
from service.worker.cross_site import refuse_other_sites
from service.worker.state import state_of

router = APIRouter(dependencies=[Depends(refuse_other_sites)])


@router.get("/systemsharedmemory/status", response_model=list[schemas.RegionStatus])
async def all_regions(request: Request) -> Any:
    return operations.region_status(state_of(request), None)


@router.get("/systemsharedmemory/region/{region}/status", response_model=list[schemas.RegionStatus])
async def one_region(request: Request, region: str) -> Any:
    return operations.region_status(state_of(request), region)


@router.post(
    "/systemsharedmemory/region/{region}/register", openapi_extra=schemas.json_body(schemas.RegionRequest)
)
async def register(request: Request, region: str) -> dict[str, str]:
    """Gives a name to a part of a file in /dev/shm, for tensors to be read from and written to."""
    asked = await read_document(
        request, schemas.RegionRequest, '{"key": "/input", "offset": 0, "byte_size": 64}'
    )
    await operations.register_region(state_of(request), region, asked)
    return {}


@router.post("/systemsharedmemory/region/{region}/unregister")
async def unregister(request: Request, region: str) -> dict[str, str]:
    """Unregisters a region. It answers once the requests that use the region are answered."""
    await operations.unregister_region(state_of(request), region)
    return {}


@router.post("/systemsharedmemory/unregister")
async def unregister_all(request: Request) -> dict[str, str]:
    await operations.unregister_region(state_of(request), None)
    return {}


@router.post("/cudasharedmemory/unregister", include_in_schema=False)
async def unregister_cuda() -> dict[str, str]:
    """Does nothing. There are no CUDA regions, but Triton's clients clear both kinds together."""
    return {}
