"""Inference requests and answers in the Open Inference Protocol, with Triton's binary tensor extension."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from pydantic import ValidationError
from starlette.responses import Response

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import Array
from service.api.json_data import from_json
from service.api.schemas import InferRequest, RequestInput
from service.models.source import ModelSource
from service.tensors import DATATYPES, STRINGS, from_bytes, to_bytes

HEADER_LENGTH = "Inference-Header-Content-Length"
# Ignoring these would answer another question than the one that was asked.
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")


@dataclass(frozen=True)
class Call:
    """`outputs` says of each wanted output whether it goes back as binary."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, bool]
    id: str | None = None


def parse_request(body: bytes, header_length: str | None, signature: Signature) -> Call:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 20):
        raise InputError(f"{HEADER_LENGTH} must be the number of bytes of JSON that start the body")
    json_bytes, view = len(body) if header_length is None else int(header_length), memoryview(body)
    if json_bytes > len(body):
        raise InputError(f"{HEADER_LENGTH} is {json_bytes}, but the whole body has {len(body)} bytes")
    if header_length is not None and json_bytes == 0:
        return _parse_raw(view, signature)
    request, binary = _parse_json(view[:json_bytes]), view[json_bytes:]
    specs = {spec.name: spec for spec in signature.inputs}
    _check_names("input", [tensor.name for tensor in request.inputs], list(specs))
    if missing := specs.keys() - {tensor.name for tensor in request.inputs}:
        raise InputError(f"the request lacks the inputs {sorted(missing)}")
    inputs = {}
    for tensor in request.inputs:
        try:
            inputs[tensor.name], binary = _parse_input(tensor, specs[tensor.name], binary)
        except InputError as error:
            raise InputError(f"input {tensor.name!r}: {error}") from None
    if binary:
        raise InputError(
            f"{len(binary)} bytes after the JSON belong to no input; check each binary_data_size"
        )
    return Call(inputs, _wanted_outputs(request, signature), request.id)


def write_response(source: ModelSource, call: Call, results: Mapping[str, Array]) -> Response:
    outputs: list[dict[str, Any]] = []
    buffers: list[memoryview] = []
    for name, binary in call.outputs.items():
        array = results[name]
        outputs.append({"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape})
        if binary:
            buffers.append(to_bytes(array))
            outputs[-1]["parameters"] = {"binary_data_size": len(buffers[-1])}
        else:
            outputs[-1]["data"] = _json_values(name, array)
    document = {"model_name": source.name, "model_version": source.version}
    document |= {} if call.id is None else {"id": call.id}
    header = orjson.dumps({**document, "outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not buffers:
        return Response(header, media_type="application/json")
    return Response(
        b"".join([header, *buffers]), 200, {HEADER_LENGTH: str(len(header))}, "application/octet-stream"
    )


def _parse_json(text: memoryview) -> InferRequest:
    try:
        return InferRequest.model_validate(
            orjson.loads(text[3:] if bytes(text[:3]) == codecs.BOM_UTF8 else text)
        )
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"the body is not valid JSON in UTF-8: {error}. "
            f"NaN and infinity need binary tensors, and those need the {HEADER_LENGTH} header"
        ) from None
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"])) or "the body"
        example = '{"inputs": [{"name": …, "shape": […], "datatype": …, "data": […]}]}'
        raise InputError(f"{where}: {problem['msg']}. A request looks like {example}") from None


def _parse_raw(data: memoryview, signature: Signature) -> Call:
    """A body with no JSON is the one input's bytes, and its length gives the one dynamic axis."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    if spec is None or spec.dims is None or spec.dims.count(DYNAMIC) > 1 or spec.dtype == STRINGS:
        raise InputError(
            "a body without JSON needs a model with one numeric input and one dynamic axis at most"
        )
    length = len(data) // (abs(math.prod(spec.dims)) * np.dtype(spec.dtype).itemsize)
    shape = tuple(max(1, length) if size == DYNAMIC else size for size in spec.dims)
    return Call(
        {spec.name: from_bytes(data, spec.dtype, shape)}, {out.name: True for out in signature.outputs}
    )


def _parse_input(tensor: RequestInput, spec: TensorSpec, binary: memoryview) -> tuple[Array, memoryview]:
    """The tensor, and the binary data that is left after it."""
    if tensor.datatype != DATATYPES[spec.dtype]:
        raise InputError(f"its datatype is {tensor.datatype[:40]!r}; send {DATATYPES[spec.dtype]}")
    shape = tuple(tensor.shape)
    _check_shape(shape, spec.dims)
    nbytes = _parameters(tensor.parameters).get("binary_data_size")
    if (nbytes is None) == (tensor.data is None):
        raise InputError("give it either data or the parameter binary_data_size")
    if nbytes is None:
        return from_json(tensor.data, spec.dtype, shape), binary
    if type(nbytes) is not int or not 0 <= nbytes <= len(binary):
        raise InputError(
            f"its binary_data_size is {nbytes!r:.40}, but {len(binary)} bytes are left after the JSON"
        )
    return from_bytes(binary[:nbytes], spec.dtype, shape), binary[nbytes:]


def _check_shape(shape: tuple[int, ...], dims: tuple[int, ...] | None) -> None:
    if dims is not None and (
        len(shape) != len(dims)
        or any(want not in (DYNAMIC, size) for size, want in zip(shape, dims, strict=True))
    ):
        advice = ", where -1 is any size" if DYNAMIC in dims else ""
        if len(shape) == len(dims) - 1 and dims[0] in (DYNAMIC, 1):
            advice += f"; with a batch axis, yours is {[1, *shape]}"
        raise InputError(f"its shape is {list(shape)}; send {list(dims)}{advice}")
    if math.prod(size for size in shape if size) >= 2**40:
        raise InputError(f"its shape {list(shape)} is more than any body can hold (--max-body-size)")


def _wanted_outputs(request: InferRequest, signature: Signature) -> dict[str, bool]:
    names = [spec.name for spec in signature.outputs]
    binary = _flag(request.parameters, "binary_data_output", False)
    if not request.outputs:
        return dict.fromkeys(names, binary)
    _check_names("output", [output.name for output in request.outputs], names)
    return {output.name: _flag(output.parameters, "binary_data", binary) for output in request.outputs}


def _check_names(kind: str, given: Sequence[str], known: Sequence[str]) -> None:
    for index, name in enumerate(given):
        if name not in known:
            raise InputError(f"the model has no {kind} {name[:100]!r}; its {kind}s are {list(known)}")
        if name in given[:index]:
            raise InputError(f"the {kind} {name!r} is listed twice")


def _parameters(parameters: Mapping[str, Any] | None) -> Mapping[str, Any]:
    for name in _UNSUPPORTED_PARAMETERS:
        if parameters and parameters.get(name):
            raise InputError(f"the parameter {name} is not supported; GET /v2 lists the extensions that are")
    return parameters or {}


def _flag(parameters: Mapping[str, Any] | None, name: str, default: bool) -> bool:
    value = _parameters(parameters).get(name, default)
    if not isinstance(value, bool):
        raise InputError(f"the parameter {name} must be true or false")
    return value


def _json_values(name: str, array: Array) -> Any:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(
            f"the output {name!r} has NaN or infinity, which JSON cannot hold; "
            'ask for it with "parameters": {"binary_data": true}'
        )
    return array.ravel().tolist() if array.dtype == STRINGS else array.ravel()
