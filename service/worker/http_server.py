"""A worker's HTTP connections, which the supervisor has accepted."""

import asyncio
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from email.utils import formatdate
from typing import cast

from uvicorn.config import Config
from uvicorn.server import ServerState

from service.protocol.errors import RequestError
from service.worker.app import create_app
from service.worker.connection import KEEP_ALIVE_SECONDS, BufferedReceiver, HttpConnection
from service.worker.state import WorkerState

MAX_CONNECTIONS = 2048


class HttpServer:
    """Serves the connections that are passed to a worker, up to a limit."""

    def __init__(self, state: WorkerState) -> None:
        self._state, self._shared = state, ServerState()
        self.load_certificate()
        self._config = Config(
            create_app(state), http="httptools", ws="none", lifespan="off", log_config=None, access_log=False,
            proxy_headers=False, timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )  # fmt: skip
        self._config.load()
        self._connections = cast(Collection[HttpConnection], self._shared.connections)
        self._count = 0

    def load_certificate(self) -> None:
        """Uses the worker's current certificate for new connections."""
        self._tls = self._state.credentials.tls_context()

    @property
    def is_flushed(self) -> bool:
        """Whether every response has been handed to the kernel."""
        return not any(each.transport.get_write_buffer_size() for each in self._connections)

    async def serve(self, client: socket.socket) -> None:
        """Serves one connection until it closes."""
        self._count += 1
        try:
            if self._count > MAX_CONNECTIONS and not self._make_room():
                client.close()
                return
            receiver = BufferedReceiver(HttpConnection(self._config, self._shared, self._state))
            seconds = self._state.settings.client_timeout if self._tls else None
            with suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: receiver,
                    client,
                    ssl=self._tls,
                    ssl_handshake_timeout=seconds,
                    ssl_shutdown_timeout=seconds,
                )
                await receiver.closed.wait()
        finally:
            self._count -= 1
            self._state.shared_counters.closed_connections(self._state.worker)[0] += 1

    def tick(self) -> None:
        """Refreshes the Date header, and times out slow clients."""
        self._shared.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        now = time.monotonic()
        for connection in list(self._connections):
            connection.check(now)

    def end_uploads(self, error: RequestError) -> None:
        """Closes every connection that is not waiting for a response."""
        for connection in [each for each in self._connections if not each.is_serving]:
            connection.end(error)

    def _make_room(self) -> bool:
        """Drops the idle connection that would time out next. Returns whether there was one."""
        idle = [each for each in self._connections if not (each.is_serving or each.transport.is_closing())]
        if idle:
            min(idle, key=lambda each: each.timeout_at).transport.abort()
        return bool(idle)
