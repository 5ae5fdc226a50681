"""Starting engines and workers. This imports nothing heavy, so they load while the supervisor does."""

import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpu.processes import die_with

if TYPE_CHECKING:
    from service.ipc.layout import Layout

_MOST_OPEN_FILES = 65536


class Chute:
    """It passes open sockets to another process, each with a small number. It never blocks."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        end.setblocking(False)

    def put(self, passed: socket.socket, number: int = 0) -> bool:
        """False if it is full, or the other process is gone."""
        try:
            socket.send_fds(self.end, [bytes([number])], [passed.fileno()])
        except OSError:
            return False
        return True

    def take(self) -> Iterator[tuple[int, socket.socket]]:
        with suppress(BlockingIOError, ConnectionError):
            while (message := socket.recv_fds(self.end, 1, 1))[0]:
                yield from ((message[0][0], socket.socket(fileno=descriptor)) for descriptor in message[1])


@dataclass(frozen=True)
class Ends:
    """One side of the sockets between the supervisor and a child. `links` brings the sockets between
    workers and engines, and `clients` the connections that the supervisor has accepted."""

    control: socket.socket
    links: Chute
    clients: Chute

    @property
    def sockets(self) -> tuple[socket.socket, ...]:
        return self.control, self.links.end, self.clients.end

    def close(self) -> None:
        for end in self.sockets:
            end.close()


class Child:
    """Start it from the main thread, since it dies with the thread that started it."""

    def __init__(self, module: str, memory_descriptor: int) -> None:
        kinds = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_SEQPACKET)
        pairs = [socket.socketpair(type=kind) for kind in kinds]
        self.ends, theirs = (Ends(a, Chute(b), Chute(c)) for a, b, c in zip(*pairs, strict=True))
        descriptors = [memory_descriptor, *(end.fileno() for end in theirs.sockets)]
        # -P keeps the working directory's packages out, and a session of its own keeps Ctrl-C out.
        command = [sys.executable, "-P", "-m", module, *map(str, [os.getpid(), *descriptors])]
        try:
            self.process = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True)
        finally:
            theirs.close()


class Family:
    """The shared memory, and the latest process for each engine and each worker."""

    def __init__(self, layout: "Layout") -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))
        self.layout = layout
        # It has no name, so it needs no room in /dev/shm and goes with its last user.
        self.memory_descriptor = os.memfd_create("convserve")
        os.ftruncate(self.memory_descriptor, layout.total_bytes)
        self.engines = [self.new_engine() for _ in range(layout.engines)]
        self.workers = [self.new_worker() for _ in range(layout.workers)]

    def new_engine(self) -> Child:
        return Child("service.engine", self.memory_descriptor)

    def new_worker(self) -> Child:
        return Child("service.worker", self.memory_descriptor)

    def close(self) -> None:
        for child in (children := [*self.workers, *self.engines]):
            child.process.kill()
        for child in children:
            child.process.wait()
            child.ends.close()
        os.close(self.memory_descriptor)


def inherit() -> tuple[Ends, int]:
    """A child's first step. Returns its sockets and the shared memory's descriptor."""
    parent_pid, memory_descriptor, *descriptors = map(int, sys.argv[1:])
    die_with(parent_pid)
    # A service manager signals every process; this one must outlive the requests that are draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control, links, clients = (socket.socket(fileno=descriptor) for descriptor in descriptors)
    control.setblocking(True)
    return Ends(control, Chute(links), Chute(clients)), memory_descriptor
