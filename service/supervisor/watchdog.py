"""Noticing that a process has stalled, ending it, and pacing its restarts."""

import asyncio
import time
from collections.abc import Awaitable

from gpu.errors import UserError
from service.ipc.children import Child
from service.ipc.counters import Account

_TICK_SECONDS = 0.25
_STABLE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 8
_EXIT_SECONDS = 60


class Watch:
    """It counts its own ticks and reads no clock, so a machine that was suspended has not stalled."""

    def __init__(self, pulses: Account, limit_seconds: float) -> None:
        self._pulses, self._limit_seconds = pulses, limit_seconds
        self.silent_seconds = 0.0

    async def until_over(self, life: Awaitable[object]) -> str:
        """Waits for the end of `life` or for a stall, and says which it was."""
        living, stalling = asyncio.ensure_future(life), asyncio.create_task(self._stall())
        try:
            await asyncio.wait((living, stalling), return_when=asyncio.FIRST_COMPLETED)
            if not living.done():
                return f"it made no progress for {self._limit_seconds:g} s (--stall-timeout)"
            living.result()
            return "it ended"
        finally:
            living.cancel()
            stalling.cancel()

    async def _stall(self) -> None:
        before, silences, self.silent_seconds = list(self._pulses), [0.0] * len(self._pulses), 0
        while self.silent_seconds < self._limit_seconds:
            await asyncio.sleep(_TICK_SECONDS)
            beats = zip(before, before := list(self._pulses), silences, strict=True)
            silences = [silence + _TICK_SECONDS if new and new == old else 0 for old, new, silence in beats]
            self.silent_seconds = max(silences)


class Backoff:
    """Pauses of 0, 1, 2, 4 and then 8 s. The count starts over once a process has served for a minute."""

    def __init__(self, subject: str, most_restarts: int) -> None:
        self._subject, self._most_restarts, self._restarts = subject, most_restarts, 0

    def pause_seconds(self, cause: str, served_seconds: float) -> float:
        """Raises UserError at the limit."""
        earlier = 0 if served_seconds > _STABLE_SECONDS else self._restarts
        if earlier >= self._most_restarts:
            count = f"{earlier + 1} times in a row" if earlier else "once"
            raise UserError(f"{self._subject} failed {count} (--max-restarts); the last time, {cause}")
        self._restarts = earlier + 1
        return float(min((1 << earlier) // 2, _LONGEST_PAUSE_SECONDS))


async def end(child: Child, grace_seconds: float = 0) -> None:
    """It has that long to leave by itself. Afterwards it touches no shared memory."""
    child.ends.close()
    started = time.monotonic()
    while child.process.poll() is None:
        if (waited := time.monotonic() - started) >= grace_seconds:
            child.process.kill()
        if waited > grace_seconds + _EXIT_SECONDS:
            raise UserError(f"process {child.process.pid} does not end, even on SIGKILL; check the driver")
        await asyncio.sleep(0.01)
