"""Running the subgraphs whose shapes depend on the data: a program for each shape, planned at its first run.

A subgraph's activations lie above those of the program that runs it. Where its rows are independent, their
count is rounded up to a power of two.
"""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from gpu.errors import KernelError, ModelError, OutOfMemoryError
from gpu.graph import ir
from gpu.graph.onnx_file import Signature, TensorSpec
from gpu.graph.rows import has_independent_rows
from gpu.graph.tensors import Array
from gpu.plan.budget import MemoryRequirement
from gpu.plan.kernel_selection.heuristic import by_rule_quickly
from gpu.plan.memory import align
from gpu.plan.planner import ModelRequest, plan_model
from gpu.plan.weight_arena import WeightArena
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.providers.limits import Limits
from gpu.runtime.context import ExecutionContext
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded_program import LoadedProgram, load_program
from gpu.runtime.piecewise import DeviceValue, run_on_host
from gpu.runtime.weights import upload_weights

log = logging.getLogger(__name__)

# A value that comes from shapes and is larger than this, such as a range, is an ordinary input.
_MAX_SHAPE_ELEMENTS = 64


class SubgraphCache:
    """One model's subgraph programs, of which the least recently used makes room, and their weights."""

    def __init__(self, context: ExecutionContext, request: ModelRequest, limits: Limits) -> None:
        self._context, self._request = context, request
        self._target = Target(context.device.chip, limits)
        self._programs: OrderedDict[Hashable, tuple[LoadedProgram, ExitStack]] = OrderedDict()
        self._weights: dict[str, tuple[WeightArena, int]] = {}
        self._independent: OrderedDict[Hashable, bool] = OrderedDict()
        self._failed: set[str] = set()
        self._resources, self._depth = ExitStack(), 0

    def run(self, node: ir.Node, inputs: Mapping[str, Array | DeviceValue], offset: int) -> dict[str, Array]:
        """A subgraph's outputs. Its activations may start at `offset`. An empty input needs no kernel."""
        op = node.op
        assert isinstance(op, ir.Subgraph)
        if node.name not in self._failed and not any(0 in x.shape for x in inputs.values()):
            try:
                return self._on_device(node.name, op, inputs, offset)
            except (KernelError, ModelError, OutOfMemoryError) as error:
                log.warning(
                    "%s runs the subgraph at %r on the host: %s", self._request.name, node.name, error
                )
                self._failed.update([] if isinstance(error, OutOfMemoryError) else [node.name])
        values = dict(op.body.constants)
        values |= {
            name: x.read(self._context) if isinstance(x, DeviceValue) else x for name, x in inputs.items()
        }
        for member in op.body.nodes:
            values |= run_on_host(member, values)
        return {name: values[name] for name in op.body.outputs}

    def drop_from(self, offset: int) -> None:
        """Frees the programs whose activations start at or above an offset. None may be running."""
        for key, (loaded, resources) in list(self._programs.items()):
            if loaded.context.activation_offset >= offset:
                del self._programs[key]
                resources.close()

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1][1].close()
        self._resources.close()

    def _on_device(
        self, name: str, op: ir.Subgraph, inputs: Mapping[str, Array | DeviceValue], offset: int
    ) -> dict[str, Array]:
        known = {
            role: x
            for role, x in inputs.items()
            if role in op.shape_inputs and isinstance(x, np.ndarray) and x.size <= _MAX_SHAPE_ELEMENTS
        }
        given = {role: x for role, x in inputs.items() if role not in known}
        specs = tuple(TensorSpec(role, x.dtype.name, None) for role, x in given.items())
        shapes = tuple(x.shape for x in given.values())
        rows = None if known else self._spare_rows_allowed(op, specs, shapes)
        if rows:
            bucket = 1 << (rows - 1).bit_length()
            shapes = tuple(
                (bucket, *x.shape[1:]) if role in op.varying else x.shape for role, x in given.items()
            )
        key = (op, offset, shapes, *((x.shape, x.tobytes()) for x in known.values()))
        if key not in self._programs:
            self._programs[key] = self._load(name, op, known, specs, shapes, offset)
        self._programs.move_to_end(key)
        loaded = self._programs[key][0]
        # A subgraph inside another must not free the program that is running it.
        while not self._depth and len(self._programs) > max(1, self._request.max_shapes):
            self._programs.popitem(last=False)[1][1].close()
        self._depth += 1
        try:
            return _infer(loaded, given, rows)
        finally:
            self._depth -= 1

    def _spare_rows_allowed(
        self, op: ir.Subgraph, specs: tuple[TensorSpec, ...], shapes: ir.InputShapes
    ) -> int | None:
        """The number of rows, if it is no bucket yet and may be rounded up to one."""
        pairs = list(zip(specs, shapes, strict=True))
        counts = {dims[0] if dims else 0 for spec, dims in pairs if spec.name in op.varying}
        if len(counts) != 1 or (rows := counts.pop()).bit_count() <= 1:
            return None
        key = op, tuple(dims[spec.name in op.varying :] for spec, dims in pairs)
        if key not in self._independent:
            self._independent[key] = has_independent_rows(op.body, specs, shapes, op.varying)
            if len(self._independent) > max(1, self._request.max_shapes):
                self._independent.popitem(last=False)
        return rows if self._independent[key] else None

    def _load(
        self,
        name: str,
        op: ir.Subgraph,
        known: Mapping[str, Array],
        specs: tuple[TensorSpec, ...],
        shapes: ir.InputShapes,
        offset: int,
    ) -> tuple[LoadedProgram, ExitStack]:
        context, device, target = self._context, self._context.device, self._target
        body = replace(op.body, constants={**op.body.constants, **known})
        network = replace(
            self._request.network, folded=body, signature=Signature(specs, ()), buckets=(), graphs={}
        )
        arena, weights = self._weights.get(name, (None, 0))
        request = replace(self._request, network=network)
        planned = plan_model(request, target, {shapes: by_rule_quickly(target)}, arena)
        [program], memory, start = planned.programs, planned.memory, align(offset)
        device.require(kernels_of(program), silent)
        with ExitStack() as stack:
            own_bytes, constants = memory.weight_bytes if arena else 0, 0
            needed = MemoryRequirement(
                own_bytes, start + memory.activation_bytes, memory.workspace_bytes, memory.steps
            )
            reserved = stack.enter_context(context.reserve(needed, mid_run=True))
            if not arena:
                self._resources.enter_context(
                    context.reserve(MemoryRequirement(memory.weight_bytes, 0, 0, 0))
                )
                weights = self._resources.enter_context(upload_weights(device, planned.arena))
                self._weights[name] = planned.arena, weights
            elif planned.arena.weights:
                constants = stack.enter_context(upload_weights(device, planned.arena))
            above = replace(reserved, activation_offset=start)
            loaded = stack.enter_context(load_program(above, program, weights, constants, self.run))
            return loaded, stack.pop_all()


def _infer(
    loaded: LoadedProgram, inputs: Mapping[str, Array | DeviceValue], rows: int | None
) -> dict[str, Array]:
    """Runs a subgraph's program. Its spare rows are zeros, which keeps the loops of RoiAlign short."""
    stream, on_host = loaded.context.stream, {}
    # These must last until the copies from them are done.
    arrays = {name: np.asarray(x, order="C") for name, x in inputs.items() if not isinstance(x, DeviceValue)}
    for name, port in loaded.program.inputs.items():
        if not port.place:
            on_host[name] = arrays[name]
        elif isinstance(x := inputs[name], DeviceValue):
            stream.copy([(loaded.address(port.place), x.address, port.place.nbytes)])
        else:
            stream.write(loaded.address(port.place), arrays[name])
            if spare := port.place.nbytes - x.nbytes:
                stream.fill(loaded.address(port.place) + x.nbytes, 0, spare)
    loaded.run_steps(on_host)
    outputs = {}
    for name, port in loaded.program.outputs.items():
        if port.place:
            outputs[name] = np.empty((rows, *port.dims[1:]) if rows else port.dims, port.dtype)
            stream.read(loaded.address(port.place), outputs[name])
        else:
            outputs[name] = on_host[name]
    stream.synchronize()
    return outputs
