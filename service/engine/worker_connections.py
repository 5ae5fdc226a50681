"""The engine's sockets to the workers. No thread ever waits for a worker to read.

It is the inbox of one lane, which reads the sockets itself between its steps: a second thread would cost a
wake-up for each request, and fight the lane for the interpreter. One stands in while a step takes long.
"""

import math
import os
import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from service.engine.scheduler import ending_the_process
from service.ipc import wire
from service.ipc.children import Chute
from service.ipc.counters import Account
from service.ipc.engine_messages import Detached
from service.ipc.wire import Infer, Reply

_LONG_STEP_SECONDS = 0.02
_READ_BYTES = 1 << 16


class Requests(Protocol):
    def submit(self, request: Infer) -> None: ...
    def cancel(self, request_id: int) -> None: ...


@dataclass(eq=False)
class _Link:
    worker: int
    end: socket.socket
    decoder: wire.Decoder = field(default_factory=wire.Decoder)
    unanswered: set[int] = field(default_factory=set)
    backlog: bytearray = field(default_factory=bytearray)
    is_open: bool = True
    is_clogged: bool = False


class Switchboard:
    def __init__(
        self, chute: Chute, pulse: Account, report: Callable[[Detached], None], spin_seconds: float
    ) -> None:
        self._chute, self._pulse, self._report, self._spin_seconds = chute, pulse, report, spin_seconds
        self._poll, self._lock = select.epoll(), threading.Lock()
        self._links: dict[int, _Link] = {}
        self._link_of: dict[int, _Link] = {}
        self._is_running, self._reading, self._unread_since = True, threading.Lock(), math.inf
        self._bell = os.eventfd(0)
        self._poll.register(self._bell, select.EPOLLIN)

    @contextmanager
    def running(self, requests: Requests) -> Iterator[None]:
        self._requests = requests
        self._poll.register(self._chute.end, select.EPOLLIN)
        thread = threading.Thread(target=self._stand_in, name="switchboard")
        thread.start()
        try:
            yield
        finally:
            self._is_running = False
            thread.join()

    def close(self) -> None:
        """After its lane has."""
        for link in self._links.values():
            link.end.close()
        self._poll.close()
        os.close(self._bell)

    def wait(self, seconds: float | None) -> None:
        self._unread_since = math.inf
        with self._reading:
            if seconds:
                # epoll would round the time up to whole milliseconds.
                select.select([self._poll], [], [], seconds)
            if self._serve(self._await_events() if seconds is None else self._poll.poll(0)):
                os.eventfd_read(self._bell)
        self._unread_since = time.monotonic()

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def reply(self, replies: Iterable[Reply]) -> None:
        """From any thread."""
        frames: defaultdict[_Link, list[bytes]] = defaultdict(list)
        with self._lock:
            for reply in replies:
                (link := self._link_of.pop(reply.id)).unanswered.remove(reply.id)
                frames[link].append(wire.encode_reply(reply))
            for link, own in frames.items():
                if link.is_open:
                    link.backlog += b"".join(own)
                    self._flush(link)
                elif not link.unanswered:
                    self._report(Detached(link.worker))

    def _stand_in(self) -> None:
        with ending_the_process():
            while self._is_running:
                self._pulse[0] = now = time.monotonic()
                is_needed = now - self._unread_since > _LONG_STEP_SECONDS
                if is_needed and self._reading.acquire(blocking=False):
                    self._serve(self._poll.poll(0))
                    self._reading.release()
                time.sleep(0.001 if is_needed else _LONG_STEP_SECONDS)

    def _await_events(self) -> list[tuple[int, int]]:
        deadline = time.monotonic() + self._spin_seconds
        while time.monotonic() < deadline:
            if events := self._poll.poll(0):
                return events
        return self._poll.poll()

    def _serve(self, found: list[tuple[int, int]]) -> bool:
        """Returns whether the bell has rung."""
        ready = dict(found)
        has_rung = bool(ready.pop(self._bell, 0))
        for descriptor, events in ready.items():
            if not (link := self._links.get(descriptor)):
                self._accept(events)
            elif events == select.EPOLLOUT:
                with self._lock:
                    self._flush(link)
            else:
                self._read(link)
        return has_rung

    def _accept(self, events: int) -> None:
        for worker, end in self._chute.take():
            end.setblocking(False)
            self._links[end.fileno()] = _Link(worker, end)
            self._poll.register(end, select.EPOLLIN)
        if events & select.EPOLLHUP:
            self._poll.unregister(self._chute.end)

    def _read(self, link: _Link) -> None:
        try:
            data = link.end.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            self._drop(link)
        for order in link.decoder.orders(data):
            if isinstance(order, Infer):
                self._link_of[order.id] = link
                link.unanswered.add(order.id)
                self._requests.submit(order)
            else:
                self._requests.cancel(order.id)

    def _drop(self, link: _Link) -> None:
        """The worker's memory is another's only once none of its requests can still be written to."""
        with self._lock:
            link.is_open, unanswered = False, list(link.unanswered)
            del self._links[link.end.fileno()]
            self._poll.unregister(link.end)
            link.end.close()
        for request_id in unanswered:
            self._requests.cancel(request_id)
        if not unanswered:
            self._report(Detached(link.worker))

    def _flush(self, link: _Link) -> None:
        with suppress(BlockingIOError, ConnectionError):
            del link.backlog[: link.end.send(link.backlog)]
        if bool(link.backlog) != link.is_clogged:
            link.is_clogged = bool(link.backlog)
            self._poll.modify(link.end, select.EPOLLIN | select.EPOLLOUT * link.is_clogged)
