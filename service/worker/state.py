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
from service.ipc.channel import RpcChannel
from service.ipc.counters import SharedCounters
from service.ipc.pools import MemoryPools
from service.ipc.view import ServerView
from service.worker.dispatcher import Dispatcher

T = TypeVar("T")


@dataclass
class WorkerState:
    """A worker's shared objects. `in_flight` counts the requests that a drain waits for."""

    worker: int
    settings: Settings
    credentials: Credentials
    shared_counters: SharedCounters
    pools: MemoryPools
    dispatcher: Dispatcher
    supervisor: RpcChannel
    threads: Executor
    view: ServerView
    in_flight: int = 0

    async def compute(self, work: Callable[[], T], is_slow: bool = True) -> T:
        """Runs `work`, on a thread if it is slow. It may then outlive its request, so it must not write to
        shared memory."""
        if not is_slow:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.threads, copy_context().run, work)


def state_of(request: Request) -> WorkerState:
    state: WorkerState = request.app.state.convserve
    return state
