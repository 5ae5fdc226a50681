"""Reads request bodies in any supported encoding."""

import asyncio
import re
import zlib
from collections.abc import AsyncGenerator
from typing import TypeVar

from pydantic import BaseModel
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from service.config.units import format_size
from service.protocol import schemas
from service.protocol.encoded_images import from_document, too_many_images
from service.protocol.errors import RequestError
from service.protocol.http_codec import LARGE_JSON_BYTES
from service.worker.exchange import exchange_of, too_large
from service.worker.state import LONG_WORK_BYTES, state_of

Document = TypeVar("Document", bound=BaseModel)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# A form is parsed in pieces of this size, and other requests are served between them.
_FORM_PIECE_BYTES = 64 << 10
# Deflate expands its input up to a thousand times.
_LONG_COMPRESSED_BYTES = 32 << 10
_JSON_START, _JSON_START_BYTES = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=[{\[])"), 256


async def read_body(request: Request) -> memoryview:
    """Waits for the whole body, and decompresses it. The memory is valid until the request is answered."""
    exchange = exchange_of(request.scope)
    encoding = exchange.header(b"content-encoding").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise RequestError(415, f"Content-Encoding {encoding!r} is not supported; send gzip, deflate or none")
    state, body = state_of(request), await exchange.body()
    if encoding in ("", "identity"):
        return body
    expanded = await state.compute(
        lambda: _decompress(body, encoding, state.settings.max_body_size),
        is_long=len(body) > _LONG_COMPRESSED_BYTES,
    )
    state.pools.charge(len(expanded), exchange.lease)
    return memoryview(expanded)


async def read_document(request: Request, kind: type[Document], advice: str) -> Document:
    """Reads the body as JSON of this `kind`. An empty body counts as {}."""
    if len(body := await read_body(request)) > schemas.MAX_DOCUMENT_BYTES:
        limit = format_size(schemas.MAX_DOCUMENT_BYTES)
        raise RequestError(413, f"the body is over this route's limit of {limit}; send {advice}")
    text = bytes(body).strip() or b"{}"
    return schemas.checked(lambda: kind.model_validate_json(text), advice)


async def read_file(request: Request) -> memoryview:
    """Reads an upload: the body itself, or the one file of a multipart form."""
    body = await read_body(request)
    return (await _form_files(request, body, 1))[0][0] if _is_form(request) else body


async def read_images(request: Request) -> list[memoryview]:
    """Reads one image or several: the body itself, the files of a multipart form, or base64 in JSON."""
    body, state = await read_body(request), state_of(request)
    limit = state.settings.max_request_images
    if _is_form(request):
        files, fields = await _form_files(request, body, limit)
        if fields:
            raise RequestError(
                400, f"the form's field {fields[0][:100]!r} is no file; parameters go in the query"
            )
        return files
    # No image format starts with a brace, so the content type need not be right.
    if not (start := _JSON_START.match(body[:_JSON_START_BYTES])):
        return [body]
    return await state.compute(
        lambda: from_document(body[start.end() :], limit),
        len(body) > LARGE_JSON_BYTES,
        len(body) > LONG_WORK_BYTES,
    )


def _is_form(request: Request) -> bool:
    return exchange_of(request.scope).header(b"content-type").lower().startswith("multipart/form-data")


async def _form_files(
    request: Request, body: memoryview, max_files: int
) -> tuple[list[memoryview], list[str]]:
    """The files of a multipart form, of which there is at least one, and the names of its other fields."""

    async def stream() -> AsyncGenerator[bytes]:
        for start in range(0, len(body), _FORM_PIECE_BYTES):
            yield bytes(body[start : start + _FORM_PIECE_BYTES])
            await asyncio.sleep(0)

    parser = MultiPartParser(request.headers, stream(), max_files=max_files, max_fields=16)
    parser.spool_max_size = len(body)  # never to disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if max_files > 1 and error.message.startswith("Too many files"):
            raise too_many_images("too many", max_files) from error
        wanted = "one file" if max_files == 1 else "files"
        raise RequestError(400, f"send a form with {wanted}. {error.message}") from error
    try:
        items = form.multi_items()
        files = [memoryview(await value.read()) for _, value in items if isinstance(value, UploadFile)]
    finally:
        await form.close()
    if not files:
        raise RequestError(400, "the form has no file; send one, as with curl -F file=@photo.jpg")
    return files, [name for name, value in items if not isinstance(value, UploadFile)]


def _decompress(data: memoryview, encoding: str, limit_bytes: int) -> bytes:
    # Some clients send "deflate" without the zlib header that it should have.
    bare = encoding == "deflate" and int.from_bytes(data[:2]) % 31 != 0
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS if bare else _GZIP_OR_ZLIB)
    try:
        body = decompressor.decompress(data, limit_bytes + 1)
    except zlib.error as error:
        raise RequestError(400, f"the body is not valid {encoding}: {error}") from error
    if len(body) > limit_bytes:
        raise too_large("the decompressed body", limit_bytes)
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(
            400, f"the body must be one whole {encoding} stream; it is cut off or has more after it"
        )
    return body
