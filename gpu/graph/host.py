"""ONNX Runtime's CPU provider, for a whole model or for one node."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as status

from gpu.errors import InputError, ModelError
from gpu.graph.onnx_file import node_reads, tensor_bytes, without_weights
from gpu.graph.tensors import Array, Dims

STANDARD_DOMAINS = ("", "ai.onnx")
# Shape inference reads a constant input's values only where they are a shape, a scale or the like.
_MAX_INFERRED_FROM = 64
# Each node has a session of its own, and only these are worth a pool of threads.
_HEAVY = {
    "Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GridSample", "GRU", "If", "Loop", "LSTM",
    "MatMul", "RNN", "RoiAlign", "Scan",
}  # fmt: skip
# ONNX Runtime has these in its own domain too.
_QUANTIZERS = {"DequantizeLinear", "QuantizeLinear"}
RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
# Protobuf cannot serialise 2 GiB, so a model with more weights than this hands them over separately.
_MAX_INLINE_BYTES = 1 << 30
_MIN_SEPARATE_BYTES = 1 << 16


class HostModel:
    """An ONNX Runtime session on the CPU."""

    def __init__(self, model: onnx.ModelProto, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        # Idle threads that spin would take the cores that decode the next request.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without VNNI, its quickest 8-bit products would saturate at 16 bits.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if sum(map(tensor_bytes, model.graph.initializer)) > _MAX_INLINE_BYTES:
            model, separate = _with_separate_weights(model)
            options.add_external_initializers(list(separate), list(separate.values()))
        try:
            serialised = model.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError(
                "it has over 2 GiB of tensors that are no initializers of its main graph"
            ) from error
        try:
            self._session = onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(f"ONNX Runtime refuses it: {_brief(error)}") from error
        self._outputs = [output.name for output in model.graph.output]
        self.is_quantized = any(node.op_type == "QuantizeLinear" for node in model.graph.node)

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] = ()) -> dict[str, Array]:
        names = list(outputs or self._outputs)
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except (status.Fail, status.InvalidArgument, status.RuntimeException) as error:
            raise InputError(_brief(error)) from error


class OnnxNode:
    """A node of the file, parsed once for all shapes. `reads` includes its subgraphs' outer names."""

    def __init__(
        self, proto: onnx.NodeProto, opsets: Sequence[onnx.OperatorSetIdProto], constants: Mapping[str, Array]
    ) -> None:
        self.proto, self._opsets, self._constants = proto, opsets, constants
        self.op_type, self.is_standard = proto.op_type, proto.domain in STANDARD_DOMAINS
        self.inputs, self.outputs = tuple(proto.input), tuple(proto.output)
        self.name: str = _text(proto.name or next(filter(None, self.outputs), self.op_type))
        self.attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        self.reads = tuple(dict.fromkeys(node_reads(proto)))
        self._runtime: HostModel | None = None

    @property
    def is_foldable(self) -> bool:
        """Whether constant inputs give constant outputs."""
        return (self.is_standard and self.op_type not in RANDOM) or self.op_type in _QUANTIZERS

    @property
    def has_subgraphs(self) -> bool:
        return any(attribute.HasField("g") for attribute in self.proto.attribute)

    def renamed(self, names: Mapping[str, str], constants: Mapping[str, Array]) -> "OnnxNode":
        """A copy with other names for its inputs and outputs, in a graph with these constants."""
        proto = deepcopy(self.proto)
        proto.name = self.name
        for side in (proto.input, proto.output):
            side[:] = [name and names[name] for name in side]
        return OnnxNode(proto, self._opsets, constants)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the node. Raises InputError if it cannot take these values, or ModelError if it takes none."""
        if self.op_type == "SequenceEmpty":
            return {self.outputs[0]: _EmptySequence(self.attributes.get("dtype", onnx.TensorProto.FLOAT))}
        feeds = {name: values[name] for name in self.reads if name not in self._constants}
        if self.op_type == "Resize":
            # Shape inference refuses a constant image with sizes whose rank it does not know.
            feeds[self.inputs[0]] = (
                values[self.inputs[0]] if self.inputs[0] in values else self._constants[self.inputs[0]]
            )
        if self._runtime is None:
            weights = {name: self._constants[name] for name in self.reads if name not in feeds}
            inputs = [_declare(name, value) for name, value in feeds.items()]
            self._runtime = HostModel(self._alone(inputs, weights), 0 if self.op_type in _HEAVY else 1)
        return self._runtime.run(feeds)

    def infer(
        self, tensors: Mapping[str, tuple[np.dtype[Any], Dims]], known: Mapping[str, Array]
    ) -> dict[str, tuple[np.dtype[Any], Dims]]:
        """The type and shape of each output for which those of the inputs determine both."""
        small = {name: value for name, value in known.items() if value.size <= _MAX_INFERRED_FROM}
        shaped = {name: (value.dtype, value.shape) for name, value in known.items() if name not in small}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)
            for name, (dtype, dims) in (shaped | dict(tensors)).items()
        ]
        found = {}
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            for output in onnx.shape_inference.infer_shapes(self._alone(inputs, small)).graph.output:
                declared = output.type.tensor_type
                if declared.HasField("shape") and all(
                    dim.HasField("dim_value") for dim in declared.shape.dim
                ):
                    dims = tuple(dim.dim_value for dim in declared.shape.dim)
                    found[output.name] = helper.tensor_dtype_to_np_dtype(declared.elem_type), dims
        return found

    def _alone(self, inputs: Sequence[onnx.ValueInfoProto], weights: Mapping[str, Array]) -> onnx.ModelProto:
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs if name]
        initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
        graph = helper.make_graph([self.proto], "node", inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=10)


class _EmptySequence(list[Array]):
    """An empty sequence, with the type that its reader must declare."""

    def __init__(self, element_type: int) -> None:
        self.element_type = element_type


def _with_separate_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, onnxruntime.OrtValue]]:
    skeleton, separate = without_weights(model), {}
    skeleton.graph.sparse_initializer.extend(model.graph.sparse_initializer)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.nbytes < _MIN_SEPARATE_BYTES or values.dtype.kind not in "biuf":
            skeleton.graph.initializer.append(tensor)
            continue
        separate[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy(values)
        stub = skeleton.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value="memory")
    return skeleton, separate


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, _EmptySequence):
        return helper.make_tensor_sequence_value_info(name, value.element_type, None)
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    return _text(helper.get_attribute_value(attribute))


def _text(value: Any) -> Any:
    """A name or an attribute as text. Protobuf gives bytes for a name that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _brief(error: Exception) -> str:
    """An error as one line, without the status code and the C++ source location."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"/\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)? )?", "", text)[:500]


def standard_opset(opsets: Sequence[onnx.OperatorSetIdProto]) -> int:
    """The version of ONNX's own operators among a model's imports, or 0 if it imports none."""
    return max((use.version for use in opsets if use.domain in STANDARD_DOMAINS), default=0)
