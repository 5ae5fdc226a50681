"""A model's tensors as clients see them: the file's signature, in the shapes of Triton's configuration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import Array, Dims
from service.protocol.tensors import DATATYPES, STRINGS


class TensorConfig(NamedTuple):
    """An input or an output in a config.pbtxt. `dims` and `reshape` lack any batch axis."""

    name: str
    dims: Dims = ()
    reshape: Dims | None = None
    data_type: str = "TYPE_INVALID"
    format: str = "FORMAT_NONE"
    optional: bool = False
    label_filename: str = ""


@dataclass(frozen=True)
class InterfaceConfig:
    """What a config.pbtxt tells clients. `is_batched` is None where it leaves max_batch_size out, and
    `defaults` has the values of the optional inputs."""

    inputs: Sequence[TensorConfig] = ()
    outputs: Sequence[TensorConfig] = ()
    is_batched: bool | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Array] = field(default_factory=dict)


class Reshape(NamedTuple):
    """One tensor's shape for clients and its shape in the file. Their dynamic axes pair up in order."""

    client: Dims
    file: Dims

    def to_file(self, shape: Dims) -> Dims | None:
        """The file's shape for a client's. None if `shape` is not of the client's form."""
        return _converted(shape, self.client, self.file)

    def to_client(self, shape: Dims) -> Dims:
        """The client's shape for the file's. One that the configuration did not expect stays as it is."""
        converted = _converted(shape, self.file, self.client)
        return shape if converted is None else converted


@dataclass(frozen=True)
class ModelInterface:
    """The tensors of a loaded model. `signature` is the file's, and `shown` is what the metadata says.

    A request may use either. One that is in the file's shapes is answered in them. If it could be in both,
    it is answered in the configured ones. `mismatches` are the configured tensors that do not fit the file.
    """

    signature: Signature
    shown: Signature
    has_batch_axis: bool = False
    config: InterfaceConfig = field(default_factory=InterfaceConfig)
    input_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    mismatches: Sequence[str] = ()

    @classmethod
    def of(
        cls, signature: Signature, mergeable: bool = False, config: InterfaceConfig | None = None
    ) -> "ModelInterface":
        """Fits a configuration to a signature. As in Triton, `dims` that lack the file's first axis mean a
        batch, even with no max_batch_size."""
        config = config or InterfaceConfig()
        preferred = mergeable if config.is_batched is None else config.is_batched
        choices = [preferred, not preferred] if _could_batch(signature, config) else [False]
        fitted = (cls._fitted(signature, config, has_batch_axis) for has_batch_axis in choices)
        return min(fitted, key=lambda interface: len(interface.mismatches))

    @classmethod
    def _fitted(cls, signature: Signature, config: InterfaceConfig, has_batch_axis: bool) -> "ModelInterface":
        inputs = _fit_all(signature.inputs, config.inputs, has_batch_axis)
        outputs = _fit_all(signature.outputs, config.outputs, has_batch_axis)
        # Triton has no scalars, so its clients send one as [1], with or without a configuration.
        scalars = {spec.name: Reshape((1,), ()) for spec in signature.inputs if spec.dims == ()}
        shown, mismatches = Signature(inputs.specs, outputs.specs), inputs.mismatches + outputs.mismatches
        return cls(
            signature, shown, has_batch_axis, config, scalars | inputs.reshapes, outputs.reshapes, mismatches
        )

    @cached_property
    def takes_strings(self) -> bool:
        return any(x.dtype == STRINGS for x in self.signature.inputs)

    @property
    def required(self) -> Signature:
        """The file's signature without the optional inputs."""
        if not (defaults := self.config.defaults):
            return self.signature
        return replace(
            self.signature, inputs=tuple(x for x in self.signature.inputs if x.name not in defaults)
        )


def matches(shape: Dims, dims: Dims) -> bool:
    """Whether a shape is one of those that `dims` stands for."""
    return len(shape) == len(dims) and all(
        want in (DYNAMIC, size) for size, want in zip(shape, dims, strict=True)
    )


def data_type(spec: TensorSpec) -> str:
    """A tensor's type as a configuration names it."""
    return "TYPE_" + DATATYPES[spec.dtype].replace("BYTES", "STRING")


class _FittedTensors(NamedTuple):
    specs: tuple[TensorSpec, ...]
    reshapes: dict[str, Reshape]
    mismatches: list[str]


def _could_batch(signature: Signature, config: InterfaceConfig) -> bool:
    specs = (spec for spec in signature.inputs if spec.name not in config.defaults)
    return all(spec.dims is None or spec.dims[:1] in ((DYNAMIC,), (1,)) for spec in specs)


def _fit_all(
    specs: Sequence[TensorSpec], configured: Sequence[TensorConfig], is_batched: bool
) -> _FittedTensors:
    own = {spec.name: spec for spec in specs}
    shown, reshapes, mismatches = dict(own), {}, []
    for tensor in configured:
        if not (spec := own.get(tensor.name)):
            mismatches.append(f"{tensor.name!r} is not among {list(own)}")
            continue
        if tensor.data_type not in ("TYPE_INVALID", data_type(spec)):
            mismatches.append(f"{tensor.name!r} is {data_type(spec)}, not {tensor.data_type}")
        if not tensor.dims:
            continue
        if not (shapes := _fit(spec, tensor, (DYNAMIC,) * is_batched)):
            mismatches.append(
                f"{tensor.name!r} has the shape {list(spec.dims or ())}, not {list(tensor.dims)}"
            )
            continue
        shown[spec.name] = replace(spec, dims=shapes.client)
        if shapes.client != shapes.file:
            reshapes[spec.name] = shapes
    return _FittedTensors(tuple(shown.values()), reshapes, mismatches)


def _fit(spec: TensorSpec, tensor: TensorConfig, batch: Dims) -> Reshape | None:
    """A configured tensor's two shapes, or None if they do not fit each other and the file."""
    inner = tensor.dims if tensor.reshape is None else tensor.reshape
    if inner == (1,) and spec.dims is not None and len(spec.dims) == len(batch):
        inner = ()
    client, file = (*batch, *tensor.dims), (*batch, *inner)
    if (
        min((*client, *file)) < DYNAMIC
        or client.count(DYNAMIC) != file.count(DYNAMIC)
        or math.prod(client) != math.prod(file)
    ):
        return None
    if spec.dims is None:
        return Reshape(client, file)
    pairs = list(zip(file, spec.dims, strict=False))
    if len(file) != len(spec.dims) or any(a != b and DYNAMIC not in (a, b) for a, b in pairs):
        return None
    if client == file:
        client = file = (*batch, *(max(pair) for pair in pairs[len(batch) :]))
    return Reshape(client, file)


def _converted(shape: Dims, source: Dims, target: Dims) -> Dims | None:
    if not matches(shape, source):
        return None
    lengths = (size for size, want in zip(shape, source, strict=True) if want == DYNAMIC)
    return tuple(next(lengths) if size == DYNAMIC else size for size in target)
