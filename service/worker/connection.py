"""An HTTP connection, built on uvicorn's protocol class.

uvicorn parses requests and writes responses. This adds receiving bodies straight into shared memory,
timeouts for slow clients, and answers to clients that half-close. The class is not public in uvicorn, so no
other module may depend on it.
"""

import asyncio
import socket
import time
from typing import Any, cast

import httptools
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from service.protocol.errors import RequestError, client_too_slow
from service.worker.exchange import JSON_LENGTH_HEADER, SCOPE_KEY, HttpExchange, exchange_of
from service.worker.middleware import error_response
from service.worker.state import WorkerState

# Longer than the 60 s of common load balancers, which then never send on a connection that is closing.
KEEP_ALIVE_SECONDS = 75
MAX_HEAD_BYTES = 64 << 10
# Reads of a request's head are small, because any body bytes that come with it must be copied.
_HEAD_READ_BYTES = 4 << 10
# The read buffer that all connections share, one at a time.
_SCRATCH = memoryview(bytearray(256 << 10))
# How every response starts, and how long after a client's end of file that much of it is sent ahead.
_RESPONSE_START, _PROBE_SECONDS = b"HTTP/1.1 ", 0.5
# While memory is short, how long a client may leave one piece of its response unread.
_UNREAD_SECONDS = 2


class HttpConnection(HttpToolsProtocol):
    """One client's connection. `exchange` is the request whose body is arriving."""

    def __init__(self, config: Config, shared: ServerState, state: WorkerState) -> None:
        super().__init__(config, shared, {"worker": state})
        self.access_log, self._state = False, state
        self.exchange: HttpExchange | None = None
        self._served: HttpExchange | None = None
        self._is_reading, self._head_bytes, self._unsent_bytes = False, 0, 0
        self.timeout_at = time.monotonic() + state.settings.client_timeout
        self._blocked_since: float | None = None
        self._paused_since: float | None = None
        self._half_closed_at: float | None = None
        self._probed: RequestResponseCycle | None = None

    @property
    def is_serving(self) -> bool:
        """Whether a whole request waits for its answer."""
        return bool(self.pipeline or (self.cycle and not self.cycle.response_complete and not self.exchange))

    def buffer(self) -> memoryview:
        """Where the next read should go: the body's shared memory if it has any, else the scratch buffer."""
        if not (exchange := self.exchange):
            return _SCRATCH[:_HEAD_READ_BYTES]
        return (
            (exchange.free_space or _SCRATCH[: exchange.missing_bytes])
            if exchange.missing_bytes
            else _SCRATCH
        )

    def received(self, nbytes: int) -> None:
        """Handles `nbytes` that were read into `buffer()`. A body of known length bypasses the parser."""
        if not ((exchange := self.exchange) and exchange.missing_bytes):
            self._parse(_SCRATCH[:nbytes])
            return
        if exchange.free_space:
            exchange.advance(nbytes)
        else:
            exchange.append(_SCRATCH[:nbytes])
        if not exchange.missing_bytes:
            self._renew_parser()
            self._finish()

    def check(self, now: float) -> None:
        """Closes the connection if the client is too slow to send or to read."""
        seconds = self._state.settings.client_timeout
        is_write_blocked = self.transport.get_write_buffer_size() > 0
        self._blocked_since = (self._blocked_since or now) if is_write_blocked else None
        is_unread = self._paused_since and now > self._paused_since + _UNREAD_SECONDS
        if (
            (self._blocked_since and now > self._blocked_since + seconds)
            or (is_unread and self._state.pools.is_short)
            or (self._half_closed_at and now > self._half_closed_at + _PROBE_SECONDS and self._is_gone())
        ):
            self.transport.abort()
        elif self.is_serving or is_write_blocked:
            self.timeout_at = max(self.timeout_at, now + seconds)
        elif now > self.timeout_at:
            self.end(client_too_slow(seconds))

    def half_close(self) -> bool:
        """Handles the end of what the client sends. Returns whether to stay open, for an answer that is due.
        The TLS transport cannot."""
        if self.is_serving and self.scheme == "http":
            self._half_closed_at = self._half_closed_at or time.monotonic()
        return bool(self._half_closed_at)

    def end(self, error: RequestError) -> None:
        """Closes the connection. A request that is still arriving is first answered with the error."""
        if self.exchange and not self.cycle.response_started:
            self.cycle.keep_alive = False
            self.exchange.fail(error)
        elif self._is_reading and not self.exchange:
            self._refuse(error)
        else:
            self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_reading, self._head_bytes = True, 0
        self.timeout_at = time.monotonic() + self._state.settings.client_timeout

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        state, headers = self._state, dict(reversed(self.headers))
        exchange = HttpExchange(state.pools, state.settings.max_body_size, headers)
        cast(dict[str, Any], self.scope)[SCOPE_KEY] = exchange
        super().on_headers_complete()
        self.exchange = exchange
        if self.scope["method"] == "POST" and self.scope["path"].endswith(("/infer", "/image", "/predict")):
            self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport))
            if b"content-encoding" not in headers:
                start = headers.get(JSON_LENGTH_HEADER, b"")[:20]
                exchange.reserve(int(start) if start.isdigit() else 0)
        if self.expect_100_continue:
            self._defer_continue(exchange, self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self.exchange:
            self.exchange.append(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._finish()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._half_closed_at and self._served_cycle.response_complete:
            self.transport.close()
        elif self.pipeline and not self.transport.is_closing():
            self.flow.pause_reading()
        if not self._is_reading:
            self.timeout_at = time.monotonic() + KEEP_ALIVE_SECONDS

    def pause_writing(self) -> None:
        super().pause_writing()
        self._paused_since = time.monotonic()
        self._charge_unsent(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._paused_since = None
        self._charge_unsent(0)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._charge_unsent(0)
        self._unset_keepalive_if_required()
        if self._served:
            self._served_cycle.disconnected = True
            self._served.abandon()
        while self.pipeline:
            exchange_of(cast(dict[str, Any], self.pipeline.pop()[0].scope)).close()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._served_cycle, self._served = cycle, exchange_of(cast(dict[str, Any], cycle.scope))
        super()._start_asgi_task(cycle, app)

    def _is_gone(self) -> bool:
        """Whether a client that sends no more has closed its socket, and not only half of it. TCP tells them
        apart only by a reset in reply to data, so the first bytes of the response are sent ahead."""
        if self.transport.is_closing():
            return False
        if (cycle := self._served_cycle) is not self._probed and not cycle.response_started:
            self._probed = cycle
            cycle.transport = cast(asyncio.Transport, _AfterProbe(self.transport))
            self.transport.write(_RESPONSE_START)
        return bool(self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _parse(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(RequestError(400, "the request is not valid HTTP/1.1"))
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(
                RequestError(431, f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes")
            )

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Parses a request again without its Upgrade header. Java's client and `curl --http2` offer HTTP/2,
        and the parser then skips the request's body."""
        lines = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self._refuse(RequestError(400, "this server is no proxy"))
            return
        first = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self._renew_parser()
        self._parse(b"".join([first, *lines, b"\r\n", rest]))

    def _defer_continue(self, exchange: HttpExchange, cycle: RequestResponseCycle) -> None:
        """Holds back "100 Continue" until a route reads the body. A client that is refused before then may or
        may not send its body, so its connection closes."""
        keep_alive, cycle.keep_alive = cycle.keep_alive, False

        def send_continue() -> None:
            cycle.keep_alive = keep_alive
            if not self.transport.is_closing():
                self.transport.write(STATUS_LINE[100] + b"\r\n")

        exchange.send_continue = send_continue

    def _finish(self) -> None:
        if self.exchange:
            self.exchange.finish()
        self.exchange, self._is_reading, self._head_bytes = None, False, 0

    def _renew_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _refuse(self, error: RequestError) -> None:
        """Writes an error response directly, and closes the connection."""
        if not self.transport.is_closing():
            response = error_response(error.status, str(error), {"connection": "close"})
            lines = [b"%s: %s\r\n" % pair for pair in response.raw_headers]
            self.transport.write(b"".join([STATUS_LINE[error.status], *lines, b"\r\n", response.body]))
            self.transport.close()

    def _charge_unsent(self, unsent_bytes: int) -> None:
        """Counts the response bytes that the client has not read."""
        self._state.pools.unsent_bytes += unsent_bytes - self._unsent_bytes
        self._unsent_bytes = unsent_bytes


class _OneWrite:
    """Holds a response's head back until its body comes, which saves a packet and the client a wake-up."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self._has_sent_head = transport, b"", False
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._has_sent_head:
            self._transport.write(data)
        elif self._head:
            self._transport.writelines((self._head, data))
            self._has_sent_head = True
        else:
            self._head = data


class _AfterProbe:
    """Writes a response whose first bytes have been sent ahead."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._sent = transport, _RESPONSE_START
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        self._transport.write(data.removeprefix(self._sent))
        self._sent = b""


class BufferedReceiver(asyncio.BufferedProtocol):
    """Adapts a connection to asyncio's buffered protocol. uvloop fills a protocol's own buffer only if it is
    not an `asyncio.Protocol`, which uvicorn's is."""

    def __init__(self, connection: HttpConnection) -> None:
        self._connection, self.closed = connection, asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection.connection_made(cast(asyncio.Transport, transport))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._connection.connection_lost(exc)

    def eof_received(self) -> bool:
        return self._connection.half_close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connection.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.received(nbytes)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
