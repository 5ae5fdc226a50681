"""The engine's sockets to the workers. No thread ever waits for a worker to read."""

import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from service.engine.scheduler import exit_on_error
from service.ipc import wire
from service.ipc.children import SocketPasser
from service.ipc.counters import CounterRow
from service.ipc.engine_messages import WorkerDetached
from service.ipc.wire import Infer, Reply

_LONG_STEP_SECONDS = 0.02
_READ_BYTES = 1 << 16
# One call writes at most this many buffers, which is below the kernel's limit.
_WRITE_PARTS = 512


class RequestSink(Protocol):
    """Where the requests that are read go."""

    def submit(self, request: Infer) -> None: ...
    def cancel(self, request_id: int) -> None: ...


@dataclass(eq=False)
class _WorkerLink:
    """The socket to one worker. `backlog` has the replies that it has not taken yet."""

    worker: int
    sock: socket.socket
    decoder: wire.FrameDecoder = field(default_factory=wire.FrameDecoder)
    unanswered: set[int] = field(default_factory=set)
    backlog: deque[bytes | memoryview] = field(default_factory=deque)
    is_open: bool = True
    is_write_blocked: bool = False


class WorkerConnections:
    """Reads the workers' requests and writes the replies.

    It is the inbox of one scheduler, which reads the sockets itself between its steps: a second thread would
    cost a wake-up for each request, and compete with the scheduler for the GIL. A backup thread reads only
    while a step takes long.
    """

    def __init__(
        self,
        passer: SocketPasser,
        heartbeat: CounterRow,
        report: Callable[[WorkerDetached], None],
        spin_seconds: float,
    ) -> None:
        self._passer = passer
        self._heartbeat = heartbeat
        self._report = report
        self._spin_seconds = spin_seconds
        self._poll, self._lock = select.epoll(), threading.Lock()
        self._links: dict[int, _WorkerLink] = {}
        self._link_of: dict[int, _WorkerLink] = {}
        self._is_running, self._reading, self._unread_since = True, threading.Lock(), math.inf
        self._wake_fd = os.eventfd(0)
        self._poll.register(self._wake_fd, select.EPOLLIN)

    @contextmanager
    def running(self, requests: RequestSink) -> Iterator[None]:
        """Accepts workers and runs the backup reader for the length of the block."""
        self._requests = requests
        self._poll.register(self._passer.sock, select.EPOLLIN)
        thread = threading.Thread(target=self._run_backup_reader, name="backup reader")
        thread.start()
        try:
            yield
        finally:
            self._is_running = False
            thread.join()

    def close(self) -> None:
        """Closes the sockets. Close the scheduler first."""
        for link in self._links.values():
            link.sock.close()
        self._poll.close()
        os.close(self._wake_fd)

    def wait(self, seconds: float | None) -> None:
        """Reads whatever requests have come, after waiting up to `seconds` for any event."""
        self._unread_since = math.inf
        with self._reading:
            if self._serve(self._poll.poll(0) if seconds == 0 else self._await_events(seconds)):
                os.eventfd_read(self._wake_fd)
        self._unread_since = time.monotonic()

    def wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def reply(self, replies: Iterable[Reply]) -> None:
        """Sends each reply to the worker that made the request. Any thread may call it."""
        links = set()
        with self._lock:
            for reply in replies:
                (link := self._link_of.pop(reply.id)).unanswered.remove(reply.id)
                links.add(link)
                if link.is_open:
                    link.backlog += wire.encode_reply(reply)
            for link in links:
                if link.is_open:
                    self._flush(link)
                elif not link.unanswered:
                    self._report(WorkerDetached(link.worker))

    def _run_backup_reader(self) -> None:
        with exit_on_error():
            while self._is_running:
                self._heartbeat[0] = now = time.monotonic()
                is_needed = now - self._unread_since > _LONG_STEP_SECONDS
                if is_needed and self._reading.acquire(blocking=False):
                    self._serve(self._poll.poll(0))
                    self._reading.release()
                time.sleep(0.001 if is_needed else _LONG_STEP_SECONDS)

    def _await_events(self, seconds: float | None) -> list[tuple[int, int]]:
        """Waits for an event. Unless the wait is short, it spins briefly before it sleeps."""
        spin_seconds = self._spin_seconds if seconds is None or seconds > self._spin_seconds else 0
        deadline = time.monotonic() + spin_seconds
        while time.monotonic() < deadline:
            if events := self._poll.poll(0):
                return events
        if seconds is None:
            return self._poll.poll()
        # epoll would round the time up to whole milliseconds.
        select.select([self._poll], [], [], seconds - spin_seconds)
        return self._poll.poll(0)

    def _serve(self, found: list[tuple[int, int]]) -> bool:
        """Handles the sockets' events, and returns whether `wake` was called."""
        ready = dict(found)
        was_woken = bool(ready.pop(self._wake_fd, 0))
        for descriptor, events in ready.items():
            if not (link := self._links.get(descriptor)):
                self._accept(events)
            elif events == select.EPOLLOUT:
                with self._lock:
                    self._flush(link)
            else:
                self._read(link)
        return was_woken

    def _accept(self, events: int) -> None:
        for worker, sock in self._passer.receive():
            sock.setblocking(False)
            self._links[sock.fileno()] = _WorkerLink(worker, sock)
            self._poll.register(sock, select.EPOLLIN)
        if events & select.EPOLLHUP:
            self._poll.unregister(self._passer.sock)

    def _read(self, link: _WorkerLink) -> None:
        try:
            data = link.sock.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            self._drop(link)
        for message in link.decoder.requests(data):
            if isinstance(message, Infer):
                self._link_of[message.id] = link
                link.unanswered.add(message.id)
                self._requests.submit(message)
            else:
                self._requests.cancel(message.id)

    def _drop(self, link: _WorkerLink) -> None:
        """Closes a worker's link and cancels its requests. The worker is reported as detached only once none
        of them can still be written to, since its replacement gets its memory."""
        with self._lock:
            link.is_open, unanswered = False, list(link.unanswered)
            del self._links[link.sock.fileno()]
            self._poll.unregister(link.sock)
            link.sock.close()
        for request_id in unanswered:
            self._requests.cancel(request_id)
        if not unanswered:
            self._report(WorkerDetached(link.worker))

    def _flush(self, link: _WorkerLink) -> None:
        with suppress(BlockingIOError, ConnectionError):
            sent = link.sock.sendmsg(islice(link.backlog, _WRITE_PARTS))
            while sent and sent >= len(link.backlog[0]):
                sent -= len(link.backlog.popleft())
            if sent:
                link.backlog[0] = memoryview(link.backlog[0])[sent:]
        if bool(link.backlog) != link.is_write_blocked:
            link.is_write_blocked = bool(link.backlog)
            self._poll.modify(link.sock, select.EPOLLIN | select.EPOLLOUT * link.is_write_blocked)
