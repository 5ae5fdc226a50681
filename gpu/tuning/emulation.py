"""A precision's rounding, emulated on the host: ONNX Runtime runs each node in the file's own type, and the
operands of chosen layers are rounded. That shows what each layer loses, the same on any machine."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu.graph.constants import FoldedGraph
from gpu.graph.host import OnnxNode
from gpu.graph.ir import Conv
from gpu.graph.probe import Tensors
from gpu.graph.tensors import Array, Quantization
from gpu.graph.trace import ancestors, compared_values, floats, needed_decisions, output_errors
from gpu.kernels.precision import Math
from gpu.plan.planner import ModelRequest, lower

Values = Mapping[str, Any]
_EXACT = (Math.FP32, Math.TF32X3)


class Rounding(NamedTuple):
    """What one layer rounds: the operands of the ONNX node that gives `origin`, and the `stored` values."""

    origin: str
    math: Math
    stored: tuple[tuple[str, Math | Quantization], ...]


def layer_roundings(request: ModelRequest) -> dict[str, Rounding]:
    """The rounding of each layer that has any, in a request's largest graph. A file's own is left out."""
    shapes = list(request.network.graphs)[-1]
    typed, found = lower(request, shapes)[0], {}
    for node in request.network.graphs[shapes].nodes:
        math = typed.math.get(node.name, Math.FP32)
        if math in _EXACT or (
            math is Math.INT8 and isinstance(node.op, Conv) and node.op.weight_quantization
        ):
            continue
        stored: list[tuple[str, Math | Quantization]] = []
        if math is Math.INT8:
            read = (x.buffer for x in node.reads.values())
            stored += ((x.name, typed.quantization[x]) for x in read if x in typed.quantization)
        elif typed.dtypes[(y := node.writes["y"].buffer)] == math.dtype != "float32":
            stored.append((y.name, math))
        found[node.name] = Rounding(node.origin, math, tuple(stored))
    return found


class Emulator:
    """Runs a model with roundings. Selections, such as a detector's, are those of the unrounded run."""

    def __init__(self, folded: FoldedGraph) -> None:
        self._folded, self._compared = folded, compared_values(folded)
        self._nodes, self._decisions = ancestors(folded.nodes, folded.outputs), set(needed_decisions(folded))
        self._sessions: dict[tuple[OnnxNode, Math | None], OnnxNode] = {}

    def reference(self, inputs: Tensors) -> Values:
        """Every value of the model, with no rounding."""
        values = ChainMap[str, Any](dict(inputs), dict(self._folded.constants))
        for node in self._nodes:
            values.update(self._session(node, None).run(values))
        return values

    def run(self, reference: Values, roundings: Iterable[Rounding]) -> Values:
        """Every value with these roundings. Only the nodes that they reach run again."""
        listed = list(roundings)
        layers = {each.origin: each.math for each in listed}
        stored = {name: how for each in listed for name, how in each.stored}
        changed = {
            name: _rounded(reference[name], stored[name]) for name in self._folded.inputs if name in stored
        }
        values = ChainMap[str, Any](changed, reference)  # type: ignore[arg-type]
        for node in self._nodes:
            math = layers.get(node.outputs[0])
            if node not in self._decisions and (math or not changed.keys().isdisjoint(node.reads)):
                operands = {name: values[name] for name in node.reads if name not in self._folded.constants}
                if math and math is not Math.INT8:
                    operands = {name: _rounded(x, math) for name, x in operands.items()}
                changed.update(self._session(node, math).run(operands))
            changed.update(
                (name, _rounded(values[name], stored[name])) for name in node.outputs if name in stored
            )
        return values

    def error(self, reference: Values, roundings: Iterable[Rounding]) -> float:
        """The largest relative error that these roundings cause in an output, or before a selection."""
        actual = self.run(reference, roundings)
        expected = floats({name: reference[name] for name in self._compared})
        errors = output_errors(self._folded, {name: actual[name] for name in expected}, expected)
        return max(errors.values(), default=0.0)

    def _session(self, node: OnnxNode, math: Math | None) -> OnnxNode:
        if (node, math) not in self._sessions:
            constants, weights = self._folded.constants, node.inputs[1] if len(node.inputs) > 1 else ""
            if math and weights in floats({weights: constants.get(weights)}):
                constants = {**constants, weights: _rounded_weights(node, constants[weights], math)}
            self._sessions[node, math] = OnnxNode(node.proto, self._folded.opsets, constants)
        return self._sessions[node, math]


def root_mean_square(errors: Collection[float]) -> float:
    return float(np.sqrt(np.mean(np.square(list(errors)))))


def worst_first(errors: Mapping[str, float], limit: float) -> Sequence[str]:
    """The fewest layers without which the others' errors, taken as independent, are within a limit."""
    ranked = sorted(errors, key=lambda name: errors[name])
    within = np.sqrt(np.cumsum(np.square([errors[name] for name in ranked]))) <= limit
    return ranked[int(within.sum()) :][::-1]


def _rounded(x: Any, how: Math | Quantization) -> Any:
    if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
        return x
    if isinstance(how, Math):
        return how.round_weights(x).astype(x.dtype)
    steps = np.clip(np.rint(x / np.float32(how.scale)), -128 - how.zero_point, 127 - how.zero_point)
    return np.asarray(steps * np.float32(how.scale), x.dtype)


def _rounded_weights(node: OnnxNode, weights: Array, math: Math) -> Array:
    """Weights rounded relative to each filter's peak. Kernels keep a scale apart where the range needs it."""
    is_first = node.op_type in ("Conv", "FusedConv") or node.attributes.get("transB")
    filters = 0 if is_first else 1 if node.op_type == "ConvTranspose" else weights.ndim - 1
    peaks = np.abs(weights).max(tuple(axis for axis in range(weights.ndim) if axis != filters), keepdims=True)
    peaks = np.where(peaks > 0, peaks, 1).astype(np.float32)
    if math is Math.INT8:
        return np.asarray(np.rint(weights / (peaks / 127)) * (peaks / 127), weights.dtype)
    scales = np.exp2(np.ceil(np.log2(peaks)))
    return np.asarray(_rounded(weights / scales, math) * scales, weights.dtype)
