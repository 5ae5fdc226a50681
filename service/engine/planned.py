"""What the HTTP process knows of the engine's models, as its messages change them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpu.graph.tensors import Array, Dims
from service.engine.messages import Changed, GpuState, ModelInfo, ModelKey, ShapePlanned


@dataclass(frozen=True)
class Snapshot:
    """It never changes, so any thread may read it."""

    models: Mapping[ModelKey, ModelInfo] = field(default_factory=dict)
    gpu: GpuState | None = None

    @property
    def newest(self) -> dict[ModelKey, ModelInfo]:
        """Without those that a reload has replaced, and that only finish their requests."""
        keys = {key.labels: key for key in sorted(self.models, key=lambda key: key.serial)}
        return {key: self.models[key] for key in keys.values()}

    def after(self, change: Changed) -> "Snapshot":
        kept = {key: info for key, info in self.models.items() if key not in change.removed}
        return Snapshot({**kept, **change.added}).with_gpu(change.gpu)

    def with_shape(self, shape: ShapePlanned) -> "Snapshot":
        info = self.models[shape.model]
        kept = (program for program in info.plan.later_programs if program.shapes != shape.evicted)
        info = replace(info, plan=replace(info.plan, later_programs=(*kept, shape.program)))
        gpu = self.gpu and replace(self.gpu, memory=shape.memory)
        return Snapshot({**self.models, shape.model: info}).with_gpu(gpu)

    def with_gpu(self, gpu: GpuState | None) -> "Snapshot":
        """Every plan on the GPU shows its memory and its L2."""
        models = dict(self.models)
        for key, info in self.models.items():
            if gpu and info.plan.device == gpu.name:
                models[key] = replace(info, plan=replace(info.plan, l2=gpu.l2, memory=gpu.memory))
        return Snapshot(models, gpu)


def known_outputs(info: ModelInfo, inputs: Mapping[str, Array], rows: int | None) -> dict[str, Dims]:
    """The shapes of a request's outputs, if its own is planned. Only those can use shared memory."""
    specs, first = info.signature.inputs, 1 if rows else 0
    wanted = [inputs[spec.name].shape[first:] for spec in specs]
    for program in (*info.plan.programs, *info.plan.later_programs):
        if [port.dims[first:] for port in program.inputs.values()] == wanted:
            ports = {name: port.dims for name, port in program.outputs.items() if port.place}
            return {name: (rows, *dims[1:]) if rows else dims for name, dims in ports.items()}
    return {}
