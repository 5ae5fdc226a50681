"""The clients' regions of shared memory that one request uses."""

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.ipc.memory import Region
from service.worker.state import WorkerState


class RequestRegions:
    """Looks up regions for one request, and checks that their files have not been cut short."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._used: list[Region] = []

    def get(self, name: str, /) -> Array | None:
        """A region's bytes, or None if none has this name."""
        if not (region := self._state.view.regions.get(name)):
            return None
        if region not in self._used:
            self._require_whole(region)
            self._used.append(region)
        return self._state.pools.memory.blocks.get(region.serial)

    def require_whole(self) -> None:
        """Raises InputError if a region was cut short while the request used it."""
        for region in self._used:
            if self._state.view.regions.get(region.name) == region:
                self._require_whole(region)

    def _require_whole(self, region: Region) -> None:
        if not self._state.pools.memory.is_whole(region.serial):
            raise InputError(f"the file of the region {region.name!r} was cut short; register it again")
