"""Sends a worker's requests to the engines, and tracks those that are in flight."""

import asyncio
import itertools
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple, cast

from service.ipc import wire
from service.ipc.memory import SERVER_BLOCK
from service.ipc.pools import MemoryLease
from service.ipc.wire import Cancel, Infer, Reply
from service.protocol.errors import RequestError, unavailable


class _PendingRequest(NamedTuple):
    """A request that an engine has not answered. `serials` are those of its model and its regions."""

    reply: asyncio.Future[Reply]
    lease: MemoryLease
    serials: Collection[int]
    rows: int


class _EngineLink(asyncio.Protocol):
    """The socket to one engine. `rows` counts the rows in flight on it."""

    def __init__(self, dispatcher: "Dispatcher", engine: int) -> None:
        self._dispatcher, self._engine, self._decoder = dispatcher, engine, wire.FrameDecoder()
        self.pending: dict[int, _PendingRequest] = {}
        self.rows = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._dispatcher.links.append(self)

    def send(self, message: Infer | Cancel) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.encode_request(message))

    def data_received(self, data: bytes) -> None:
        for reply in self._decoder.replies(data):
            pending = self._close(reply.id)
            pending.lease.release()
            if not pending.reply.done():
                pending.reply.set_result(reply)

    def connection_lost(self, error: Exception | None) -> None:
        self._dispatcher.links.remove(self)
        self.fail(unavailable("the engine ended before it answered", "failed"))
        self._dispatcher.quarantine[self._engine] += [self._close(id).lease for id in list(self.pending)]

    def fail(self, error: RequestError) -> None:
        for pending in self.pending.values():
            _fail(pending.reply, error)

    def _close(self, request_id: int) -> _PendingRequest:
        pending = self.pending.pop(request_id)
        self.rows -= pending.rows
        self._dispatcher.uses.subtract(pending.serials)
        return pending


class Dispatcher:
    """Balances a worker's requests over the engines.

    `uses` counts the requests for each serial of a model or a region. An engine that was cut off may still
    write, so its requests' memory stays in `quarantine` until the next one has started.
    """

    def __init__(self, worker: int, workers: int, spin_seconds: float) -> None:
        self.ids, self._spin_seconds = itertools.count(worker, workers), spin_seconds
        self.links: list[_EngineLink] = []
        self.quarantine: defaultdict[int, list[MemoryLease]] = defaultdict(list)
        self.uses: Counter[int] = Counter()

    async def link(self, engine: int, sock: socket.socket) -> None:
        """Connects to an engine, and frees the memory that its predecessor left in quarantine."""
        await asyncio.get_running_loop().create_unix_connection(lambda: _EngineLink(self, engine), sock=sock)
        for lease in self.quarantine.pop(engine, ()):
            lease.release()

    async def run(
        self, request: Infer, lease: MemoryLease, timeout_seconds: float | None, is_alone: bool
    ) -> Reply:
        """Runs a request on the engine with the fewest rows in flight. Cancelling drops it unless it has
        started. If it `is_alone`, this spins briefly before it sleeps."""
        if not self.links:
            raise unavailable("the engine is restarting")
        self.links.append(self.links.pop(0))
        link, loop = min(self.links, key=lambda link: link.rows), asyncio.get_running_loop()
        tensors = (*request.inputs.values(), *request.outputs.values())
        regions = {tensor.block for tensor in tensors if tensor} - {SERVER_BLOCK}
        pending = _PendingRequest(loop.create_future(), lease, (request.model, *regions), request.rows or 1)
        link.pending[request.id] = pending
        link.rows += pending.rows
        self.uses.update(pending.serials)
        lease.retain()
        link.send(request)

        def expire() -> None:
            # A caller may reuse its region once it has an answer, so the engine must first confirm the
            # cancel.
            if regions:
                link.send(Cancel(request.id))
            else:
                _fail(pending.reply, timed_out())

        timer = None if timeout_seconds is None else loop.call_later(timeout_seconds, expire)
        try:
            deadline = time.monotonic() + self._spin_seconds
            while is_alone and not pending.reply.done() and time.monotonic() < deadline:
                await asyncio.sleep(0)
            return await pending.reply
        finally:
            if timer:
                timer.cancel()
            if request.id in link.pending:
                link.send(Cancel(request.id))

    async def wait_until_unused(self, serials: Collection[int]) -> None:
        """Waits until no request uses these models or regions."""
        while any(self.uses[serial] for serial in serials):
            await asyncio.sleep(0.002)
        for serial in serials:
            del self.uses[serial]

    def fail(self, error: RequestError) -> None:
        """Fails every request that is in flight."""
        for link in self.links:
            link.fail(error)


def timed_out() -> RequestError:
    return unavailable("the request's timeout expired")


def _fail(reply: asyncio.Future[Reply], error: RequestError) -> None:
    if not reply.done():
        reply.set_exception(error)
