"""Text recognition: greedy CTC decoding of one line."""

import numpy as np

from service.models.description import ModelDescription
from service.tasks.activations import finite, softmax
from service.tasks.geometry import Geometry
from service.tasks.task import Effort, Outputs, PredictTask, Query, Result

_BLANK_NAMES = ("<blank>", "[blank]", "blank", "<pad>", "[pad]")


class Text(PredictTask):
    """The alphabet is the labels, or else the metadata's. As in PaddleOCR, a model with more classes than
    that has the blank before them, and then a space after them. The score is the characters' mean."""

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self.outputs = (name := self.output_named("logits"),)
        labels, shape = self.labels, model.shape(name)
        # A line of a labels file loses its spaces, so an empty one is a space.
        letters = [labels.get(i) or " " for i in range(max(labels, default=-1) + 1)] or [
            *model.metadata.alphabet
        ]
        if not letters:
            raise self.misfit("an alphabet, in a labels file or in the metadata `character`")
        if len(shape) != 3 or not 0 <= (extra := shape[2] - len(letters)) <= 2:
            raise self.misfit(
                f"scores of [N, T, C] or [T, N, C] for its {len(letters)} characters and a blank"
            )
        self._alphabet = ["", *letters, " "] if extra else letters
        named = (index for index, letter in enumerate(letters) if letter.lower() in _BLANK_NAMES)
        self._blank, self._is_time_major = 0 if extra else next(named, 0), shape[0] != shape[1] == 1

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        return bool(model.metadata.alphabet)

    def effort(self, query: Query) -> Effort:
        return "slow"

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        steps = outputs[self.outputs[0]].take(0, int(self._is_time_major))
        best = steps.argmax(1)
        finite(steps[np.arange(len(best)), best])
        is_kept = (best != self._blank) & (np.diff(best, prepend=-1) != 0)
        kept = steps[is_kept].astype(np.float32)
        scores = (kept if self.model.gives_probabilities else softmax(kept)).max(1)
        text = "".join(self._alphabet[index] for index in best[is_kept])
        return {"text": text, "score": float(scores.mean()) if text else 0.0}


TASK = Text
