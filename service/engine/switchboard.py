"""The engine's sockets to the workers. No thread ever waits for a worker to read."""

import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from service.engine.lane import ending_the_process
from service.engine.messages import Detached
from service.ipc import wire
from service.ipc.children import Chute
from service.ipc.ledger import Account
from service.ipc.wire import Infer, Reply

_PULSE_SECONDS = 0.1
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
    def __init__(self, chute: Chute, pulse: Account, report: Callable[[Detached], None]) -> None:
        self._chute, self._pulse, self._report = chute, pulse, report
        self._poll, self._lock = select.epoll(), threading.Lock()
        self._links: dict[int, _Link] = {}
        self._link_of: dict[int, _Link] = {}
        self._is_running = True

    @contextmanager
    def running(self, requests: Requests) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, args=(requests,), name="switchboard")
        thread.start()
        try:
            yield
        finally:
            self._is_running = False
            thread.join()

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

    def _serve(self, requests: Requests) -> None:
        with ending_the_process():
            self._poll.register(self._chute.end, select.EPOLLIN)
            while self._is_running:
                self._pulse[0] = time.monotonic()
                for descriptor, events in self._poll.poll(_PULSE_SECONDS):
                    if not (link := self._links.get(descriptor)):
                        self._accept(events)
                    elif events == select.EPOLLOUT:
                        with self._lock:
                            self._flush(link)
                    else:
                        self._read(link, requests)

    def _accept(self, events: int) -> None:
        for worker, end in self._chute.take():
            end.setblocking(False)
            self._links[end.fileno()] = _Link(worker, end)
            self._poll.register(end, select.EPOLLIN)
        if events & select.EPOLLHUP:
            self._is_running = False

    def _read(self, link: _Link, requests: Requests) -> None:
        try:
            data = link.end.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            self._drop(link, requests)
        for order in link.decoder.orders(data):
            if isinstance(order, Infer):
                self._link_of[order.id] = link
                link.unanswered.add(order.id)
                requests.submit(order)
            else:
                requests.cancel(order.id)

    def _drop(self, link: _Link, requests: Requests) -> None:
        """The worker's memory is another's only once none of its requests can still be written to."""
        with self._lock:
            link.is_open, unanswered = False, list(link.unanswered)
            del self._links[link.end.fileno()]
            self._poll.unregister(link.end)
            link.end.close()
        for request_id in unanswered:
            requests.cancel(request_id)
        if not unanswered:
            self._report(Detached(link.worker))

    def _flush(self, link: _Link) -> None:
        with suppress(BlockingIOError, ConnectionError):
            del link.backlog[: link.end.send(link.backlog)]
        if bool(link.backlog) != link.is_clogged:
            link.is_clogged = bool(link.backlog)
            self._poll.modify(link.end, select.EPOLLIN | select.EPOLLOUT * link.is_clogged)
