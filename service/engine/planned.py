"""What the HTTP process knows of the shapes that the engine has planned."""

from collections.abc import Mapping
from dataclasses import replace

from gpu.graph.tensors import Array, Dims
from service.engine.messages import ModelInfo, ShapePlanned


def known_outputs(info: ModelInfo, inputs: Mapping[str, Array], rows: int | None) -> dict[str, Dims]:
    """The shapes of a request's outputs, if its own is planned. Only those can use shared memory."""
    specs, first = info.signature.inputs, 1 if rows else 0
    wanted = [inputs[spec.name].shape[first:] for spec in specs]
    for program in (*info.plan.programs, *info.plan.later_programs):
        if [port.dims[first:] for port in program.inputs.values()] == wanted:
            ports = {name: port.dims for name, port in program.outputs.items() if port.place}
            return {name: (rows, *dims[1:]) if rows else dims for name, dims in ports.items()}
    return {}


def with_shape(models: Mapping[str, ModelInfo], shape: ShapePlanned) -> dict[str, ModelInfo]:
    """The arenas may have grown, for every model on the device."""
    changed, device = dict(models), models[shape.model].plan.device
    for name, info in models.items():
        if (plan := info.plan).device != device:
            continue
        if name == shape.model:
            kept = (program for program in plan.later_programs if program.shapes != shape.evicted)
            plan = replace(plan, later_programs=(*kept, shape.program))
        plan = replace(
            plan,
            activation_bytes=max(plan.activation_bytes, shape.program.activation_bytes),
            workspace_bytes=max(plan.workspace_bytes, shape.program.workspace_bytes),
        )
        changed[name] = replace(info, plan=plan)
    return changed
