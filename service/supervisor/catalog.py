"""The catalog: the models that new requests go to."""

import itertools
from collections.abc import Collection, Iterable, Mapping

from gpu.errors import UserError
from service.ipc.counters import SharedCounters
from service.ipc.layout import MAX_MODELS
from service.ipc.view import ModelKey
from service.models.source import ModelSource


class Catalog:
    """The served models by key. Regions take their `serials` here too, so that one number names anything that
    a request uses. `failures` says why a model, or one version of it, was last not loaded."""

    def __init__(self, sources: Iterable[ModelSource], shared_counters: SharedCounters) -> None:
        self.serials, self._counters = itertools.count(), shared_counters
        # It is replaced whole, so that any thread may read it.
        self.sources: Mapping[ModelKey, ModelSource] = {}
        self.sources = self.keyed(sources)
        # By name, then by version. The version of a failure that concerns them all is empty.
        self.failures: dict[str, dict[str, str]] = {}

    def keyed(self, sources: Iterable[ModelSource]) -> dict[ModelKey, ModelSource]:
        """Gives each source a new key. A version that is served already keeps its slot, and so its counts."""
        slots, keyed = {key.labels: key.slot for key in self.sources}, {}
        free = iter(sorted(set(range(MAX_MODELS)) - set(slots.values())))
        for source in sources:
            if (slot := slots.get((source.name, source.version))) is None:
                if (slot := next(free, None)) is None:
                    raise UserError(f"a server holds at most {MAX_MODELS} versions of models")
                self._counters.clear(slot)
            keyed[ModelKey(source.name, source.version, next(self.serials), slot)] = source
        return keyed

    def versions(self, name: str) -> list[ModelKey]:
        """Lists a model's keys in rising order of version."""
        return sorted((key for key in self.sources if key.name == name), key=lambda key: int(key.version))

    def replace(self, old: Collection[ModelKey], new: Mapping[ModelKey, ModelSource]) -> None:
        self.sources = {**{key: source for key, source in self.sources.items() if key not in old}, **new}
