"""One engine process, as the HTTP process sees it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from service.engine import messages
from service.engine.launcher import EngineProcess
from service.engine.messages import Message

_EXIT_SECONDS = 10


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    loaded: bool = False

    def send(self, message: Message) -> None:
        if not self.writer.is_closing():
            self.writer.write(messages.encode(message))

    async def receive(self) -> Message | None:
        """None once the process has ended."""
        try:
            [length] = messages.LENGTH.unpack(await self.reader.readexactly(messages.LENGTH.size))
            return messages.decode(await self.reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None


@asynccontextmanager
async def connect(process: EngineProcess) -> AsyncIterator[Connection]:
    """On exit the process is gone. One that has loaded gets time to release the GPU first."""
    connection = Connection(*await asyncio.open_unix_connection(sock=process.socket))
    try:
        yield connection
    finally:
        connection.writer.transport.abort()
        await asyncio.to_thread(process.close, _EXIT_SECONDS if connection.loaded else 0)
