"""What every request goes through: its id, the key check, the refusal during a drain, and the access log."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Mapping

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.config.logs import request_id
from service.protocol.errors import CLIENT_GONE, RequestError, unavailable
from service.worker.exchange import exchange_of
from service.worker.state import WorkerState

log = logging.getLogger(__name__)

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/metrics")
_USABLE_ID = re.compile(r"[!-~]{1,128}")
_OWN_PREFIX, _own_numbers = secrets.token_hex(6) + "-", itertools.count()
_HEADERS = {
    503: [(b"retry-after", b"1")],
    401: [(b"www-authenticate", b"Bearer"), (b"www-authenticate", b'Basic realm="convserve"')],
}


def set_request_id(given: str | None) -> None:
    """Sets the current request's id. The first usable one that the caller gives wins, and until then the
    server makes one up."""
    known = request_id.get()
    if given and (not known or known.startswith(_OWN_PREFIX)) and _USABLE_ID.fullmatch(given):
        request_id.set(given)
    elif not known:
        request_id.set(f"{_OWN_PREFIX}{next(_own_numbers)}")


class RequestContext:
    """A context manager for one HTTP or gRPC request. Set `status` to what the access log should say."""

    def __init__(self, state: WorkerState, method: str, path: str, given_id: str | None) -> None:
        self._state, self._method, self._path = state, method, path
        self._started, self._is_counted, self.status = time.perf_counter(), False, CLIENT_GONE
        request_id.set(None)
        set_request_id(given_id)

    def __enter__(self) -> "RequestContext":
        return self

    def admit(self, authorization: bytes) -> None:
        """Counts the request as in flight. Raises RequestError for a wrong key, or during a drain."""
        if not self._state.credentials.admits(authorization):
            raise RequestError(401, _why_refused(authorization))
        if self._state.view.draining:
            raise unavailable("the server is stopping")
        self._state.in_flight += 1
        self._is_counted = True

    def __exit__(self, *_: object) -> None:
        self._state.in_flight -= self._is_counted
        if self._state.settings.access_log:
            path, seconds = self._path[:200], round(time.perf_counter() - self._started, 6)
            fields = {"method": self._method, "path": path, "status": self.status, "seconds": seconds}
            log.info(
                "%s %a %d %.1f ms", self._method, path, self.status, 1e3 * seconds, extra={"fields": fields}
            )


def _why_refused(authorization: bytes) -> str:
    scheme, _, key = authorization.strip().lower().partition(b" ")
    has_key = key and scheme in (b"bearer", b"basic")
    problem = "the key is not one that the server accepts" if has_key else "the request has no key"
    return (
        f"{problem}; send one in the header Authorization: Bearer KEY, or in a browser enter it as the "
        "password, with any user name"
    )


class RequestMiddleware:
    """ASGI middleware that runs each HTTP request in a RequestContext, and frees its memory afterwards."""

    def __init__(self, app: ASGIApp, state: WorkerState) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Of these two headers the last counts, which is the one that a proxy adds.
        exchange, headers = exchange_of(scope), dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"").decode("latin-1")

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_context.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", str(request_id.get()).encode())]
                if exchange.server_timing and message["status"] == 200:
                    message["headers"].append((b"server-timing", exchange.server_timing()))
            await send(message)

        exchange.task = asyncio.current_task()
        try:
            with RequestContext(self._state, scope["method"], scope["path"], given_id) as request_context:
                app = self._app
                try:
                    if scope["path"] not in _OPEN_PATHS:
                        request_context.admit(headers.get(b"authorization", b""))
                except RequestError as error:
                    app = error_response(error.status, str(error))
                if not exchange.is_disconnected:
                    await app(scope, receive, send_with_id)
        except asyncio.CancelledError:
            if not exchange.is_disconnected:
                raise
        finally:
            exchange.close()


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Builds the JSON response for an error, with the headers that its status needs."""
    response = JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)
    response.raw_headers += _HEADERS.get(status, ())
    return response
