"""Parses and writes gRPC inference messages, using the message classes that tritonclient ships."""

from collections.abc import Iterator, Mapping
from typing import Any

from tritonclient.grpc import service_pb2

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.protocol.interface import ModelInterface
from service.protocol.json_data import ChunkedData
from service.protocol.requests import ParsedRequest, Regions, check_request, holds_files, validated
from service.protocol.schemas import MAX_TENSORS
from service.protocol.tensors import DATATYPES, name_of, to_bytes

_CHUNK_ELEMENTS = 1 << 15


def parse_request(message: Any, interface: ModelInterface, regions: Regions) -> ParsedRequest:
    """Parses a ModelInferRequest, and checks it against the model's signature."""
    if max(len(message.inputs), len(message.outputs)) > MAX_TENSORS:
        raise InputError(f"a request has at most {MAX_TENSORS} inputs and as many outputs; list each once")
    specs = {spec.name: spec for spec in interface.signature.inputs}
    inputs = [
        {
            "name": x.name,
            "datatype": x.datatype,
            "shape": list(x.shape),
            "parameters": _values(x.parameters),
            "data": _contents(x, x.name in specs and holds_files(x.datatype, specs[x.name])),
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
    return check_request(request, [next(blobs) if each else None for each in is_raw], interface, regions)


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


def _contents(tensor: Any, keeps_bytes: bool) -> ChunkedData | None:
    """Reads a tensor's typed `contents` as flat data, as JSON would have it."""
    if not tensor.HasField("contents"):
        return None
    lists = [values for _, values in tensor.contents.ListFields()]

    def chunks() -> Iterator[list[Any]]:
        for values in lists:
            for start in range(0, len(values), _CHUNK_ELEMENTS):
                chunk = values[start : start + _CHUNK_ELEMENTS]
                is_text = isinstance(chunk[0], bytes) and not keeps_bytes
                try:
                    yield [text.decode() for text in chunk] if is_text else chunk
                except UnicodeDecodeError:
                    raise InputError("its strings must be UTF-8") from None

    return ChunkedData([sum(map(len, lists))], chunks())
