"""Clients' regions of /dev/shm. The supervisor keeps each file open, so a new process finds the same one."""

import asyncio
import os
import stat
from pathlib import Path

from service.ipc.engine_messages import SetRegions
from service.ipc.memory import Region
from service.ipc.worker_messages import RegisterRegion
from service.protocol.errors import RequestError
from service.supervisor.process_group import ProcessGroup

MAX_REGIONS = 1024
_FOLDER = Path("/dev/shm")


async def register(group: ProcessGroup, request: RegisterRegion) -> None:
    """Registers a client's region with the engines, then with the workers."""
    async with group.changing():
        if request.name in group.regions:
            raise RequestError(400, f"a region {request.name!r} is registered already; unregister it first")
        if len(group.regions) == MAX_REGIONS:
            raise RequestError(400, f"{MAX_REGIONS} regions are registered, which is the limit")
        path = f"/proc/{os.getpid()}/fd/{await asyncio.to_thread(_open, request)}"
        region = Region(
            next(group.catalog.serials), request.name, request.key, request.offset, request.nbytes, path
        )
        await group.execute(SetRegions((*group.regions.values(), region)))
        group.regions = {**group.regions, region.name: region}
        await group.publish()


async def unregister(group: ProcessGroup, name: str | None) -> None:
    """Unregisters a region, or all of them, and returns once nothing reads or writes there. As in Triton, an
    unknown name is no error."""
    async with group.lock:
        if not (gone := [region for region in group.regions.values() if name in (None, region.name)]):
            return
        group.regions = {key: region for key, region in group.regions.items() if region not in gone}
        await group.retire([region.serial for region in gone])
        await group.execute(SetRegions(tuple(group.regions.values())))
        for region in gone:
            os.close(int(Path(region.path).name))


def _open(request: RegisterRegion) -> int:
    """Opens and checks the region's file, and returns its descriptor."""
    name, end = request.key.removeprefix("/"), request.offset + request.nbytes
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise RequestError(400, f"the key must name a file in {_FOLDER}, such as /input")
    path, descriptor = _FOLDER / name, None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size < end:
            raise RequestError(400, f"the region ends at byte {end}, but {path} has {status.st_size}")
        # A page that a small /dev/shm has no room for would be a SIGBUS when it is first touched.
        os.posix_fallocate(descriptor, request.offset, request.nbytes)
        return os.dup(descriptor)
    except OSError as error:
        advice = f"the client and the server must share a {_FOLDER} that has room for it"
        raise RequestError(400, f"cannot use {path}: {error.strerror}; {advice}") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)
