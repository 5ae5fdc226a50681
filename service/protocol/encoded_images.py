"""Image files inside a request: as base64 text in JSON, or as the elements of a BYTES tensor."""

import base64
import binascii
import math
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import orjson

from gpu.errors import InputError
from service.protocol import large_json
from service.protocol.errors import RequestError, over_limit
from service.protocol.json_data import ChunkedData
from service.protocol.tensors import MAX_STRINGS, split_strings

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,20}:")
_STANDARD = bytes.maketrans(b"-_", b"+/")
_EXAMPLE = '{"images": ["BASE64", …]}'


def check_count(count: int, limit: int) -> None:
    if count > limit:
        raise too_many_images(f"{count:,}", limit)


def too_many_images(count: str, limit: int) -> RequestError:
    return over_limit(f"the request has {count} images", f"{limit:,}", "--max-request-images", "send fewer")


def from_document(body: memoryview, limit: int) -> list[memoryview]:
    """The files in a body of {"images": [...]}."""
    try:
        document = large_json.parse(body)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON: {error}; send {_EXAMPLE}") from None
    match document:
        case {"images": [_, *_] as texts, **others} if not others:
            check_count(len(texts), limit)
            return _from_texts(texts)
    raise InputError(f"send {_EXAMPLE}, with at least one image and no other key; parameters go in the query")


def from_tensor(shape: tuple[int, ...], data: Any, blob: memoryview | None) -> list[memoryview]:
    """The files in a BYTES tensor. As binary or in gRPC's contents they are the files' bytes, and in JSON
    their base64."""
    if not 0 < (count := math.prod(shape)) <= MAX_STRINGS or shape[1:] not in ((), (1,)):
        raise InputError(f"its shape is {list(shape)}; send image files as [N] or [N, 1], with at least one")
    if blob is not None:
        return split_strings(blob, count)
    items = (
        list(islice(chain.from_iterable(data.chunks), count + 1)) if isinstance(data, ChunkedData) else data
    )
    if not isinstance(items, list) or len(items) != count:
        raise InputError(f"its data must be a list of {count} image files in base64")
    return _from_texts(item[0] if isinstance(item, list) and len(item) == 1 else item for item in items)


def _from_texts(texts: Iterable[object]) -> list[memoryview]:
    return [
        memoryview(text if isinstance(text, bytes) else _decoded(text, i)) for i, text in enumerate(texts)
    ]


def _decoded(text: object, index: int) -> bytes:
    """Decodes a data: URI, or base64 in either alphabet, with or without its line breaks and its padding."""
    problem = "is not base64 text or a base64 data: URI"
    if isinstance(text, str) and ((uri := _DATA_URI.match(text)) or not _URL.match(text)):
        bare = text[uri.end() if uri else 0 :].encode().translate(_STANDARD, b" \t\r\n").rstrip(b"=")
        try:
            return base64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
        except binascii.Error:
            pass
    elif isinstance(text, str):
        problem += ", and the server fetches no URL"
    raise InputError(f"image {index} {problem}; send the file's bytes in base64")
