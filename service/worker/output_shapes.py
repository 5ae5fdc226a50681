"""Predicts the shapes of a request's outputs, so that it can be judged before the model runs."""

from collections.abc import Mapping

from gpu.graph.onnx_file import DYNAMIC
from gpu.graph.tensors import Dims
from service.ipc.view import ServedModel
from service.models.shape_graph import infer_output_shapes

_MAX_CACHED = 4096
Shapes = Mapping[str, Dims]


class OutputShapes:
    """A cache of the output shapes for each model and each set of input shapes. An output whose shape depends
    on the data has none."""

    def __init__(self) -> None:
        self._cache: dict[tuple[int, tuple[Dims, ...]], Shapes] = {}

    def known(self, model: ServedModel, inputs: tuple[Dims, ...]) -> Shapes | None:
        """The shapes, if they need no inference. `inputs` are in the order of the model's signature."""
        if model.shape_graph:
            return self._cache.get((model.key.serial, inputs))
        rows = inputs[0][:1] if model.mergeable else ()
        declared = ((y.name, y.dims) for y in model.interface.signature.outputs if y.dims is not None)
        shapes = {name: (*rows, *dims[len(rows) :]) for name, dims in declared}
        return {name: shape for name, shape in shapes.items() if DYNAMIC not in shape}

    def infer(self, model: ServedModel, inputs: tuple[Dims, ...]) -> Shapes:
        """Infers the shapes, which takes milliseconds. Any thread may call it."""
        names = (x.name for x in model.interface.signature.inputs)
        shapes = infer_output_shapes(model.shape_graph, dict(zip(names, inputs, strict=True)))
        if len(self._cache) >= _MAX_CACHED:
            self._cache.clear()
        self._cache[model.key.serial, inputs] = shapes
        return shapes
