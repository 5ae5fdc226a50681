"""Parses and writes HTTP inference bodies: the Open Inference Protocol, with Triton's binary tensors."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC
from gpu.graph.tensors import Array
from service.protocol import large_json
from service.protocol.interface import ModelInterface
from service.protocol.requests import OutputOptions, ParsedRequest, Regions, check_request, validated
from service.protocol.schemas import InferRequest, RequestInput
from service.protocol.tensors import DATATYPES, STRINGS, from_bytes, name_of, to_bytes

HEADER_LENGTH = "Inference-Header-Content-Length"
# Reading this much JSON takes a millisecond or two: too long for the event loop.
LARGE_JSON_BYTES = 100_000
_SHORT_JSON_BYTES = 1024
# An output with more elements is written in chunks of so many, since a call to orjson holds the GIL.
_CHUNK_ELEMENTS = 1 << 15


class ResponseBody(NamedTuple):
    """A response in parts, which may be views of the outputs. `json_bytes` is None if all of it is JSON."""

    parts: list[bytes | memoryview]
    json_bytes: int | None = None


def json_length(header_length: str | None, body_bytes: int) -> int:
    """Returns how many bytes at the start of the body are JSON."""
    if header_length is None:
        return body_bytes
    if not (header_length.isdecimal() and len(header_length) < 20):
        raise InputError(f"{HEADER_LENGTH} must be the number of bytes of JSON that start the body")
    if int(header_length) > body_bytes:
        raise InputError(f"{HEADER_LENGTH} is {header_length}, but the whole body has {body_bytes} bytes")
    return int(header_length)


def parse_request(
    body: memoryview, header_length: str | None, interface: ModelInterface, regions: Regions
) -> ParsedRequest:
    """Parses a body, and checks it against the model's signature. Binary tensors are not copied."""
    if (json_bytes := json_length(header_length, len(body))) == 0 and header_length is not None:
        return _parse_raw(body, interface)
    text = body[:json_bytes]
    request = _short_request(bytes(text)) if json_bytes <= _SHORT_JSON_BYTES else validated(_parse_json(text))
    return check_request(request, list(_blobs(request.inputs, body[json_bytes:])), interface, regions)


def write_response(
    model: str, version: str, parsed: ParsedRequest, results: Mapping[str, Array]
) -> ResponseBody:
    """Writes the response, with each output in JSON or binary as it was asked for."""
    outputs: list[dict[str, Any]] = []
    buffers: list[memoryview] = []
    chunked: dict[int, list[bytes]] = {}
    for name, options in parsed.outputs.items():
        array = results[name]
        outputs.append({"name": name, "datatype": DATATYPES[name_of(array.dtype)], "shape": array.shape})
        # An output in shared memory gets no parameters: Triton's C++ client would expect bytes in the body.
        if options.buffer is not None:
            continue
        if options.binary:
            buffers.append(to_bytes(array))
            outputs[-1]["parameters"] = {"binary_data_size": len(buffers[-1])}
        elif array.size > _CHUNK_ELEMENTS:
            chunked[len(outputs) - 1] = list(_json_chunks(name, array))
        else:
            outputs[-1]["data"] = _json_values(name, array)
    document = {"model_name": model, "model_version": version}
    document |= {} if parsed.id is None else {"id": parsed.id}
    header = (
        list(_spliced(document, outputs, chunked)) if chunked else [_dumps({**document, "outputs": outputs})]
    )
    return ResponseBody([*header, *buffers], sum(map(len, header)) if buffers else None)


def _dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _json_chunks(name: str, array: Array) -> Iterator[bytes]:
    """Yields the text between the brackets of an output's data."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        yield b"," * bool(start) + _dumps(_json_values(name, flat[start : start + _CHUNK_ELEMENTS]))[1:-1]


def _spliced(
    document: Mapping[str, str], outputs: Sequence[object], chunked: Mapping[int, list[bytes]]
) -> Iterator[bytes]:
    """Yields the response's JSON, with the data of the `chunked` outputs as their last key."""
    yield _dumps(document)[:-1] + b',"outputs":['
    for index, output in enumerate(outputs):
        text = b"," * bool(index) + _dumps(output)
        yield from (text[:-1] + b',"data":[', *chunked[index], b"]}") if index in chunked else (text,)
    yield b"]}"


@lru_cache(256)
def _short_request(text: bytes) -> InferRequest:
    """A client of binary tensors or of shared memory sends the same JSON again and again."""
    return validated(_parse_json(memoryview(text)))


def _parse_json(text: memoryview) -> object:
    try:
        text = text[3:] if bytes(text[:3]) == codecs.BOM_UTF8 else text
        return large_json.parse(text) if len(text) > LARGE_JSON_BYTES else orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"the body is not valid JSON in UTF-8: {error}. "
            f"NaN and infinity need binary tensors, and those need the {HEADER_LENGTH} header"
        ) from None


def _parse_raw(data: memoryview, interface: ModelInterface) -> ParsedRequest:
    """Parses a body with no JSON as the one input's bytes. Its length gives the one dynamic axis. As in
    Triton, a batch axis beside that one has one row."""
    defaults = interface.config.defaults
    required = [x for x in interface.shown.inputs if x.name not in defaults]
    spec = required[0] if len(required) == 1 else None
    dims = spec.dims if spec and spec.dtype != STRINGS else None
    if spec and (reshape := interface.input_reshapes.get(spec.name)) and dims is not None:
        dims = reshape.file
    if dims and dims[0] == DYNAMIC and DYNAMIC in dims[1:]:
        dims = (1, *dims[1:])
    if spec is None or dims is None or dims.count(DYNAMIC) > 1 or 0 in dims:
        raise InputError(
            "a body without JSON needs a model with one numeric input, and one dynamic axis at most "
            "beside the batch"
        )
    length = len(data) // (abs(math.prod(dims)) * np.dtype(spec.dtype).itemsize)
    shape = tuple(max(1, length) if size == DYNAMIC else size for size in dims)
    outputs = {output.name: OutputOptions(binary=True) for output in interface.signature.outputs}
    return ParsedRequest(
        {**defaults, spec.name: from_bytes(data, spec.dtype, shape)}, outputs, as_configured=True
    )


def _blobs(inputs: Sequence[RequestInput], binary: memoryview) -> Iterator[memoryview | None]:
    """Yields each input's part of the binary data, or None for an input that has none."""
    for tensor in inputs:
        if (nbytes := (tensor.parameters or {}).get("binary_data_size")) is None:
            yield None
            continue
        if type(nbytes) is not int or not 0 <= nbytes <= len(binary):
            raise InputError(
                f"input {tensor.name[:100]!r}: its binary_data_size is {nbytes!r:.40}, "
                f"but {len(binary)} bytes are left after the JSON"
            )
        yield binary[:nbytes]
        binary = binary[nbytes:]
    if binary:
        raise InputError(
            f"{len(binary)} bytes after the JSON belong to no input; check each binary_data_size"
        )


def _json_values(name: str, array: Array) -> Any:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(
            f"the output {name!r} has NaN or infinity, which JSON cannot hold; "
            'ask for it with "parameters": {"binary_data": true}'
        )
    return array.ravel().tolist() if array.dtype == STRINGS else array.ravel()
