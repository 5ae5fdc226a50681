"""What a task is: the reading of a model's outputs as one kind of answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.config.settings import Settings
from service.models.description import ModelDescription
from service.tasks.geometry import Geometry

Result = dict[str, Any]
# One image's outputs. Each keeps any batch axis, whose first row is that image's.
Outputs = Mapping[str, Array]
# Work that fits on the event loop, that takes milliseconds, and that may take seconds.
Effort = Literal["quick", "slow", "long"]


@dataclass(frozen=True)
class Query:
    """A request's parameters, and the server's `settings` for their limits. None is the task's default."""

    settings: Settings
    top: int | None = None
    confidence: float | None = None
    iou: float | None = None


class PredictTask(ABC):
    """One kind of answer, for one model. It reads that model's `outputs`, and a query's `parameters`. A
    client may ask for the PNG under its result's `png_key` alone."""

    parameters: ClassVar[tuple[str, ...]] = ()
    png_key: ClassVar[str] = ""
    outputs: tuple[str, ...]

    def __init__(self, model: ModelDescription) -> None:
        """Raises InputError if the model's outputs do not fit the task."""
        self.model = model

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def labels(self) -> Mapping[int, str]:
        """The labels of the first of its outputs that has any."""
        return next(filter(None, (self.model.labels[name] for name in self.outputs)), {})

    @staticmethod
    @abstractmethod
    def is_declared(model: ModelDescription) -> bool:
        """Whether the model's metadata, config or output names say that it is for this task."""

    @staticmethod
    def is_implied(model: ModelDescription) -> bool:
        """Whether the shape of the output suggests this task, for a model that declares none."""
        return False

    def effort(self, query: Query) -> Effort:
        return "long"

    @abstractmethod
    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        """The task's keys of one image's result. Its values may be NumPy arrays."""

    def output_named(self, *names: str) -> str:
        """The first of these that the model has, or else its first output."""
        return next(name for name in (*names, *self.model.outputs) if name in self.model.outputs)

    def misfit(self, wanted: str) -> InputError:
        """The error for a model whose outputs are not the `wanted` ones."""
        return InputError(
            f"the task {self.name} needs {wanted}, but the model has {self.model.output_list}; "
            "give another --task, or send tensors to /infer"
        )
