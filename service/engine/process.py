"""The engine process. It serves until its socket closes, which the other side's death also does."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from gpu.errors import UserError
from service.console import configure_logging, progress_bars
from service.engine import messages
from service.engine.fleet import Fleet, return_host_memory
from service.engine.loading import Loader
from service.engine.messages import Cancel, Infer, Load, LoadFailed, Message, Start, Unload
from service.engine.shared_memory import SharedMemory

_SWITCH_SECONDS = 1e-4


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, suppress(ConnectionError):
            self._connection.sendall(messages.encode(message))

    def receive(self) -> Iterator[Message]:
        with suppress(ConnectionError):
            while len(header := self._reader.read(messages.LENGTH.size)) == messages.LENGTH.size:
                yield messages.decode(self._reader.read(messages.LENGTH.unpack(header)[0]))


def main(socket_descriptor: int, memory_descriptor: int) -> int:
    # A service manager signals every process; this one must outlive the requests that are draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging()
    channel, memory = _Channel(socket.socket(fileno=socket_descriptor)), SharedMemory(memory_descriptor)
    incoming = channel.receive()
    start = next(incoming, None)
    if not isinstance(start, Start):
        return 1
    with ExitStack() as stack:
        loader = stack.enter_context(closing(Loader(start.settings)))
        try:
            fleet = _start(start, loader, memory, channel, stack)
        except UserError as error:
            channel.send(LoadFailed(str(error)))
            return 1
        changes = stack.enter_context(ThreadPoolExecutor(1, "loader"))
        for message in incoming:
            if isinstance(message, Infer):
                fleet.submit(message)
            elif isinstance(message, Cancel):
                fleet.cancel(message.id)
            elif isinstance(message, Load | Unload):
                changes.submit(fleet.change, message)
    return 0


def _start(start: Start, loader: Loader, memory: SharedMemory, channel: _Channel, stack: ExitStack) -> Fleet:
    with progress_bars() as progress:
        loaded = loader.load(start.sources, progress, skip_broken=start.skip_broken)
    if gpu := loader.gpu:
        stack.enter_context(gpu.pinned(memory.bytes))
    # Planning a new shape is pure Python. By default it would hold the interpreter for 5 ms at each of a
    # batch's calls to the driver, and now and then for a collection of all that loading has made.
    sys.setswitchinterval(_SWITCH_SECONDS)
    return_host_memory()
    gc.freeze()
    fleet = stack.enter_context(closing(Fleet(loader, memory, channel.send)))
    channel.send(fleet.admit(start.sources, loaded))
    return fleet
