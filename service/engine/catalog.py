"""Which models new requests go to, and which requests still use a model."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from service.engine.messages import ModelKey
from service.errors import RequestError
from service.models.source import ModelSource


class Catalog:
    def __init__(self, sources: Iterable[ModelSource]) -> None:
        self._serials = itertools.count()
        self._users: Counter[ModelKey] = Counter()
        self._released = asyncio.Event()
        # It is replaced whole, so that any thread may read it.
        self.sources: Mapping[ModelKey, ModelSource] = self.keyed(sources)

    def keyed(self, sources: Iterable[ModelSource]) -> dict[ModelKey, ModelSource]:
        return {ModelKey(source.name, source.version, next(self._serials)): source for source in sources}

    def versions(self, name: str) -> list[ModelKey]:
        return sorted((key for key in self.sources if key.name == name), key=lambda key: int(key.version))

    def find(self, name: str, version: str | None = None) -> ModelKey:
        """With no version, the highest."""
        if not (keys := self.versions(name)):
            names = list(dict.fromkeys(key.name for key in self.sources))
            raise RequestError(404, f"there is no model {name[:100]!r}; the models are {names}")
        if not (found := [key for key in keys if version in (None, key.version)]):
            served = f"version is {keys[0].version}"
            served = f"versions are {', '.join(key.version for key in keys)}" if keys[1:] else served
            raise RequestError(404, f"{name} has no version {str(version)[:100]!r}; its {served}")
        return found[-1]

    def replace(self, old: Collection[ModelKey], new: Mapping[ModelKey, ModelSource]) -> None:
        self.sources = {**{key: source for key, source in self.sources.items() if key not in old}, **new}

    def acquire(self, key: ModelKey) -> None:
        self._users[key] += 1

    def release(self, key: ModelKey) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._released.set()

    @contextmanager
    def using(self, key: ModelKey) -> Iterator[None]:
        self.acquire(key)
        try:
            yield
        finally:
            self.release(key)

    async def unused(self, keys: Collection[ModelKey]) -> None:
        """Waits for the requests that use them."""
        while any(key in self._users for key in keys):
            self._released.clear()
            await self._released.wait()
