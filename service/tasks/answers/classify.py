"""Classification: the best classes, with their probabilities."""

import numpy as np

from gpu.graph.tensors import Dims
from service.models.description import ModelDescription
from service.protocol.errors import check_classes
from service.tasks.activations import finite, sigmoid, softmax
from service.tasks.geometry import Geometry
from service.tasks.ranking import best_indices
from service.tasks.task import Effort, Outputs, PredictTask, Query, Result

TOP_CLASSES = 5
# Ranking or listing this many takes a millisecond or two.
_MANY_CLASSES, _MANY_PREDICTIONS = 50_000, 1000


def is_scores(shape: Dims) -> bool:
    """Whether a shape is [N, C] or [N, C, 1, 1]."""
    return len(shape) == 2 or shape[2:] == (1, 1)


class Classify(PredictTask):
    """Logits go through a softmax, or a sigmoid if there is one class or the model is multi-label."""

    parameters = ("top",)

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self.outputs = (name := self.output_named("logits"),)
        if (shape := model.shape(name)) and not is_scores(shape):
            raise self.misfit("scores of [N, C] or [N, C, 1, 1]")
        self.classes = shape[1] if shape else -1
        is_first = name == next(iter(model.outputs))
        self._is_final = (
            model.gives_probabilities and is_first
        ) or model.metadata.problem_type == "regression"

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        yolo = model.metadata.yolo
        return "ForImageClassification" in model.metadata.architecture or bool(
            yolo and yolo.task == "classify"
        )

    @staticmethod
    def is_implied(model: ModelDescription) -> bool:
        return is_scores(model.lone_shape)

    def effort(self, query: Query) -> Effort:
        is_few = 0 < self.classes <= _MANY_CLASSES and min(self.classes, query.top or 0) <= _MANY_PREDICTIONS
        return "quick" if is_few else "slow"

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        scores, labels = outputs[self.outputs[0]][0].astype(np.float64).ravel(), self.labels
        check_classes(top := min(query.top or TOP_CLASSES, len(scores)), query.settings.max_classes)
        if not self._is_final:
            is_each_alone = (
                len(scores) == 1 or self.model.metadata.problem_type == "multi_label_classification"
            )
            scores = sigmoid(scores) if is_each_alone else softmax(scores)
        return {
            "predictions": [
                {"index": index, "label": labels.get(index) or None, "score": float(scores[index])}
                for index in best_indices(finite(scores), top)
            ]
        }


TASK = Classify
