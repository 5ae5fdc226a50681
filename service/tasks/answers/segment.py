"""Semantic segmentation: a PNG with each of the image's pixels' class."""

import numpy as np

from gpu.graph.tensors import Array
from service.models.description import ModelDescription
from service.tasks.activations import finite
from service.tasks.bilinear import Taps, blend
from service.tasks.geometry import Axis, Geometry
from service.tasks.png import png_text
from service.tasks.preprocess import image_input
from service.tasks.task import Outputs, PredictTask, Query, Result

_CHUNK_ELEMENTS = 1 << 20


class Segment(PredictTask):
    """Scores are resized bilinearly to the image's size, and each pixel gets the best class. One channel of
    scores is class 1 against 0. Whole numbers are the classes themselves."""

    png_key = "mask"

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self.outputs = (name := self.output_named("logits"),)
        if len(model.shape(name)) not in (3, 4):
            raise self.misfit("scores of [N, C, H, W], or classes of [N, H, W]")
        self._is_planar = not image_input(model.signature).channels_last

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        yolo = model.metadata.yolo
        return model.metadata.architecture.endswith("ForSemanticSegmentation") or bool(
            yolo and yolo.task == "semantic"
        )

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        values = finite(outputs[self.outputs[0]][0])
        values = (
            values[None] if values.ndim == 2 else values if self._is_planar else values.transpose(2, 0, 1)
        )
        down, across = (
            Taps.onto_image(geometry.y, values.shape[1]),
            Taps.onto_image(geometry.x, values.shape[2]),
        )
        if len(values) > 1:
            return {"mask": png_text(_best_classes(values, down, across))}
        if values.dtype.kind == "f":
            threshold = np.full_like(values, 0.5 * self.model.gives_probabilities)
            return {"mask": png_text(_best_classes(np.concatenate([threshold, values]), down, across))}
        rows, columns = _nearest(geometry.y, values.shape[1]), _nearest(geometry.x, values.shape[2])
        return {"mask": png_text(values[0].astype(_index_type(int(values.max())))[rows][:, columns])}


def _nearest(axis: Axis, samples: int) -> Array:
    """The sample under the start of each of the image's pixels, as in PyTorch's `nearest`."""
    positions = axis.offset + np.arange(axis.length) * axis.resized // axis.length
    indices: Array = positions.clip(0, axis.size - 1) * samples // axis.size
    return indices


def _index_type(highest: int) -> type[np.unsignedinteger]:
    return np.uint8 if highest < 256 else np.uint16


def _best_classes(scores: Array, down: Taps, across: Taps) -> Array:
    """The argmax of the resized scores, which are never all in memory.

    Between four samples, a class can win only if its highest there reaches every other's lowest. That leaves
    a few classes to resize for each pair of rows.
    """
    classes = np.empty((len(down.first), len(across.first)), _index_type(len(scores) - 1))
    starts = np.flatnonzero(np.diff(down.first, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(classes)], strict=True):
        pair = scores[:, down.first[start]], scores[:, down.second[start]]
        high, low = np.maximum(*pair), np.minimum(*pair)
        high[:, :-1], low[:, :-1] = np.maximum(high[:, :-1], high[:, 1:]), np.minimum(low[:, :-1], low[:, 1:])
        rivals = np.flatnonzero((high >= low.max(0)).any(1))
        above, below = (across.along(row[rivals], 1).T for row in pair)
        step = max(1, _CHUNK_ELEMENTS // above.size)
        for top in range(start, stop, step):
            weight = down.weight[top : min(top + step, stop)]
            first, second = (np.broadcast_to(each, (len(weight), *each.shape)) for each in (above, below))
            classes[top : top + len(weight)] = rivals[blend(first, second, weight, 0).argmax(2)]
    return classes


TASK = Segment
