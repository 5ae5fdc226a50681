"""What a worker knows of the server. The supervisor replaces it whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu.graph.tensors import Dims
from service.ipc.memory import Region
from service.models.description import ModelDescription
from service.protocol.errors import RequestError, unavailable
from service.protocol.interface import ModelInterface


class ModelKey(NamedTuple):
    """Identifies one load of one version of a model. A reload gets a new `serial`, so that both can run for a
    while, and keeps its `slot` in the counters."""

    name: str
    version: str
    serial: int = 0
    slot: int = 0

    @property
    def labels(self) -> tuple[str, str]:
        """The values of the metrics' `model` and `version` labels."""
        return self.name, self.version

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ServedModel:
    """What a worker needs to serve a model.

    `outputs` maps each planned set of input shapes to its output shapes, both without the batch axis if the
    model is `mergeable`. Only those outputs can have a place in shared memory. The shapes of others can be
    inferred from the `shape_graph`, if there is one.
    """

    key: ModelKey
    interface: ModelInterface
    mergeable: bool
    max_rows: int
    max_delay_seconds: float
    decodes_jpeg: bool
    devices: Sequence[str]
    description: ModelDescription
    outputs: Mapping[tuple[Dims, ...], Mapping[str, Dims]]
    shape_graph: bytes
    is_rewritten: bool = False

    @property
    def takes_rows(self) -> bool:
        """Whether a client may send several rows. A rewritten file still takes one from each."""
        return self.mergeable and not self.is_rewritten


@dataclass(frozen=True)
class ServerView:
    """The server's models, regions and health. `versions` has each name's keys in rising order, and those
    that are not in `loaded` are still loading. `failures` are the catalog's."""

    versions: Mapping[str, Sequence[ModelKey]] = field(default_factory=dict)
    loaded: Mapping[ModelKey, ServedModel] = field(default_factory=dict)
    regions: Mapping[str, Region] = field(default_factory=dict)
    live: bool = True
    draining: bool = False
    failures: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def find(self, name: str, version: str | None = None) -> ModelKey:
        """Looks up a model's key, by default that of its highest version. Raises a 404 if there is none."""
        if not (keys := self.versions.get(name)):
            self._raise_failure(name, version)
            raise RequestError(404, f"there is no model {name[:100]!r}; the models are {list(self.versions)}")
        if not (found := [key for key in keys if version in (None, key.version)]):
            self._raise_failure(name, version)
            served = f"version is {keys[0].version}"
            served = f"versions are {', '.join(key.version for key in keys)}" if keys[1:] else served
            raise RequestError(404, f"{name} has no version {str(version)[:100]!r}; its {served}")
        return found[-1]

    def model(self, name: str, version: str | None = None) -> ServedModel:
        """Looks up a loaded model. Raises a 404 if there is none, or a 503 while it is loading."""
        if not (model := self.loaded.get(self.find(name, version))):
            raise unavailable("the model is loading")
        return model

    def _raise_failure(self, name: str, version: str | None) -> None:
        """Raises a 404 with the reason, if this model failed to load."""
        for failed, reason in self.failures.get(name, {}).items():
            if not failed or version in (None, failed):
                raise RequestError(404, f"{name} is not ready: {reason}")
