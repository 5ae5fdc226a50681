"""Sends inference responses: compressed if that was asked for, and a large one piece by piece."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from service.ipc.pools import SMALL_BYTES
from service.protocol.http_codec import HEADER_LENGTH, ResponseBody
from service.worker.exchange import exchange_of
from service.worker.state import LONG_WORK_BYTES, state_of

_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def response_of(request: Request, body: ResponseBody, media_type: str = "application/json") -> Response:
    """Makes the response. It is compressed if the client accepts exactly one encoding, as Triton's clients
    do. Most others offer a list without being told to, and would be slowed down."""
    parts, json_bytes = body
    headers = {} if json_bytes is None else {HEADER_LENGTH: str(json_bytes)}
    media_type, nbytes = "application/octet-stream" if headers else media_type, sum(map(len, parts))
    if (encoding := exchange_of(request.scope).header(b"accept-encoding").lower()) in _FORMATS:
        compute = state_of(request).compute
        parts = await compute(lambda: _compressed(body.parts, encoding), is_long=nbytes > LONG_WORK_BYTES)
        headers["content-encoding"], nbytes = encoding, sum(map(len, parts))
    if nbytes <= SMALL_BYTES:
        return Response(b"".join(parts), 200, headers or None, media_type)
    return _LargeResponse(parts, headers | {"content-length": str(nbytes)}, media_type)


def _compressed(parts: Sequence[bytes | memoryview], encoding: str) -> list[bytes | memoryview]:
    compressor = zlib.compressobj(1, wbits=_FORMATS[encoding])
    return [*map(compressor.compress, parts), compressor.flush()]


class _LargeResponse(Response):
    """A response that is sent no faster than its client reads, so that it is never in memory twice."""

    def __init__(
        self, parts: Sequence[bytes | memoryview], headers: Mapping[str, str], media_type: str
    ) -> None:
        super().__init__(None, 200, headers, media_type)
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for part in self._parts:
            for start in range(0, len(part), SMALL_BYTES):
                # A copy, since the transport may keep a piece for longer than the request keeps its memory.
                piece = bytes(part[start : start + SMALL_BYTES])
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
        await send({"type": "http.response.body"})
