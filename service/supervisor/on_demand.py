"""Loads a repository's model at its first request, and unloads it when it has been idle."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from service.ipc import counters
from service.ipc.view import ModelKey
from service.protocol.errors import RequestError
from service.supervisor.model_control import ModelControl
from service.supervisor.process_group import ProcessGroup

# After a failed load, requests get its reason for this long, and start no other.
RETRY_SECONDS = 10
_POLL_SECONDS = 0.25


class OnDemandLoader:
    """Carries out --load-on-demand and --idle-unload."""

    def __init__(
        self, group: ProcessGroup, control: ModelControl, shared_counters: counters.SharedCounters
    ) -> None:
        self._group, self._control, self._counters = group, control, shared_counters
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._retry_at: dict[str, float] = {}
        # The keys of each model that a request loaded, and the time of day when it did.
        self._loaded: dict[str, tuple[Collection[ModelKey], float]] = {}

    async def demand(self, name: str) -> None:
        """Returns once the workers' view has the model, or the reason why it failed to load. Raises a 404 for
        a name that no repository has."""
        if self._group.catalog.versions(name):
            await self._group.publish()
            return
        await self._control.folder_of(name)
        if time.monotonic() >= self._retry_at.get(name, 0):
            if name not in self._loads:
                self._loads[name] = asyncio.create_task(self._load(name))
            await asyncio.shield(self._loads[name])

    async def unload_idle(self, idle_seconds: float) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for name in list(self._loaded):
                if (is_due := partial(self._is_idle, name, idle_seconds))():
                    with suppress(RequestError):  # with no engine running, it is tried again
                        await self._control.unload(name, is_due)

    async def _load(self, name: str) -> None:
        try:
            if keys := await self._control.load(name, may_reload=False):
                self._loaded[name] = set(keys), time.time()
        except RequestError as error:
            # An engine that ended under the load counts as its failure; one that was not running does not.
            if error.status == 400 or error.outcome == "failed":
                self._retry_at[name] = time.monotonic() + RETRY_SECONDS
                self._group.catalog.failures.setdefault(name, {"": str(error)})
                await self._group.publish()
            if error.status != 400:
                raise
        finally:
            del self._loads[name]

    def _is_idle(self, name: str, idle_seconds: float) -> bool:
        """False for a model that was since loaded or unloaded through the repository routes."""
        keys, loaded_at = self._loaded[name]
        if set(self._group.catalog.versions(name)) != keys or any(
            self._counters.waiting(key.slot) for key in keys
        ):
            return False
        used_at = max(self._counters.totals(key.slot)[counters.LAST_REQUEST_TIME] for key in keys)
        return bool(time.time() - max(loaded_at, used_at) >= idle_seconds)
