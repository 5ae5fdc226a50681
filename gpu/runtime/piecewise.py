"""A program with work for the host: a captured graph for each run of device steps, and that work between."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from gpu.device.streams import Call, CapturedGraph
from gpu.errors import InputError
from gpu.graph.ir import Graph, Host, Node
from gpu.graph.tensors import Array
from gpu.plan.l2.policy import L2Window
from gpu.plan.program import Step
from gpu.runtime.context import ExecutionContext

# Reads and adds to the values on the host, which are known by their names in the file.
_Stage = Callable[[dict[str, Array]], None]


def placeholder(context: ExecutionContext, step: Step) -> Call:
    """A call that writes zeros in place of a host step, for when only the device is timed or checked."""
    if place := step.buffers.get("y"):
        return partial(context.stream.fill, context.activations + place.offset, 0, place.nbytes)
    return lambda: None


class PiecewiseGraph(CapturedGraph):
    """Several captured graphs with host steps between. `run` does it all, and `replay` the device's part."""

    def __init__(
        self,
        context: ExecutionContext,
        graph: Graph,
        steps: Sequence[Step],
        calls: Sequence[Call],
        capture: Callable[[Sequence[Call]], CapturedGraph],
    ) -> None:
        self._stream, self._graph, self._activations = context.stream, graph, context.activations
        self._pieces: list[CapturedGraph] = []
        self._replays: list[Call] = []
        self._stages: list[_Stage] = []
        nodes, pairs = {node.name: node for node in graph.nodes}, zip(steps, calls, strict=True)
        with ExitStack() as stack:
            for on_host, group in itertools.groupby(pairs, lambda pair: pair[0].choice.provider == "host"):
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
        for name, y in self._graph.outputs.items():
            if y.buffer.host:
                values[name] = values[y.buffer.host] if y.buffer.values is None else y.buffer.values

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
        if isinstance(node.op, Host):
            given = {name: values[x.buffer.host or name] for name, x in node.reads.items()}
            try:
                values.update(node.op.node.run({**node.op.known, **given}))
            except InputError as error:
                raise InputError(f"at the {node.op_type} node {node.name!r}, {error}") from None
            return
        x, y = node.reads["x"], node.writes["y"]
        if y.buffer.host:
            values[y.buffer.host] = array = np.empty(y.shape, y.dtype)
            self._stream.read(self._activations + step.buffers["x"].offset, array)
            self._stream.synchronize()
        elif x.buffer.host:
            array = np.asarray(values[x.buffer.host], order="C")
            if array.shape != y.shape:
                raise InputError(
                    f"{x.buffer.host!r} is {list(array.shape)}, where the file says {list(y.shape)}"
                )
            self._stream.write(self._activations + step.buffers["y"].offset, array)


def _replay(piece: CapturedGraph, values: dict[str, Array]) -> None:
    piece.replay()
