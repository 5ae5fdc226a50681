"""What a worker's routes and gRPC methods share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import copy_context
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request

from service.config.credentials import Credentials
from service.config.settings import Settings
from service.ipc.channel import Dialogue
from service.ipc.counters import Ledger
from service.ipc.pools import Pools
from service.ipc.view import View
from service.worker.dispatcher import Dispatcher

T = TypeVar("T")


@dataclass
class State:
    """`under_way` counts the requests that a drain waits for."""

    worker: int
    settings: Settings
    credentials: Credentials
    ledger: Ledger
    pools: Pools
    dispatcher: Dispatcher
    supervisor: Dialogue
    threads: Executor
    view: View
    under_way: int = 0

    async def compute(self, work: Callable[[], T], is_slow: bool = True) -> T:
        """Slow work goes to a thread. It may outlive its request, so it must not write to shared memory."""
        if not is_slow:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.threads, copy_context().run, work)


def state_of(request: Request) -> State:
    state: State = request.app.state.convserve
    return state
