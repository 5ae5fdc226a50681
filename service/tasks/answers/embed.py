"""Embedding: one vector for an image."""

import math

import numpy as np

from service.models.description import ModelDescription
from service.tasks.activations import finite
from service.tasks.geometry import Geometry
from service.tasks.task import Effort, Outputs, PredictTask, Query, Result

# In the order of preference.
_NAMES = (
    "image_embeds",
    "pooler_output",
    "embedding",
    "embeddings",
    "image_features",
    "features",
    "last_hidden_state",
)
_MANY_ELEMENTS = 50_000


class Embed(PredictTask):
    """A transformer's tokens give their first, and a feature map gives its mean. Nothing is normalised."""

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self.outputs = (name := self.output_named(*_NAMES),)
        if not 2 <= len(shape := model.shape(name)) <= 4 or model.outputs[name].dtype == "object":
            raise self.misfit("features of [N, D], [N, tokens, D] or [N, D, H, W]")
        self._is_small = len(shape) == 2 and 0 < math.prod(shape[1:]) <= _MANY_ELEMENTS

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        is_bare = model.metadata.is_headless or model.metadata.architecture.endswith(
            ("Model", "WithProjection")
        )
        return "logits" not in model.outputs and (is_bare or any(name in model.outputs for name in _NAMES))

    def effort(self, query: Query) -> Effort:
        return "quick" if self._is_small else "slow"

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        features = outputs[self.outputs[0]][0].astype(np.float32)
        vector = features[0] if features.ndim == 2 else features.reshape(len(features), -1).mean(1)
        return {"embedding": finite(vector)}


TASK = Embed
