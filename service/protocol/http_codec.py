"""Parses and writes HTTP inference bodies: the Open Inference Protocol, with Triton's binary tensors."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC, Signature
from gpu.graph.tensors import Array
from service.protocol.requests import OutputOptions, ParsedRequest, Regions, check_request, validated
from service.protocol.schemas import RequestInput
from service.protocol.tensors import DATATYPES, STRINGS, from_bytes, name_of, to_bytes

HEADER_LENGTH = "Inference-Header-Content-Length"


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
    body: memoryview, header_length: str | None, signature: Signature, regions: Regions
) -> ParsedRequest:
    """Parses a body, and checks it against the model's signature. Binary tensors are not copied."""
    if (json_bytes := json_length(header_length, len(body))) == 0 and header_length is not None:
        return _parse_raw(body, signature)
    request = validated(_parse_json(body[:json_bytes]))
    return check_request(request, list(_blobs(request.inputs, body[json_bytes:])), signature, regions)


def write_response(model: str, version: str, parsed: ParsedRequest, results: Mapping[str, Array]) -> Response:
    """Builds the response, with each output in JSON or binary as it was asked for."""
    outputs: list[dict[str, Any]] = []
    buffers: list[memoryview] = []
    for name, options in parsed.outputs.items():
        array = results[name]
        outputs.append({"name": name, "datatype": DATATYPES[name_of(array.dtype)], "shape": array.shape})
        # An output in shared memory gets no parameters: Triton's C++ client would expect bytes in the body.
        if options.buffer is not None:
            continue
        if options.binary:
            buffers.append(to_bytes(array))
            outputs[-1]["parameters"] = {"binary_data_size": len(buffers[-1])}
        else:
            outputs[-1]["data"] = _json_values(name, array)
    document = {"model_name": model, "model_version": version}
    document |= {} if parsed.id is None else {"id": parsed.id}
    header = orjson.dumps({**document, "outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not buffers:
        return Response(header, media_type="application/json")
    return Response(
        b"".join([header, *buffers]), 200, {HEADER_LENGTH: str(len(header))}, "application/octet-stream"
    )


def _parse_json(text: memoryview) -> object:
    try:
        return orjson.loads(text[3:] if bytes(text[:3]) == codecs.BOM_UTF8 else text)
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"the body is not valid JSON in UTF-8: {error}. "
            f"NaN and infinity need binary tensors, and those need the {HEADER_LENGTH} header"
        ) from None


def _parse_raw(data: memoryview, signature: Signature) -> ParsedRequest:
    """Parses a body with no JSON as the one input's bytes. Its length gives the one dynamic axis."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    if spec is None or spec.dims is None or spec.dims.count(DYNAMIC) > 1 or spec.dtype == STRINGS:
        raise InputError(
            "a body without JSON needs a model with one numeric input and one dynamic axis at most"
        )
    length = len(data) // (abs(math.prod(spec.dims)) * np.dtype(spec.dtype).itemsize)
    shape = tuple(max(1, length) if size == DYNAMIC else size for size in spec.dims)
    outputs = {output.name: OutputOptions(binary=True) for output in signature.outputs}
    return ParsedRequest({spec.name: from_bytes(data, spec.dtype, shape)}, outputs)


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
