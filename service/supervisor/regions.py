"""Clients' regions of /dev/shm. The supervisor keeps each file open, so a new process finds the same one."""

import asyncio
import os
import stat
from pathlib import Path

from service.ipc.engine_messages import KeepRegions
from service.ipc.memory import Region
from service.ipc.worker_messages import RegisterRegion
from service.protocol.errors import RequestError
from service.supervisor.process_group import Crew

MOST_REGIONS = 1024
_FOLDER = Path("/dev/shm")


async def register(crew: Crew, asked: RegisterRegion) -> None:
    async with crew.changing():
        if asked.name in crew.regions:
            raise RequestError(400, f"a region {asked.name!r} is registered already; unregister it first")
        if len(crew.regions) == MOST_REGIONS:
            raise RequestError(400, f"{MOST_REGIONS} regions are registered, which is the limit")
        path = f"/proc/{os.getpid()}/fd/{await asyncio.to_thread(_open, asked)}"
        region = Region(next(crew.catalog.serials), asked.name, asked.key, asked.offset, asked.nbytes, path)
        await crew.order(KeepRegions((*crew.regions.values(), region)))
        crew.regions = {**crew.regions, region.name: region}
        await crew.publish()


async def unregister(crew: Crew, name: str | None) -> None:
    """It returns once nothing reads or writes the region. As in Triton, an unknown name is no error."""
    async with crew.lock:
        if not (gone := [region for region in crew.regions.values() if name in (None, region.name)]):
            return
        crew.regions = {key: region for key, region in crew.regions.items() if region not in gone}
        await crew.retire([region.serial for region in gone])
        await crew.order(KeepRegions(tuple(crew.regions.values())))
        for region in gone:
            os.close(int(Path(region.path).name))


def _open(asked: RegisterRegion) -> int:
    name, end = asked.key.removeprefix("/"), asked.offset + asked.nbytes
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise RequestError(400, f"the key must name a file in {_FOLDER}, such as /input")
    path, descriptor = _FOLDER / name, None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size < end:
            raise RequestError(400, f"the region ends at byte {end}, but {path} has {status.st_size}")
        # A page that a small /dev/shm has no room for would be a SIGBUS when it is first touched.
        os.posix_fallocate(descriptor, asked.offset, asked.nbytes)
        return os.dup(descriptor)
    except OSError as error:
        advice = f"the client and the server must share a {_FOLDER} that has room for it"
        raise RequestError(400, f"cannot use {path}: {error.strerror}; {advice}") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)
