"""The worker process. It serves until its control socket closes."""

import asyncio
import gc
import os
import socket
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvloop

from service.config.credentials import Credentials
from service.config.logs import configure_logging
from service.ipc.budget import ByteBudget
from service.ipc.channel import Channel, RpcChannel
from service.ipc.children import ChildSockets, SocketPasser
from service.ipc.counters import SharedCounters
from service.ipc.layout import usable_cores
from service.ipc.memory import SharedMemory
from service.ipc.pools import MemoryPools
from service.ipc.view import ServerView
from service.ipc.worker_messages import Drain, StartWorker, WaitUntilUnused
from service.protocol.errors import unavailable
from service.worker.dispatcher import Dispatcher
from service.worker.http_server import HttpServer
from service.worker.state import WorkerState

_TICK_SECONDS = 0.2
_LAST_ANSWERS_SECONDS = 1


def main(sockets: ChildSockets, memory_descriptor: int) -> None:
    uvloop.run(_Worker(sockets, SharedMemory(memory_descriptor)).run())


class _Worker:
    """Handles the supervisor's calls, and runs the HTTP and gRPC servers."""

    def __init__(self, sockets: ChildSockets, memory: SharedMemory) -> None:
        self._sockets, self._memory = sockets, memory
        self._tasks: set[asyncio.Task[None]] = set()
        self._grpc: Any = None

    async def run(self) -> None:
        self._rpc = RpcChannel(await Channel.open(self._sockets.control), self._handle)
        await self._rpc.ended
        # Exit without cleanup, which would wait for any thread that decodes for a client who has gone.
        os._exit(0)

    async def _handle(
        self, message: StartWorker | ServerView | Credentials | WaitUntilUnused | Drain
    ) -> None:
        match message:
            case StartWorker():
                await self._start(message)
            case ServerView():
                self._set_view(message)
            case Credentials():
                self._state.credentials = message
                self._http.load_certificate()
            case WaitUntilUnused(serials):
                await self._state.dispatcher.wait_until_unused(serials)
            case Drain():
                await self._drain()

    async def _start(self, start: StartWorker) -> None:
        configure_logging(start.settings.log_format)
        index, layout = start.index, start.layout
        shared_counters = SharedCounters(self._memory, layout)
        pools = MemoryPools(self._memory, layout, index)
        dispatcher = Dispatcher(index, layout, shared_counters, start.settings)
        threads = max(2, usable_cores() // layout.workers)
        self._state = WorkerState(
            index,
            start.settings,
            start.credentials,
            shared_counters,
            pools,
            dispatcher,
            self._rpc,
            ThreadPoolExecutor(threads),
            ThreadPoolExecutor(threads),
            ByteBudget(start.settings.image_memory),
            ByteBudget(2 * start.settings.max_output_size),
            start.view,
        )
        self._set_view(start.view)
        self._http = HttpServer(self._state)
        for engine, sock in self._sockets.links.receive():
            await dispatcher.link(engine, sock)
        self._receive(self._sockets.links, dispatcher.link)
        self._receive(self._sockets.clients, lambda _, client: self._http.serve(client))
        if start.grpc_address:
            # The library would write a line of its own form to stderr for each failed handshake.
            os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
            from service.worker import grpc_server  # slow to import, and often not needed

            self._grpc = await grpc_server.start(self._state, start.grpc_address)
        # A full collection of all that start-up has made would now and then stall every request.
        gc.collect()
        gc.freeze()
        self._tick()

    def _set_view(self, view: ServerView) -> None:
        self._memory.set_regions(view.regions.values())
        self._state.view = view

    def _receive(
        self, passer: SocketPasser, use: Callable[[int, socket.socket], Coroutine[None, None, None]]
    ) -> None:
        """Starts a task of `use` for each socket that the supervisor passes."""

        def on_readable() -> None:
            for number, passed in passer.receive():
                self._tasks.add(task := asyncio.create_task(use(number, passed)))
                task.add_done_callback(self._tasks.discard)

        asyncio.get_running_loop().add_reader(passer.sock, on_readable)

    def _tick(self) -> None:
        self._state.shared_counters.heartbeats(self._state.worker)[0] = time.monotonic()
        self._http.tick()
        self._state.pools.trim()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    async def _drain(self) -> None:
        """Waits for the requests in flight, and fails those that outlast --drain-timeout."""
        if not await self._wait_until_idle(self._state.settings.drain_timeout):
            error = unavailable("the server stopped before it had an answer (--drain-timeout)", "failed")
            self._state.dispatcher.fail(error)
            self._http.end_uploads(error)
            await self._wait_until_idle(_LAST_ANSWERS_SECONDS)
        if self._grpc:
            await self._grpc.stop(_LAST_ANSWERS_SECONDS)

    async def _wait_until_idle(self, seconds: float) -> bool:
        """Waits until every request is answered and sent. Returns False if the time runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._state.in_flight or not self._http.is_flushed:
                    await asyncio.sleep(0.005)
            return True
        return False
