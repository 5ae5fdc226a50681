"""One engine process, as the HTTP process sees it."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from service.engine import messages
from service.engine.messages import Message
from service.engine.shared_memory import SharedMemory

_EXIT_SECONDS = 10


@dataclass
class Connection:
    pid: int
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
async def start_engine(memory: SharedMemory) -> AsyncIterator[Connection]:
    """On exit the process is gone. One that has loaded gets time to release the GPU first."""
    ours, theirs = socket.socketpair()
    with theirs:
        descriptors = (theirs.fileno(), memory.descriptor)
        # -P keeps the working directory's packages out, and a session of its own keeps Ctrl-C out.
        command = [sys.executable, "-P", "-m", "service.engine", *map(str, descriptors)]
        process = await asyncio.create_subprocess_exec(*command, pass_fds=descriptors, start_new_session=True)
    connection = Connection(process.pid, *await asyncio.open_unix_connection(sock=ours))
    try:
        yield connection
    finally:
        connection.writer.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_SECONDS if connection.loaded else 0)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
