"""Sends a worker's requests to the engines, and tracks those that are in flight."""

import asyncio
import itertools
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple, cast

from service.config.settings import Settings
from service.ipc import wire
from service.ipc.activity import last_activity
from service.ipc.counters import SharedCounters
from service.ipc.layout import ServerLayout
from service.ipc.memory import SERVER_BLOCK
from service.ipc.pools import MemoryLease
from service.ipc.wire import Cancel, Infer, Reply
from service.protocol.errors import RequestError, unavailable

# How often one request is sent again because engines ended while it waited or shared a batch.
_MAX_RESENDS = 8


class _ResendError(Exception):
    """The engine ended over a request, which is not known to be this one."""


class _PendingRequest(NamedTuple):
    """A request that an engine has not answered. `serials` are those of its model and its regions."""

    reply: asyncio.Future[Reply]
    lease: MemoryLease
    serials: Collection[int]
    rows: int


class _EngineLink(asyncio.Protocol):
    """The socket to one engine. `rows` counts the rows in flight on it."""

    def __init__(self, dispatcher: "Dispatcher", engine: int) -> None:
        self._dispatcher, self.engine, self._decoder = dispatcher, engine, wire.FrameDecoder()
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
        self._dispatcher.engine_ended(self)
        self._dispatcher.quarantine[self.engine] += [self._close(id).lease for id in list(self.pending)]

    def fail(self, error: Exception) -> None:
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

    If an engine ends over a request, that request alone fails. The others wait for the next engine, and are
    sent again, each in a batch of its own in case it is to blame.
    """

    def __init__(
        self, worker: int, layout: ServerLayout, shared_counters: SharedCounters, settings: Settings
    ) -> None:
        self.ids, self._layout = itertools.count(worker, layout.workers), layout
        self._counters, self._settings = shared_counters, settings
        self.links: list[_EngineLink] = []
        self.quarantine: defaultdict[int, list[MemoryLease]] = defaultdict(list)
        self.uses: Counter[int] = Counter()
        self._recovering_until = 0.0
        # For each request that waits for an engine: which one, if it matters, and the serials that it uses.
        self._waiting: dict[asyncio.Future[_EngineLink], tuple[int | None, Collection[int]]] = {}

    @property
    def is_recovering(self) -> bool:
        """Whether requests should wait for an engine that a request has ended."""
        return time.monotonic() < self._recovering_until

    async def link(self, engine: int, sock: socket.socket) -> None:
        """Connects to an engine, and frees the memory that its predecessor left in quarantine."""
        loop = asyncio.get_running_loop()
        _, link = await loop.create_unix_connection(lambda: _EngineLink(self, engine), sock=sock)
        for lease in self.quarantine.pop(engine, ()):
            lease.release()
        self._recovering_until = 0
        for future, (wanted, _) in self._waiting.items():
            if wanted in (None, engine) and not future.done():
                future.set_result(link)

    def engine_ended(self, link: _EngineLink) -> None:
        """Fails the requests that an engine has left, or has them sent again."""
        stall_seconds = self._settings.stall_timeout
        activity = last_activity(self._counters.activity(self._layout.workers + link.engine), stall_seconds)
        if not activity:
            link.fail(_engine_ended())
            return
        self._recovering_until = time.monotonic() + self._settings.client_timeout
        if activity.requests == 1 and (culprit := link.pending.get(activity.first_id)):
            _fail(culprit.reply, _stalled(stall_seconds) if activity.has_stalled else _engine_ended())
        link.fail(_ResendError())

    async def run(
        self, request: Infer, lease: MemoryLease, timeout_seconds: float | None, is_alone: bool
    ) -> Reply:
        """Runs a request on the engine with the fewest rows in flight. Cancelling drops it unless it has
        started. If it `is_alone`, this spins briefly before it sleeps."""
        tensors = (*request.inputs.values(), *request.outputs.values())
        serials = (request.model, *{tensor.block for tensor in tensors if tensor} - {SERVER_BLOCK})
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        if self.links:
            self.links.append(self.links.pop(0))
            link = min(self.links, key=lambda link: link.rows)
        else:
            link = await self._next_link(None, serials, deadline)
        for _ in range(_MAX_RESENDS):
            try:
                return await self._run_on(link, request, serials, lease, deadline, is_alone)
            except _ResendError:
                # Only once that engine is replaced is the old one sure not to write to the outputs.
                link, request = (
                    await self._next_link(link.engine, serials, deadline),
                    request._replace(isolated=True),
                )
        raise _engine_ended()

    async def _next_link(
        self, engine: int | None, serials: Collection[int], deadline: float | None
    ) -> _EngineLink:
        """Waits for that engine, or for any, to be replaced. Raises a 503 if that takes too long."""
        future: asyncio.Future[_EngineLink] = asyncio.Future()
        self._waiting[future] = engine, serials
        self.uses.update(serials)
        try:
            until = (
                self._recovering_until if engine is None else time.monotonic() + self._settings.client_timeout
            )
            return await asyncio.wait_for(future, min(until, deadline or math.inf) - time.monotonic())
        except TimeoutError:
            raise unavailable("the engine is restarting") from None
        finally:
            del self._waiting[future]
            self.uses.subtract(serials)

    async def _run_on(
        self,
        link: _EngineLink,
        request: Infer,
        serials: tuple[int, ...],
        lease: MemoryLease,
        deadline: float | None,
        is_alone: bool,
    ) -> Reply:
        if link not in self.links:
            raise _ResendError
        loop = asyncio.get_running_loop()
        pending = _PendingRequest(loop.create_future(), lease, serials, request.rows or 1)
        link.pending[request.id] = pending
        link.rows += pending.rows
        self.uses.update(serials)
        lease.retain()
        link.send(request)

        def expire() -> None:
            # A caller may reuse its region once it has an answer, so the engine must first confirm the
            # cancel.
            if serials[1:]:
                link.send(Cancel(request.id))
            else:
                _fail(pending.reply, timed_out())

        timer = None if deadline is None else loop.call_later(deadline - time.monotonic(), expire)
        try:
            spin_until = time.monotonic() + self._layout.spin_seconds
            while is_alone and not pending.reply.done() and time.monotonic() < spin_until:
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
            # A restart waits for the change that is waiting here.
            self._fail_waiting(unavailable("the model or the region has changed"), serials)
            await asyncio.sleep(0.002)
        for serial in serials:
            del self.uses[serial]

    def fail(self, error: RequestError) -> None:
        """Fails every request that is in flight."""
        for link in self.links:
            link.fail(error)
        self._fail_waiting(error)

    def _fail_waiting(self, error: RequestError, serials: Collection[int] | None = None) -> None:
        for future, (_, used) in self._waiting.items():
            if not future.done() and (serials is None or any(serial in serials for serial in used)):
                future.set_exception(error)


def timed_out() -> RequestError:
    return unavailable("the request's timeout expired")


def _engine_ended() -> RequestError:
    return unavailable("the engine ended before it answered", "failed")


def _stalled(seconds: float) -> RequestError:
    message = f"the request ran for over the limit of {seconds:g} s (--stall-timeout); send a smaller one"
    return RequestError(500, message, "failed")


def _fail(reply: asyncio.Future[Reply], error: Exception) -> None:
    if not reply.done():
        reply.set_exception(error)
