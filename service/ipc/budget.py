"""A budget of bytes that callers wait for."""

import asyncio


class ByteBudget:
    """A semaphore that counts bytes. Callers wait in order, so small ones do not starve a large one."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._lock, self._freed = asyncio.Lock(), asyncio.Event()

    @property
    def has_waiters(self) -> bool:
        return self._lock.locked()

    async def acquire(self, nbytes: int) -> None:
        """Waits for `nbytes`. More than the capacity waits until nothing else is held."""
        async with self._lock:
            while self.used_bytes and self.used_bytes + nbytes > self.capacity_bytes:
                self._freed.clear()
                await self._freed.wait()
            self.used_bytes += nbytes

    def release(self, nbytes: int) -> None:
        self.used_bytes -= nbytes
        self._freed.set()
