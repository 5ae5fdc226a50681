"""The supervisor's record of an engine's models, updated from the engine's reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu.graph.ir import InputShapes
from gpu.graph.tensors import Dims
from gpu.plan.budget import Footprint
from gpu.plan.program import Program
from service.ipc.engine_messages import ChangeApplied, GpuState, ModelInfo, ShapePlanned, ShapesReleased
from service.ipc.view import ModelKey, ServedModel
from service.models.source import ModelSource


@dataclass(frozen=True)
class EngineSnapshot:
    """An engine's models and GPU at one moment. It is immutable, so any thread may read it."""

    models: Mapping[ModelKey, ModelInfo] = field(default_factory=dict)
    gpu: GpuState | None = None

    @property
    def newest(self) -> dict[ModelKey, ModelInfo]:
        """The models, without those that a reload has replaced and that are only finishing their requests."""
        keys = {key.labels: key for key in sorted(self.models, key=lambda key: key.serial)}
        return {key: self.models[key] for key in keys.values()}

    def after(self, change: ChangeApplied) -> "EngineSnapshot":
        """The snapshot after a load or an unload."""
        kept = {key: info for key, info in self.models.items() if key not in change.removed}
        return EngineSnapshot({**kept, **change.added}).with_gpu(change.gpu)

    def with_shape(self, shape: ShapePlanned) -> "EngineSnapshot":
        """The snapshot after a new shape was planned."""
        return self._with_later(shape.model, [shape.program], [shape.evicted], shape.memory)

    def without_shapes(self, released: ShapesReleased) -> "EngineSnapshot":
        return self._with_later(released.model, [], released.shapes, released.memory)

    def _with_later(
        self,
        key: ModelKey,
        added: Sequence[Program],
        removed: Sequence[InputShapes | None],
        memory: Footprint,
    ) -> "EngineSnapshot":
        info = self.models[key]
        kept = (program for program in info.plan.later_programs if program.shapes not in removed)
        info = replace(info, plan=replace(info.plan, later_programs=(*kept, *added)))
        return EngineSnapshot({**self.models, key: info}).with_gpu(
            self.gpu and replace(self.gpu, memory=memory)
        )

    def with_gpu(self, gpu: GpuState | None) -> "EngineSnapshot":
        """The snapshot with a new GPU state. Each plan on that GPU gets its memory and L2 policy."""
        models = dict(self.models)
        for key, info in self.models.items():
            if gpu and info.plan.device == gpu.name:
                models[key] = replace(info, plan=replace(info.plan, l2=gpu.l2, memory=gpu.memory))
        return EngineSnapshot(models, gpu)


def served_model(key: ModelKey, source: ModelSource, infos: Sequence[ModelInfo]) -> ServedModel:
    """Builds the workers' description of a model from each engine's report of it."""
    info, first = infos[0], int(infos[0].mergeable)
    outputs: dict[tuple[Dims, ...], Mapping[str, Dims]] = {
        tuple(port.dims[first:] for port in program.inputs.values()): {
            name: port.dims[first:] for name, port in program.outputs.items() if port.place
        }
        for each in infos
        for program in (*each.plan.programs, *each.plan.later_programs)
    }
    return ServedModel(
        key, info.interface(source), info.mergeable,
        info.max_rows if info.mergeable else source.settings.max_batch_size, source.settings.max_batch_delay,
        all(each.decodes_jpeg for each in infos), [each.plan.device for each in infos],
        info.description(source), outputs, info.shape_graph, info.is_rewritten,
    )  # fmt: skip
