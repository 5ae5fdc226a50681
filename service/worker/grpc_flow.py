"""Flow control for large gRPC responses, so that clients that do not read hold little memory.

The gRPC library keeps a response until its client reads it or disconnects, and cannot be told to drop one.
"""

import asyncio
from typing import Any

from service.ipc.pools import MemoryLease
from service.protocol.errors import unavailable
from service.worker.state import WorkerState


class UnaryFlow:
    """Counts a unary call's large response against the worker's budget for them, until the call is over."""

    def __init__(self, state: WorkerState, context: Any) -> None:
        self.lease, self._state, self._context = MemoryLease(), state, context

    async def wait(self, nbytes: int) -> None:
        """Waits for room for the response. Raises a 503 after --client-timeout."""
        budget = self._state.grpc_budget
        try:
            async with asyncio.timeout(self._state.settings.client_timeout):
                await budget.acquire(nbytes)
        except TimeoutError:
            raise unavailable("unread gRPC responses fill their limit (twice --max-output-size)") from None
        self._context.add_done_callback(lambda _: budget.release(nbytes))


class StreamFlow:
    """A request's place in a stream. One with large outputs runs only once those before it are written, and
    its outputs count against their budget until it is."""

    def __init__(self, previous: "StreamFlow | None") -> None:
        self.lease, self._is_held = MemoryLease(), False
        self._written = asyncio.Event()
        self._previous = previous._written if previous else None

    async def wait(self, nbytes: int) -> None:
        """Waits until the response before this one is written."""
        if self._previous:
            await self._previous.wait()
        self.lease.retain()
        self._is_held = True

    def end(self) -> None:
        """Call it once, when the response is written or never will be."""
        self._written.set()
        if self._is_held:
            self.lease.release()
