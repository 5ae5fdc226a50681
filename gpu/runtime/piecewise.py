"""A program with work for the host: a captured graph for each run of device steps, and that work between."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu.device.streams import Call, CapturedGraph
from gpu.errors import InputError
from gpu.graph.host import OnnxNode
from gpu.graph.ir import Graph, Host, Node, Transfer
from gpu.graph.tensors import Array, Dims
from gpu.plan.l2.policy import L2Window
from gpu.plan.program import Program, Step
from gpu.runtime.context import ExecutionContext

# Reads and adds to the values on the host, each of which has a name there.
_Stage = Callable[[dict[str, Array]], None]


class DeviceValue(NamedTuple):
    """A row-major tensor on the device."""

    address: int
    shape: Dims
    dtype: np.dtype[Any]

    def read(self, context: ExecutionContext) -> Array:
        array = np.empty(self.shape, self.dtype)
        context.stream.read(self.address, array)
        context.stream.synchronize()
        return array


# Runs a subgraph's node on its inputs, with its activations from an offset on.
SubgraphRunner = Callable[[Node, Mapping[str, Array | DeviceValue], int], dict[str, Array]]


def run_on_host(node: OnnxNode, values: Mapping[str, Array]) -> dict[str, Array]:
    try:
        return node.run(values)
    except InputError as error:
        raise InputError(f"at the {node.op_type} node {node.name!r}, {error}") from None


def placeholder(context: ExecutionContext, step: Step) -> Call:
    """A call that writes zeros in place of a host step, for when only the device is timed or checked."""
    if step.choice.algorithm == "to_device":
        place = step.buffers["y"]
        return partial(context.stream.fill, context.activations + place.offset, 0, place.nbytes)
    return lambda: None


class PiecewiseGraph(CapturedGraph):
    """Several captured graphs with host steps between. `run` does it all, and `replay` the device's part."""

    def __init__(
        self,
        context: ExecutionContext,
        program: Program,
        graph: Graph,
        calls: Sequence[Call],
        capture: Callable[[Sequence[Call]], CapturedGraph],
        run_subgraph: SubgraphRunner | None,
    ) -> None:
        self._context, self._graph, self._run_subgraph = context, graph, run_subgraph
        self._top = context.activation_offset + program.activation_bytes
        self._pieces: list[CapturedGraph] = []
        self._replays: list[Call] = []
        self._stages: list[_Stage] = []
        nodes, pairs = {node.name: node for node in graph.nodes}, zip(program.steps, calls, strict=True)
        with ExitStack() as stack:
            for on_host, group in itertools.groupby(pairs, lambda pair: not pair[0].is_captured):
                if on_host:
                    for step, call in group:
                        self._stages.append(partial(self._host_step, nodes[step.name], step))
                        self._replays.append(call)
                    continue
                piece = stack.enter_context(closing(capture([call for _, call in group])))
                self._pieces.append(piece)
                self._stages.append(partial(_replay, piece))
                self._replays.append(piece.replay)
            self._stack = stack.pop_all()

    def run(self, values: dict[str, Array]) -> None:
        """Runs every stage. `values` has the inputs that are on the host, and gains the outputs that are."""
        for stage in self._stages:
            stage(values)
        values |= {
            name: values[y.buffer.host] if y.buffer.values is None else y.buffer.values
            for name, y in self._graph.outputs.items()
            if y.buffer.host
        }

    def replay(self) -> None:
        for call in self._replays:
            call()

    def close(self) -> None:
        self._stack.close()

    def set_window(self, address: int, window: L2Window | None) -> None:
        for piece in self._pieces:
            piece.set_window(address, window)

    def use_window(self, used: bool) -> None:
        for piece in self._pieces:
            piece.use_window(used)

    def windows(self) -> list[tuple[int, L2Window]]:
        return [window for piece in self._pieces for window in piece.windows()]

    def _host_step(self, node: Node, step: Step, values: dict[str, Array]) -> None:
        context, op = self._context, node.op
        hosted = {role: values[x.buffer.host] for role, x in node.reads.items() if x.buffer.host}
        resident = {
            role: DeviceValue(context.activations + step.buffers[role].offset, x.shape, x.dtype)
            for role, x in node.reads.items()
            if not x.buffer.host
        }
        if isinstance(op, Host):
            results = run_on_host(op.node, {**op.known, **hosted})
        elif isinstance(op, Transfer) and resident:
            array = resident["x"].read(context)
            results = {"y": _compacted(array) if op.compacts else array}
        elif isinstance(op, Transfer):
            array, y, results = np.asarray(hosted["x"], order="C"), node.writes["y"], {}
            if array.shape != y.shape:
                name = node.reads["x"].buffer.host
                raise InputError(f"{name!r} is {list(array.shape)}, where the file says {list(y.shape)}")
            context.stream.write(context.activations + step.buffers["y"].offset, array)
        else:
            assert self._run_subgraph
            results = self._run_subgraph(node, {**hosted, **resident}, self._top)
        values |= {y.buffer.host: results[role] for role, y in node.writes.items() if y.buffer.host}


def _compacted(lists: Array) -> Array:
    """A row for each element that is not negative: its place along all axes but the last, and its value."""
    places = np.nonzero(lists >= 0)
    return np.stack([*places[:-1], lists[places]], axis=1).astype(np.int64)


def _replay(piece: CapturedGraph, values: dict[str, Array]) -> None:
    piece.replay()
