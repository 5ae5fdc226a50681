"""What is known of a loaded model for choosing its task and reading its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpu.graph.onnx_file import Signature, TensorSpec
from service.config.image import ImageSettings
from service.config.settings import TaskName
from service.models.metadata import EmbeddedMetadata


@dataclass(frozen=True)
class ModelDescription:
    """A model's files and its probe, as a task sees them.

    `outputs` have the shapes that the probe gave, and `labels` are by output. The first output
    `gives_probabilities` if it comes from a Softmax or a Sigmoid. `image_problem` says why its images cannot
    be preprocessed.
    """

    signature: Signature
    outputs: Mapping[str, TensorSpec]
    labels: Mapping[str, Mapping[int, str]]
    gives_probabilities: bool
    task: TaskName
    metadata: EmbeddedMetadata
    image: ImageSettings
    image_problem: str = ""

    def shape(self, output: str) -> tuple[int, ...]:
        return self.outputs[output].dims or ()

    @property
    def lone_shape(self) -> tuple[int, ...]:
        """The shape of the only output. It is empty if there are several."""
        first, *others = self.outputs
        return () if others else self.shape(first)

    @property
    def output_list(self) -> str:
        """The outputs' names and shapes, for a message."""
        return ", ".join(f"{name} {list(self.shape(name))}" for name in self.outputs)
