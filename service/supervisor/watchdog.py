"""Detects a stalled process, ends it, and paces its restarts."""

import asyncio
import time
from collections.abc import Awaitable

from gpu.errors import UserError
from service.ipc.children import ChildProcess
from service.ipc.counters import CounterRow

_TICK_SECONDS = 0.25
_STABLE_SECONDS = 60
_MAX_PAUSE_SECONDS = 8
_EXIT_SECONDS = 60


class Watchdog:
    """Watches a process's heartbeats. It counts its own ticks and reads no clock, so a machine that was
    suspended does not count as stalled."""

    def __init__(self, heartbeats: CounterRow, limit_seconds: float) -> None:
        self._heartbeats, self._limit_seconds = heartbeats, limit_seconds
        self.silent_seconds = 0.0

    async def until_over(self, until_exit: Awaitable[object]) -> str:
        """Waits for `until_exit` or for a stall, and says which it was."""
        exiting, stalling = asyncio.ensure_future(until_exit), asyncio.create_task(self._stall())
        try:
            await asyncio.wait((exiting, stalling), return_when=asyncio.FIRST_COMPLETED)
            if not exiting.done():
                return f"it made no progress for {self._limit_seconds:g} s (--stall-timeout)"
            exiting.result()
            return "it ended"
        finally:
            exiting.cancel()
            stalling.cancel()

    async def _stall(self) -> None:
        before, silences, self.silent_seconds = list(self._heartbeats), [0.0] * len(self._heartbeats), 0
        while self.silent_seconds < self._limit_seconds:
            await asyncio.sleep(_TICK_SECONDS)
            beats = zip(before, before := list(self._heartbeats), silences, strict=True)
            silences = [silence + _TICK_SECONDS if new and new == old else 0 for old, new, silence in beats]
            self.silent_seconds = max(silences)


class Backoff:
    """Paces restarts with pauses of 0, 1, 2, 4 and then 8 s. It starts over once a process has served for a
    minute."""

    def __init__(self, subject: str, max_restarts: int) -> None:
        self._subject, self._max_restarts, self._restarts = subject, max_restarts, 0

    def pause_seconds(self, cause: str, served_seconds: float, counts: bool = True) -> float:
        """Returns the pause before a restart, and counts the failure if it `counts`. Raises UserError at the
        limit."""
        self._restarts = earlier = 0 if served_seconds > _STABLE_SECONDS else self._restarts
        if not counts:
            return 0
        if earlier >= self._max_restarts:
            count = f"{earlier + 1} times in a row" if earlier else "once"
            raise UserError(f"{self._subject} failed {count} (--max-restarts); the last time, {cause}")
        self._restarts = earlier + 1
        return float(min((1 << earlier) // 2, _MAX_PAUSE_SECONDS))


async def end_process(child: ChildProcess, grace_seconds: float = 0) -> None:
    """Ends a child, killing it after `grace_seconds`. Once this returns, it touches no shared memory."""
    child.sockets.close()
    started = time.monotonic()
    while child.process.poll() is None:
        if (waited := time.monotonic() - started) >= grace_seconds:
            child.process.kill()
        if waited > grace_seconds + _EXIT_SECONDS:
            raise UserError(f"process {child.process.pid} does not end, even on SIGKILL; check the driver")
        await asyncio.sleep(0.01)
