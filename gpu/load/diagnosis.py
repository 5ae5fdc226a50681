"""A closer look at a model that fails its check, through variants that give inner values as outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu.graph.constants import FoldedGraph
from gpu.graph.host import OnnxNode
from gpu.graph.probe import Tensors
from gpu.graph.trace import (
    ancestors,
    compared_values,
    floats,
    needed_decisions,
    output_errors,
    trace,
    variant,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import Problem
from gpu.plan.kernel_selection.heuristic import by_rule, heuristic_ranking
from gpu.providers.interface import Ranking
from gpu.runtime.model import ModelInstance
from gpu.tuning.emulation import Emulator, layer_roundings

# Each round of the search for a layer compares this many nodes, since each needs memory of its own.
_SAMPLED_NODES = 32
# About half of an 8-bit step.
_NUDGE = 4e-3


@dataclass
class Diagnosis:
    """Compares values inside a model on its first probe.

    Which boxes a detector picks from noise, or which of two equal scores is first, turns on rounding. So
    every variant takes such decisions from ONNX Runtime, and the values behind them are compared.
    """

    instance: ModelInstance

    def error_apart_from_decisions(self) -> tuple[float, str] | None:
        """The worst error and its description. None if the model makes no decision."""
        if not self._fixed:
            return None
        errors = self._errors(self._compared)
        name = max(errors, key=errors.__getitem__, default="")
        error = errors.get(name, 0.0)
        return error, f"with ONNX Runtime's selections, {name!r} is off by {error:.2g}"

    def rounding_error(self) -> float:
        """How far ONNX Runtime's own results move when each input changes in its last bit."""
        generator, graph = np.random.default_rng(0), variant(self._folded, self._fixed, self._compared)
        nudged = dict(self._inputs)
        for name, x in floats(nudged).items():
            nudged[name] = np.asarray(
                np.nextafter(x, generator.choice([-np.inf, np.inf], x.shape).astype(x.dtype))
            )
        moved, own = (floats(trace(graph, inputs, graph.outputs)) for inputs in (nudged, self._inputs))
        return max(output_errors(graph, moved, own).values(), default=0.0)

    def quantization_error(self) -> float:
        """How far rounding to 8 bits alone can move the results.

        A value that rounds the other way changes others by a whole step, and so on through the layers. So two
        right runs of a quantised file differ about as they do when its inputs move a little.
        """
        emulator, generator = Emulator(self._folded), np.random.default_rng(0)
        reference, request = emulator.reference(self._inputs), self.instance.request
        if request.scales:
            roundings = layer_roundings(request).values()
            return emulator.error(reference, (each for each in roundings if each.math is Math.INT8))
        moved = {
            name: (x * generator.uniform(1 - _NUDGE, 1 + _NUDGE, x.shape)).astype(x.dtype)
            for name, x in floats(self._inputs).items()
        }
        actual, expected = (
            floats({name: values[name] for name in self._compared})
            for values in (emulator.reference({**self._inputs, **moved}), reference)
        )
        return max(output_errors(self._folded, actual, expected).values(), default=0.0)

    def first_wrong_layer(self, tolerance: float) -> str:
        """Names the first node whose output is off, or else the last, if no variant shows the error."""
        nodes = [
            node
            for node in ancestors(self._folded.nodes, self._compared)
            if node.outputs[0] not in self._fixed
        ]
        found: OnnxNode | None = None
        while nodes:
            step = -(-len(nodes) // _SAMPLED_NODES)
            sampled = range((len(nodes) - 1) % step, len(nodes), step)
            errors = self._errors([nodes[index].outputs[0] for index in sampled if nodes[index].outputs[0]])
            wrong = next(
                (index for index in sampled if errors.get(nodes[index].outputs[0], 0) > tolerance), None
            )
            if wrong is None:
                break
            found, nodes = nodes[wrong], nodes[max(0, wrong - step + 1) : wrong]
        if found:
            return f"first at the {found.op_type} node {found.name!r}"
        return (
            f"in a fused kernel at or before the node {nodes[-1].name!r}"
            if nodes
            else "in a copy of an input"
        )

    @property
    def _folded(self) -> FoldedGraph:
        return self.instance.request.network.folded

    @property
    def _inputs(self) -> Tensors:
        network = self.instance.request.network
        return {name: x[:1] if network.buckets else x for name, x in network.probe.inputs.items()}

    @cached_property
    def _fixed(self) -> Mapping[str, Any]:
        names = {name for node in needed_decisions(self._folded) for name in node.outputs if name}
        return trace(self._folded, self._inputs, names)

    @cached_property
    def _compared(self) -> Sequence[str]:
        return compared_values(self._folded)

    def _errors(self, names: Collection[str]) -> dict[str, float]:
        """The errors of those values that are floats, with the model's own kernels where they apply."""
        instance, planned = self.instance, self.instance.model.planned
        if not (expected := floats(trace(variant(self._folded, self._fixed, names), self._inputs, names))):
            return {}
        graph = variant(self._folded, self._fixed, expected)
        target = instance.context.device.target(planned.limits)
        chosen = {step.problem: step.choice for program in planned.programs for step in program.steps}

        def rank(problem: Problem) -> Ranking:
            return (chosen[problem],) if problem in chosen else heuristic_ranking(problem, target)

        network = replace(instance.request.network, folded=graph, graphs={})
        shapes = tuple(x.shape for x in self._inputs.values())
        later = instance.plan_variant(network, shapes, by_rule(target, rank))
        with later.resources:
            return output_errors(graph, later.loaded.infer(self._inputs), expected)
