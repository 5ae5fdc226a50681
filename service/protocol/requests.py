"""Checks an inference request against a model's signature, for HTTP and gRPC alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage
from service.protocol.encoded_images import from_tensor
from service.protocol.interface import ModelInterface, Reshape, matches
from service.protocol.json_data import from_json
from service.protocol.schemas import InferRequest, RequestInput, RequestOutput, first_problem
from service.protocol.tensors import DATATYPES, MAX_STRINGS, STRINGS, from_bytes

# An empty tensor needs no data, so the size of the body does not bound its other axes.
_MAX_EMPTY_PRODUCT = 1 << 20
# The request parameters of Triton's extensions that change nothing here.
_IGNORED_PARAMETERS = ("priority", "sequence_id", "sequence_start", "sequence_end")


class RegionLookup(Protocol):
    """Clients' shared memory by name."""

    def get(self, name: str, /) -> Array | None: ...


# None where shared memory is off.
Regions = RegionLookup | None


class OutputOptions(NamedTuple):
    """How the client wants an output: as binary, as its top `classes` unless that is 0, or written into a
    `buffer` in its shared memory."""

    binary: bool = False
    classes: int = 0
    buffer: Array | None = None


@dataclass(frozen=True)
class ParsedRequest:
    """An inference request that fits its model, with its inputs as arrays or as an encoded JPEG. They have
    the file's shapes. Unless it was sent in those, it is answered `as_configured`. Where it has `images`,
    those files are to become the image input and the inputs that describe it."""

    inputs: Mapping[str, Array | JpegImage]
    outputs: Mapping[str, OutputOptions]
    id: str | None = None
    timeout_seconds: float | None = None
    as_configured: bool = False
    ignored_parameters: Sequence[str] = ()
    images: Sequence[memoryview] = ()


def validated(document: object) -> InferRequest:
    """Validates a request's JSON. Raises InputError with the first problem and an example."""
    try:
        return InferRequest.model_validate(document)
    except ValidationError as error:
        example = '{"inputs": [{"name": …, "shape": […], "datatype": …, "data": […]}]}'
        raise InputError(f"{first_problem(error)}. A request looks like {example}") from None


def check_request(
    request: InferRequest, blobs: Sequence[memoryview | None], interface: ModelInterface, regions: Regions
) -> ParsedRequest:
    """Checks a request against the model and reads its inputs. `blobs` has the bytes of each input that came
    as binary."""
    signature, reshapes = interface.signature, interface.input_reshapes
    specs = {spec.name: spec for spec in signature.inputs}
    _check_names("input", [tensor.name for tensor in request.inputs], list(specs))
    inputs, as_configured, images = dict(interface.config.defaults), True, list[memoryview]()
    encoded = next((x for x in request.inputs if holds_files(x.datatype, specs[x.name])), None)
    if not encoded and (missing := specs.keys() - {tensor.name for tensor in request.inputs} - inputs.keys()):
        raise InputError(f"the request lacks the inputs {sorted(missing)}")
    for tensor, blob in zip(request.inputs, blobs, strict=True):
        if (reshape := reshapes.get(tensor.name)) and tensor is not encoded:
            as_configured &= matches(tuple(tensor.shape), reshape.client)
        try:
            if tensor is encoded:
                images = from_tensor(tuple(tensor.shape), tensor.data, _bytes_of(tensor, blob, regions))
            else:
                inputs[tensor.name] = _input(tensor, specs[tensor.name], reshape, blob, regions)
        except InputError as error:
            raise InputError(f"input {tensor.name!r}: {error}") from None
    timeout_us = _count(request.parameters, "timeout")
    outputs = _outputs(request, signature, regions)
    ignored = (
        [name for name in _IGNORED_PARAMETERS if given.get(name)] if (given := request.parameters) else ()
    )
    return ParsedRequest(
        inputs, outputs, request.id, timeout_us / 1e6 or None, as_configured, ignored, images
    )


def holds_files(datatype: str, spec: TensorSpec) -> bool:
    """Whether a tensor that was sent with this datatype is image files, in place of an image input."""
    return datatype == DATATYPES[STRINGS] and spec.dtype != STRINGS and len(spec.dims or ()) in (3, 4)


def _input(
    tensor: RequestInput, spec: TensorSpec, reshape: Reshape | None, blob: memoryview | None, regions: Regions
) -> Array:
    if tensor.datatype != DATATYPES[spec.dtype]:
        raise InputError(f"its datatype is {tensor.datatype[:40]!r}; send {DATATYPES[spec.dtype]}")
    shape = tuple(tensor.shape)
    own = reshape.to_file(shape) if reshape else None
    _check_shape(shape if own is None else own, spec, reshape)
    blob = _bytes_of(tensor, blob, regions)
    array = from_json(tensor.data, spec.dtype, shape) if blob is None else from_bytes(blob, spec.dtype, shape)
    return array if own is None else array.reshape(own)


def _bytes_of(tensor: RequestInput, blob: memoryview | None, regions: Regions) -> memoryview | None:
    """A tensor's bytes, in the body or in shared memory. None if it has `data` instead."""
    buffer = _region_buffer(tensor.parameters, regions)
    if sum(source is not None for source in (tensor.data, blob, buffer)) != 1:
        raise InputError(
            "give it either data or the parameter binary_data_size, or else a shared_memory_region"
        )
    return blob if buffer is None else buffer.data


def _check_shape(shape: tuple[int, ...], spec: TensorSpec, reshape: Reshape | None) -> None:
    if (dims := spec.dims) is not None and not matches(shape, dims):
        advice = f" or {list(reshape.client)}" if reshape else ""
        advice += ", where -1 is any size" if DYNAMIC in dims else ""
        if len(shape) == len(dims) - 1 and dims[0] in (DYNAMIC, 1):
            advice += f"; with a batch axis, yours is {[1, *shape]}"
        raise InputError(f"its shape is {list(shape)}; send {list(dims)}{advice}")
    count = math.prod(shape)
    if not count and math.prod(size for size in shape if size) > _MAX_EMPTY_PRODUCT:
        raise InputError(
            f"its shape {list(shape)} is empty, and its other axes multiply to more than the limit of "
            f"{_MAX_EMPTY_PRODUCT:,}; send data"
        )
    if count >= 2**40:
        raise InputError(f"its shape {list(shape)} is more than any body can hold (--max-body-size)")
    if count > MAX_STRINGS and spec.dtype == STRINGS:
        raise InputError(f"it has {count:,} strings, over the limit of {MAX_STRINGS:,}; send fewer")


def _outputs(request: InferRequest, signature: Signature, regions: Regions) -> dict[str, OutputOptions]:
    dtypes = {spec.name: spec.dtype for spec in signature.outputs}
    binary = _flag(request.parameters, "binary_data_output", False)
    if not request.outputs:
        return dict.fromkeys(dtypes, OutputOptions(binary))
    _check_names("output", [output.name for output in request.outputs], list(dtypes))

    def options_of(output: RequestOutput) -> OutputOptions:
        classes = _count(output.parameters, "classification")
        buffer = _region_buffer(output.parameters, regions)
        if classes and (buffer is not None or dtypes[output.name] == STRINGS):
            raise InputError(f"output {output.name!r}: classification needs numbers, and no shared memory")
        return OutputOptions(_flag(output.parameters, "binary_data", binary), classes, buffer)

    return {output.name: options_of(output) for output in request.outputs}


def _region_buffer(parameters: Mapping[str, Any] | None, regions: Regions) -> Array | None:
    """Returns the part of a client's region that a tensor's parameters name, if they name one."""
    if not parameters or (name := parameters.get("shared_memory_region")) is None:
        return None
    if regions is None:
        raise InputError("shared memory is off; start the server with --client-shared-memory")
    if not isinstance(name, str) or (region := regions.get(name)) is None:
        raise InputError(f"no shared memory region {name!r:.100} is registered")
    offset, nbytes = _count(parameters, "shared_memory_offset"), _count(parameters, "shared_memory_byte_size")
    if "shared_memory_byte_size" not in parameters or offset + nbytes > region.nbytes:
        raise InputError(
            f"give a shared_memory_byte_size that ends, after any offset, within the {region.nbytes} bytes "
            f"of the region {name!r}"
        )
    return region[offset : offset + nbytes]


def _check_names(kind: str, given: Sequence[str], known: Sequence[str]) -> None:
    for index, name in enumerate(given):
        if name not in known:
            raise InputError(f"the model has no {kind} {name[:100]!r}; its {kind}s are {list(known)}")
        if name in given[:index]:
            raise InputError(f"the {kind} {name!r} is listed twice")


def _flag(parameters: Mapping[str, Any] | None, name: str, default: bool) -> bool:
    if not isinstance(value := (parameters or {}).get(name, default), bool):
        raise InputError(f"the parameter {name} must be true or false")
    return value


def _count(parameters: Mapping[str, Any] | None, name: str) -> int:
    if type(value := (parameters or {}).get(name, 0)) is not int or not 0 <= value < 2**64:
        raise InputError(f"the parameter {name} must be a whole number, from 0 up")
    return value
