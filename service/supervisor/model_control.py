"""Loads, reloads and unloads the repositories' models, one change at a time."""

import asyncio
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpu.errors import UserError
from service.config.settings import Settings
from service.ipc.engine_messages import UnloadModels
from service.ipc.view import ModelKey
from service.models.repository import model_folders, versions_in
from service.models.source import ModelSource, resolve_versions
from service.protocol.errors import RequestError
from service.supervisor.process_group import ProcessGroup

log = logging.getLogger(__name__)

ModelState = Literal["READY", "UNAVAILABLE", "LOADING", "UNLOADING"]


class IndexEntry(NamedTuple):
    """One version of a model in the repository index."""

    name: str
    version: str
    state: ModelState
    reason: str


class ModelControl:
    """Carries out Triton's model repository extension: index, load and unload."""

    def __init__(self, group: ProcessGroup, repositories: Sequence[Path], settings: Settings) -> None:
        self._group, self._catalog = group, group.catalog
        self._repositories, self._settings = repositories, settings
        self._states: dict[str, ModelState] = {}

    async def index(self) -> list[IndexEntry]:
        """Lists every version that is on disk or is served. A `reason` tells of the last load that failed."""
        on_disk = await asyncio.to_thread(
            lambda: {name: versions_in(folder) for name, folder in self._folders().items()}
        )
        served = {key.labels: key for key in self._catalog.sources}
        listed = {(name, v) for name, versions in on_disk.items() for v in [*map(str, versions)] or [""]}
        entries = []
        for name, version in sorted(listed | served.keys(), key=lambda pair: (pair[0], int(pair[1] or 0))):
            state, failures = self._states.get(name, "UNAVAILABLE"), self._catalog.failures.get(name, {})
            reason = failures.get(version) or failures.get("", "")
            if key := served.get((name, version)):
                state = "READY" if any(key in e.snapshot.models for e in self._group.running) else "LOADING"
            entries.append(IndexEntry(name, version, state, reason or "unloaded" * (state == "UNAVAILABLE")))
        return entries

    async def load(self, name: str, may_reload: bool = True) -> Collection[ModelKey]:
        """Loads or reloads a model, and returns the new keys. Old versions serve until the new are ready, and
        stay if those fail."""
        async with self._group.changing():
            folder, old = await self.folder_of(name), self._catalog.versions(name)
            if old and not may_reload:
                return ()
            self._states[name] = "LOADING"
            self._catalog.failures.pop(name, None)
            try:
                new = self._catalog.keyed(await asyncio.to_thread(self._resolve, name, folder))
                await self._group.load(new, old)
                self._catalog.replace(old, new)
            except UserError as error:
                reason = str(error)
                # An error about one version names it, in its title or in the path of its file.
                versions = re.findall(rf"(?<![^ /]){re.escape(name)}/(\d+)(?![\w.-])", reason)
                self._catalog.failures[name] = {versions[-1] if versions else "": reason}
                log.error("%s was not loaded: %s", name, reason)
                await self._group.publish()
                raise RequestError(400, reason + "; what was served is unchanged" * bool(old)) from error
            finally:
                del self._states[name]
            log.info("Loaded %s.", ", ".join(source.title for source in new.values()))
            await self._retire(old)
            return new.keys()

    async def unload(self, name: str, is_due: Callable[[], bool] = lambda: True) -> None:
        """Unloads a model. It returns once the requests already read are answered, and the memory is free.

        It does nothing unless it still `is_due` when its turn comes.
        """
        async with self._group.changing():
            if not is_due():
                return
            old = self._catalog.versions(name)
            if not any(self._catalog.sources[key].versioned for key in old):
                await self.folder_of(name)
            self._catalog.replace(old, {})
            self._catalog.failures.pop(name, None)
            self._states[name] = "UNLOADING"
            try:
                await self._retire(old)
            finally:
                del self._states[name]
            log.info("Unloaded %s.", name)

    def _resolve(self, name: str, folder: Path) -> list[ModelSource]:
        return [source.fingerprinted() for source in resolve_versions(name, folder, self._settings)]

    async def _retire(self, keys: Collection[ModelKey]) -> None:
        await self._group.retire([key.serial for key in keys])
        if keys:
            await self._group.execute(UnloadModels(tuple(keys)))

    async def folder_of(self, name: str) -> Path:
        """Finds a model's folder. The name is looked up in a listing, so it cannot leave a repository."""
        folders = await asyncio.to_thread(self._folders)
        if any(not self._catalog.sources[key].versioned for key in self._catalog.versions(name)):
            raise RequestError(400, f"{name} is not from a repository, so only a restart changes it")
        if name not in folders:
            raise RequestError(404, f"no repository has a model {name[:100]!r}; they have {list(folders)}")
        return folders[name]

    def _folders(self) -> Mapping[str, Path]:
        try:
            return model_folders(self._repositories)
        except UserError as error:
            raise RequestError(400, str(error)) from error
