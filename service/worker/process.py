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

from service.config.logs import configure_logging
from service.ipc.channel import Channel, Dialogue
from service.ipc.children import Chute, Ends
from service.ipc.counters import Ledger
from service.ipc.layout import usable_cores
from service.ipc.memory import SharedMemory
from service.ipc.pools import Pools
from service.ipc.view import View
from service.ipc.worker_messages import Begin, Drain, Retire
from service.protocol.errors import unavailable
from service.worker.dispatcher import Dispatcher
from service.worker.http_server import HttpServer
from service.worker.state import State

_TICK_SECONDS = 0.2
_LAST_ANSWERS_SECONDS = 1


def main(ends: Ends, memory_descriptor: int) -> None:
    uvloop.run(_Worker(ends, SharedMemory(memory_descriptor)).run())


class _Worker:
    def __init__(self, ends: Ends, memory: SharedMemory) -> None:
        self._ends, self._memory = ends, memory
        self._tasks: set[asyncio.Task[None]] = set()
        self._grpc: Any = None

    async def run(self) -> None:
        self._dialogue = Dialogue(await Channel.open(self._ends.control), self._answer)
        await self._dialogue.ended
        # Nothing here is worth waiting for, least of all a thread that decodes for a client who has gone.
        os._exit(0)

    async def _answer(self, question: Begin | View | Retire | Drain) -> None:
        match question:
            case Begin():
                await self._begin(question)
            case View():
                self._see(question)
            case Retire(serials):
                await self._state.dispatcher.retire(serials)
            case Drain():
                await self._drain()

    async def _begin(self, begin: Begin) -> None:
        configure_logging(begin.settings.log_format)
        index, layout = begin.index, begin.layout
        ledger, pools = Ledger(self._memory, layout), Pools(self._memory, layout, index)
        dispatcher = Dispatcher(index, layout.workers, layout.spin_seconds)
        threads = ThreadPoolExecutor(max(2, usable_cores() // layout.workers))
        self._state = State(
            index,
            begin.settings,
            begin.credentials,
            ledger,
            pools,
            dispatcher,
            self._dialogue,
            threads,
            begin.view,
        )
        self._see(begin.view)
        self._http = HttpServer(self._state)
        for engine, end in self._ends.links.take():
            await dispatcher.link(engine, end)
        self._receive(self._ends.links, dispatcher.link)
        self._receive(self._ends.clients, lambda _, client: self._http.serve(client))
        if begin.grpc_address:
            # The library would write a line of its own form to stderr for each failed handshake.
            os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
            from service.worker import grpc_server  # slow to import, and often not needed

            self._grpc = await grpc_server.start(self._state, begin.grpc_address)
        # A full collection of all that start-up has made would now and then stall every request.
        gc.collect()
        gc.freeze()
        self._tick()

    def _see(self, view: View) -> None:
        self._memory.keep_regions(view.regions.values())
        self._state.view = view

    def _receive(
        self, chute: Chute, use: Callable[[int, socket.socket], Coroutine[None, None, None]]
    ) -> None:
        def take() -> None:
            for number, passed in chute.take():
                self._tasks.add(task := asyncio.create_task(use(number, passed)))
                task.add_done_callback(self._tasks.discard)

        asyncio.get_running_loop().add_reader(chute.end, take)

    def _tick(self) -> None:
        self._state.ledger.pulses(self._state.worker)[0] = time.monotonic()
        self._http.tick()
        self._state.pools.tidy()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    async def _drain(self) -> None:
        if not await self._settles(self._state.settings.drain_timeout):
            error = unavailable("the server stopped before it had an answer (--drain-timeout)", "failed")
            self._state.dispatcher.fail(error)
            self._http.end_uploads(error)
            await self._settles(_LAST_ANSWERS_SECONDS)
        if self._grpc:
            await self._grpc.stop(_LAST_ANSWERS_SECONDS)

    async def _settles(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._state.under_way or not self._http.is_flushed:
                    await asyncio.sleep(0.005)
            return True
        return False
