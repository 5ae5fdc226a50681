"""Starts engines and workers. It imports nothing heavy, so that they load while the supervisor does."""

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
    from service.ipc.layout import ServerLayout

_MAX_OPEN_FILES = 65536
# Precedes the index of the GPU that an engine is going to open. It gets its settings only after its imports.
USES_GPU = "--gpu"


class SocketPasser:
    """Passes open sockets to another process (SCM_RIGHTS), each with a one-byte number. It never blocks."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(False)

    def send(self, passed: socket.socket, number: int = 0) -> bool:
        """Passes a socket. Returns False if the buffer is full or the other process is gone."""
        try:
            socket.send_fds(self.sock, [bytes([number])], [passed.fileno()])
        except OSError:
            return False
        return True

    def receive(self) -> Iterator[tuple[int, socket.socket]]:
        """Yields the sockets that have arrived, each with its number."""
        with suppress(BlockingIOError, ConnectionError):
            while (message := socket.recv_fds(self.sock, 1, 1))[0]:
                yield from ((message[0][0], socket.socket(fileno=descriptor)) for descriptor in message[1])


@dataclass(frozen=True)
class ChildSockets:
    """One side of the sockets between the supervisor and a child. `links` passes the sockets between workers
    and engines, and `clients` the connections that the supervisor has accepted."""

    control: socket.socket
    links: SocketPasser
    clients: SocketPasser

    @property
    def all(self) -> tuple[socket.socket, ...]:
        return self.control, self.links.sock, self.clients.sock

    def close(self) -> None:
        for sock in self.all:
            sock.close()


class ChildProcess:
    """A running engine or worker. It dies with the thread that starts it, so use the main thread."""

    def __init__(self, module: str, memory_descriptor: int, *flags: str) -> None:
        kinds = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_SEQPACKET)
        pairs = [socket.socketpair(type=kind) for kind in kinds]
        self.sockets, theirs = (
            ChildSockets(a, SocketPasser(b), SocketPasser(c)) for a, b, c in zip(*pairs, strict=True)
        )
        descriptors = [memory_descriptor, *(sock.fileno() for sock in theirs.all)]
        # -P keeps the working directory's packages out, and a session of its own keeps Ctrl-C out.
        command = [sys.executable, "-P", "-m", module, *map(str, [os.getpid(), *descriptors]), *flags]
        try:
            self.process = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True)
        finally:
            theirs.close()


class ChildProcesses:
    """Owns the shared memory, and the current process of each engine and each worker."""

    def __init__(self, layout: "ServerLayout") -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
        self.layout = layout
        # An anonymous file needs no room in /dev/shm, and is freed when its last user ends.
        self.memory_descriptor = os.memfd_create("convserve")
        os.ftruncate(self.memory_descriptor, layout.total_bytes)
        self.engines = [self.new_engine(index) for index in range(layout.engines)]
        self.workers = [self.new_worker() for _ in range(layout.workers)]

    def new_engine(self, index: int) -> ChildProcess:
        flags = (USES_GPU, str(self.layout.gpus[index])) if self.layout.gpus else ()
        return ChildProcess("service.engine", self.memory_descriptor, *flags)

    def new_worker(self) -> ChildProcess:
        return ChildProcess("service.worker", self.memory_descriptor)

    def close(self) -> None:
        for child in (children := [*self.workers, *self.engines]):
            child.process.kill()
        for child in children:
            child.process.wait()
            child.sockets.close()
        os.close(self.memory_descriptor)


def inherit() -> tuple[ChildSockets, int]:
    """Sets up a child process, as its first step. Returns its sockets and the shared memory's descriptor."""
    parent_pid, memory_descriptor, *descriptors = map(int, sys.argv[1:6])
    die_with(parent_pid)
    # A service manager signals every process; this one must outlive the requests that are draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control, links, clients = (socket.socket(fileno=descriptor) for descriptor in descriptors)
    control.setblocking(True)
    return ChildSockets(control, SocketPasser(links), SocketPasser(clients)), memory_descriptor
