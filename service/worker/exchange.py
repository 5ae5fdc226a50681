"""An HTTP request's body as it arrives. The connection writes it, and a route waits for all of it."""

import asyncio
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from service.config.units import format_size
from service.ipc.pools import ALIGNMENT_BYTES, MemoryLease, MemoryPools
from service.protocol.errors import RequestError
from service.protocol.http_codec import HEADER_LENGTH

SCOPE_KEY = "convserve.exchange"
JSON_LENGTH_HEADER = HEADER_LENGTH.lower().encode()


class HttpExchange:
    """The state that a connection and a route share for one request: its headers, body and memory.

    `missing_bytes` are those of a declared length that have yet to come. Once it is closed or has failed,
    they are counted and dropped. `send_continue` tells a client that sent "Expect: 100-continue" to go on.
    """

    def __init__(self, pools: MemoryPools, limit_bytes: int, headers: Mapping[bytes, bytes]) -> None:
        self._pools, self._limit_bytes, self.headers = pools, limit_bytes, headers
        self.missing_bytes = int(headers.get(b"content-length", 0))
        self.lease, self.is_disconnected = MemoryLease(), False
        self.send_continue: Callable[[], None] | None = None
        self.server_timing: Callable[[], bytes] | None = None
        self.task: asyncio.Task[Any] | None = None
        self._shared: memoryview | None = None
        self._heap: bytearray | None = bytearray()
        self._error: RequestError | None = None
        self._complete = asyncio.Event()
        if self.missing_bytes > limit_bytes:
            self.fail(too_large("the body", limit_bytes))

    def header(self, name: bytes) -> str:
        """A header's first value, by its name in lower case, or "". Starlette's lookup takes much longer."""
        return self.headers.get(name, b"").decode("latin-1")

    def reserve(self, tensors_start: int) -> None:
        """Reserves shared memory for the body, if there is room, so that byte `tensors_start` is aligned."""
        if self.missing_bytes and not self._error:
            padding = -tensors_start % ALIGNMENT_BYTES
            if (offset := self._pools.for_body(padding + self.missing_bytes, self.lease)) is not None:
                self._shared = self._pools.memory.bytes.data[offset + padding :][: self.missing_bytes]

    @property
    def free_space(self) -> memoryview | None:
        """The shared memory that the next bytes may be received into. Call `advance` afterwards."""
        return self._shared and self._shared[-self.missing_bytes :]

    def advance(self, nbytes: int) -> None:
        self.missing_bytes = max(0, self.missing_bytes - nbytes)

    def append(self, data: bytes | memoryview) -> None:
        """Copies bytes into the body's shared memory, or else onto the heap."""
        if free_space := self.free_space:
            free_space[: len(data)] = data
        elif self._heap is not None:
            try:
                if len(self._heap) + len(data) > self._limit_bytes:
                    raise too_large("the body", self._limit_bytes)
                self._pools.charge(len(data), self.lease)
                self._heap += data
            except RequestError as error:
                self.fail(error)
        self.advance(len(data))

    def finish(self) -> None:
        self._complete.set()

    def fail(self, error: RequestError) -> None:
        """Fails the request with this error, unless its whole body has arrived."""
        if not self._complete.is_set():
            self._error, self._shared, self._heap = error, None, None
            self._complete.set()

    def abandon(self) -> None:
        """Cancels the request, because its client has disconnected."""
        self.is_disconnected = True
        if self.task:
            self.task.cancel()

    def close(self) -> None:
        self.task = self.send_continue = self.server_timing = self._error = self._shared = self._heap = None
        self.lease.release()

    async def body(self) -> memoryview:
        """Waits for the whole body."""
        if self.send_continue and not self._error:
            self.send_continue()
        await self._complete.wait()
        if self._error:
            raise self._error
        return self._shared or memoryview(self._heap or b"")


def exchange_of(scope: MutableMapping[str, Any]) -> HttpExchange:
    exchange: HttpExchange = scope[SCOPE_KEY]
    return exchange


def too_large(what: str, limit_bytes: int) -> RequestError:
    return RequestError(413, f"{what} is over the limit of {format_size(limit_bytes)} (--max-body-size)")
