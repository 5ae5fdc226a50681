"""Control messages between the supervisor and a child. They are pickled, and carry no request's tensors."""

import asyncio
import itertools
import logging
import pickle
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from service.protocol.errors import RequestError, server_failed, unavailable

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")


def _encode(message: object) -> bytes:
    """Pickles a message behind its length. Use it only on socket pairs, which no other process can reach."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class BlockingChannel:
    """Sends and receives messages on a blocking socket. Any thread may send."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock, self._reader = sock, sock.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):
            self._sock.sendall(_encode(message))

    def receive(self) -> Iterator[Any]:
        """Yields messages until the socket closes."""
        with suppress(ConnectionError):
            while len(header := self._reader.read(_LENGTH.size)) == _LENGTH.size:
                yield pickle.loads(self._reader.read(_LENGTH.unpack(header)[0]))


class Channel:
    """Sends and receives messages on an asyncio stream."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, sock: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=sock))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_encode(message))

    async def receive(self) -> Any:
        """Returns the next message, or None once either side has closed the channel."""
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()


class _RpcRequest(NamedTuple):
    id: int
    content: object


class _RpcResponse(NamedTuple):
    id: int
    content: object


class RpcChannel:
    """Remote calls in both directions over a channel. Each side's `handle` starts on the other's calls in the
    order that they were made."""

    def __init__(self, channel: Channel, handle: Callable[[Any], Awaitable[object]]) -> None:
        self._channel, self._handle = channel, handle
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[object]] = {}
        self._handling: set[asyncio.Task[None]] = set()
        self.ended = asyncio.create_task(self._listen())

    def notify(self, message: object) -> None:
        """Makes a call and ignores its result."""
        self._channel.send(_RpcRequest(-1, message))

    async def call(self, message: object) -> Any:
        """Makes a call and returns its result. Raises the other side's RequestError, or a 503 if it ends."""
        result: object = _ended()
        if not self.ended.done():
            future = self._waiting[number := next(self._ids)] = asyncio.Future()
            self._channel.send(_RpcRequest(number, message))
            result = await future
        if isinstance(result, RequestError):
            raise result
        return result

    def close(self) -> None:
        self._channel.close()

    async def _listen(self) -> None:
        while message := await self._channel.receive():
            if isinstance(message, _RpcRequest):
                self._handling.add(task := asyncio.create_task(self._reply(message)))
                task.add_done_callback(self._handling.discard)
            elif (future := self._waiting.pop(message.id, None)) and not future.done():
                future.set_result(message.content)
        for future in self._waiting.values():
            if not future.done():
                future.set_result(_ended())

    async def _reply(self, message: _RpcRequest) -> None:
        try:
            content = await self._handle(message.content)
        except RequestError as error:
            content = error
        except Exception:
            log.exception("Could not answer %s", type(message.content).__name__)
            content = server_failed()
        self._channel.send(_RpcResponse(message.id, content))


def _ended() -> RequestError:
    return unavailable("a process of the server has ended", "failed")
