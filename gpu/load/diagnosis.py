"""A closer look at a model that fails its check, through variants that give inner values as outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu.graph.constants import FoldedGraph
from gpu.graph.host import OnnxNode
from gpu.graph.probe import Tensors, distance
from gpu.graph.trace import ancestors, decisions, floats, trace, variant
from gpu.kernels.problems import Problem
from gpu.plan.kernel_selection.heuristic import by_rule, heuristic_ranking
from gpu.providers.interface import Ranking
from gpu.runtime.model import ModelInstance

# A detector finds nothing in noise. Its scores are then all but 0, and their relative error means nothing.
_MIN_SIGMOID = 0.05
# Each round of the search for a layer compares this many nodes, since each needs memory of its own.
_SAMPLED_NODES = 32


def output_errors(folded: FoldedGraph, actual: Tensors, expected: Tensors) -> dict[str, float]:
    sigmoids = {node.outputs[0] for node in folded.nodes if node.op_type == "Sigmoid"}
    return {
        name: distance(y, expected[name], _MIN_SIGMOID * (name in sigmoids)) for name, y in actual.items()
    }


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
    def _decisions(self) -> Sequence[OnnxNode]:
        needed = set(ancestors(self._folded.nodes, self._folded.outputs))
        return [node for node in decisions(self._folded) if node in needed]

    @cached_property
    def _fixed(self) -> Mapping[str, Any]:
        return trace(
            self._folded, self._inputs, {name for node in self._decisions for name in node.outputs if name}
        )

    @cached_property
    def _compared(self) -> Sequence[str]:
        names = [*(name for node in self._decisions for name in node.reads), *self._folded.outputs]
        known = {*self._folded.constants, *self._fixed}
        return [name for name in dict.fromkeys(names) if name not in known]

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
