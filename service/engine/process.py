"""The engine process. It serves until its socket closes, which the other side's death also does."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from gpu.errors import UserError
from service.console import configure_logging, progress_bars
from service.engine import messages
from service.engine.batcher import Limits
from service.engine.lane import Lane
from service.engine.loading import Loaded, load_models
from service.engine.messages import Cancel, GpuInfo, Infer, LoadFailed, Message, Ready, Start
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
        try:
            with progress_bars() as progress:
                loaded = stack.enter_context(load_models(start.sources, start.settings, progress))
            if loaded.gpu:
                stack.enter_context(loaded.gpu.pinned(memory.bytes))
        except UserError as error:
            channel.send(LoadFailed(str(error)))
            return 1
        # Planning a new shape is pure Python. By default it would hold the interpreter for 5 ms at each of a
        # batch's calls to the driver, and now and then for a collection of all that loading has made.
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()
        lanes = _open_lanes(start, loaded, memory, channel, stack)
        gpu = GpuInfo(loaded.gpu.name, loaded.gpu.description, loaded.gpu.uuid) if loaded.gpu else None
        channel.send(Ready(loaded.models, gpu, loaded.gpu.allocations if loaded.gpu else 0))
        for message in incoming:
            if isinstance(message, Infer):
                lanes[loaded.models[message.model].plan.device].submit(message)
            elif isinstance(message, Cancel):
                for lane in lanes.values():
                    lane.cancel(message.id)
    return 0


def _open_lanes(
    start: Start, loaded: Loaded, memory: SharedMemory, channel: _Channel, stack: ExitStack
) -> dict[str, Lane]:
    """One for each device, so that a slow model on the CPU does not hold up the GPU."""
    limits = {
        source.name: Limits(source.settings.max_batch_size, source.settings.max_batch_delay)
        for source in start.sources
    }
    return {
        device: stack.enter_context(
            closing(
                Lane(loaded.runners, limits, None if device == "cpu" else loaded.gpu, memory, channel.send)
            )
        )
        for device in {model.plan.device for model in loaded.models.values()}
    }
