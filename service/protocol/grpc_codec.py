"""Parses and writes gRPC inference messages, using the message classes that tritonclient ships."""

from collections.abc import Mapping
from typing import Any

from tritonclient.grpc import service_pb2

from gpu.errors import InputError
from gpu.graph.onnx_file import Signature
from gpu.graph.tensors import Array
from service.protocol.requests import ParsedRequest, Regions, check_request, validated
from service.protocol.tensors import DATATYPES, name_of, to_bytes


def parse_request(message: Any, signature: Signature, regions: Regions) -> ParsedRequest:
    """Parses a ModelInferRequest, and checks it against the model's signature."""
    inputs = [
        {
            "name": x.name,
            "datatype": x.datatype,
            "shape": list(x.shape),
            "parameters": _values(x.parameters),
            "data": _contents(x),
        }
        for x in message.inputs
    ]
    outputs = [{"name": y.name, "parameters": _values(y.parameters)} for y in message.outputs]
    fields = {"id": message.id or None, "parameters": _values(message.parameters)}
    request, raw = validated({"inputs": inputs, "outputs": outputs, **fields}), message.raw_input_contents
    is_raw = [bool(raw) and "shared_memory_region" not in x.parameters for x in message.inputs]
    if len(raw) != sum(is_raw):
        raise InputError("raw_input_contents needs one entry for each input that is not in shared memory")
    blobs = (memoryview(blob) for blob in raw)
    return check_request(request, [next(blobs) if each else None for each in is_raw], signature, regions)


def write_response(model: str, version: str, parsed: ParsedRequest, results: Mapping[str, Array]) -> Any:
    """Builds the ModelInferResponse, with each output as raw bytes."""
    response = service_pb2.ModelInferResponse(model_name=model, model_version=version, id=parsed.id)
    for name, options in parsed.outputs.items():
        array = results[name]
        response.outputs.add(name=name, datatype=DATATYPES[name_of(array.dtype)], shape=array.shape)
        # Clients find an output's bytes by its position, so one in shared memory has an empty entry.
        response.raw_output_contents.append(bytes(to_bytes(array)) if options.buffer is None else b"")
    return response


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}


def _contents(tensor: Any) -> list[Any] | None:
    """Reads a tensor's typed `contents` as a flat list, as JSON would have it."""
    if not tensor.HasField("contents"):
        return None
    try:
        fields = tensor.contents.ListFields()
        return [v.decode() if isinstance(v, bytes) else v for _, values in fields for v in values]
    except UnicodeDecodeError:
        raise InputError(f"input {tensor.name[:100]!r}: its strings must be UTF-8") from None
