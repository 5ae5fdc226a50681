"""Reading a request's body within the limit, whatever its transfer and content encodings."""

import zlib
from collections.abc import AsyncGenerator

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from service.errors import RequestError
from service.units import format_size

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: Request, limit_bytes: int) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise RequestError(415, f"Content-Encoding {encoding!r} is not supported; send gzip, deflate or none")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit_bytes:
        raise _too_large("the body", limit_bytes)
    chunks, nbytes = [], 0
    try:
        async for chunk in request.stream():
            if (nbytes := nbytes + len(chunk)) > limit_bytes:
                raise _too_large("the body", limit_bytes)
            chunks.append(chunk)
    except ClientDisconnect:
        raise client_gone() from None
    body = b"".join(chunks)
    return (
        body
        if encoding in ("", "identity")
        else await run_in_threadpool(_decompress, body, encoding, limit_bytes)
    )


async def read_file(request: Request, limit_bytes: int) -> bytes:
    """The body itself, or the one file of a multipart form."""
    body = await read_body(request, limit_bytes)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body

    async def stream() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(request.headers, stream(), max_files=1, max_fields=16)
    parser.spool_max_size = limit_bytes  # never to disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise RequestError(400, f"send a form with one file. {error.message}") from error
    try:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return await value.read()
    finally:
        await form.close()
    raise RequestError(400, "the form has no file; send one, as with curl -F file=@photo.jpg")


def client_gone() -> RequestError:
    """Nobody receives it. 499 is what proxies log for this."""
    return RequestError(499, "the client closed the connection", "cancelled")


def _decompress(data: bytes, encoding: str, limit_bytes: int) -> bytes:
    # Some clients send "deflate" without the zlib header that it should have.
    bare = encoding == "deflate" and int.from_bytes(data[:2]) % 31 != 0
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS if bare else _GZIP_OR_ZLIB)
    try:
        body = decompressor.decompress(data, limit_bytes + 1)
    except zlib.error as error:
        raise RequestError(400, f"the body is not valid {encoding}: {error}") from error
    if len(body) > limit_bytes:
        raise _too_large("the decompressed body", limit_bytes)
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(
            400, f"the body must be one whole {encoding} stream; it is cut off or has more after it"
        )
    return body


def _too_large(what: str, limit_bytes: int) -> RequestError:
    return RequestError(413, f"{what} is over the limit of {format_size(limit_bytes)} (--max-body-size)")
