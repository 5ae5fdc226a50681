"""Listens on the ports. The supervisor accepts every HTTP connection itself, so none is refused while a
worker is replaced."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gpu.errors import UserError
from service.ipc.counters import SharedCounters
from service.supervisor.process_group import ProcessGroup

log = logging.getLogger(__name__)

_BACKLOG = 4096
# A worker whose heartbeat has stopped for this long gets a connection only if all workers' have.
_SUSPECT_SECONDS = 1


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Opens a listening socket. Raises UserError, naming `flag`, if it cannot."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or {flag}"
        ) from error
    listener.setblocking(False)
    return listener


@contextmanager
def reserve_for_grpc(host: str, port: int | None) -> Iterator[socket.socket | None]:
    """Reserves the gRPC port for the workers to share with SO_REUSEPORT, since grpcio takes no open socket.
    That option would also let them share it with another server, so the port is first bound exclusively."""
    if port is None:
        yield None
        return
    with listen(host, port, "--grpc-port") as alone:
        family, address = alone.family, alone.getsockname()
    with socket.socket(family) as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        held.bind(address)
        yield held


def address_of(bound: socket.socket, to_connect: bool = False) -> str:
    """Formats a socket's HOST:PORT. With `to_connect`, a wildcard host becomes loopback."""
    host, port = bound.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host) if to_connect else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def accept_connections(
    listener: socket.socket, group: ProcessGroup, shared_counters: SharedCounters
) -> None:
    """Accepts HTTP connections, and passes each to the worker that has the fewest."""

    def load(index: int) -> tuple[bool, float, int]:
        worker = group.workers[index]
        is_suspect = worker.watchdog.silent_seconds >= _SUSPECT_SECONDS
        return is_suspect, worker.assigned - shared_counters.closed_connections(index)[0], worker.assigned

    def assign(client: socket.socket) -> bool:
        for index in sorted(group.workers, key=load):
            if (worker := group.workers[index]).is_up and worker.sockets.clients.send(client):
                worker.assigned += 1
                return True
        return False

    while True:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            log.warning("Could not accept a connection: %s", error.strerror)
            await asyncio.sleep(0.1)
            continue
        with client:
            while not assign(client):
                await asyncio.sleep(0.005)
