"""What the supervisor knows of an engine's models, as its messages change them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu.graph.tensors import Dims
from service.ipc.engine_messages import ChangeApplied, GpuState, ModelInfo, ShapePlanned
from service.ipc.view import ModelKey, ServedModel
from service.models.source import ModelSource


@dataclass(frozen=True)
class EngineSnapshot:
    """It never changes, so any thread may read it."""

    models: Mapping[ModelKey, ModelInfo] = field(default_factory=dict)
    gpu: GpuState | None = None

    @property
    def newest(self) -> dict[ModelKey, ModelInfo]:
        """Without those that a reload has replaced, and that only finish their requests."""
        keys = {key.labels: key for key in sorted(self.models, key=lambda key: key.serial)}
        return {key: self.models[key] for key in keys.values()}

    def after(self, change: ChangeApplied) -> "EngineSnapshot":
        kept = {key: info for key, info in self.models.items() if key not in change.removed}
        return EngineSnapshot({**kept, **change.added}).with_gpu(change.gpu)

    def with_shape(self, shape: ShapePlanned) -> "EngineSnapshot":
        info = self.models[shape.model]
        kept = (program for program in info.plan.later_programs if program.shapes != shape.evicted)
        info = replace(info, plan=replace(info.plan, later_programs=(*kept, shape.program)))
        gpu = self.gpu and replace(self.gpu, memory=shape.memory)
        return EngineSnapshot({**self.models, shape.model: info}).with_gpu(gpu)

    def with_gpu(self, gpu: GpuState | None) -> "EngineSnapshot":
        """Every plan on the GPU shows its memory and its L2."""
        models = dict(self.models)
        for key, info in self.models.items():
            if gpu and info.plan.device == gpu.name:
                models[key] = replace(info, plan=replace(info.plan, l2=gpu.l2, memory=gpu.memory))
        return EngineSnapshot(models, gpu)


def served_model(key: ModelKey, source: ModelSource, infos: Sequence[ModelInfo]) -> ServedModel:
    """From what each engine says of the model."""
    info, first = infos[0], int(infos[0].mergeable)
    outputs: dict[tuple[Dims, ...], Mapping[str, Dims]] = {
        tuple(port.dims[first:] for port in program.inputs.values()): {
            name: port.dims[first:] for name, port in program.outputs.items() if port.place
        }
        for each in infos
        for program in (*each.plan.programs, *each.plan.later_programs)
    }
    return ServedModel(
        key, info.signature, info.mergeable, info.max_rows, source.settings.max_batch_delay,
        info.gives_probabilities, all(each.decodes_jpeg for each in infos),
        [each.plan.device for each in infos], source.image, source.labels, outputs,
    )  # fmt: skip
