"""The memory that a device's execution contexts have reserved, under one limit."""

from dataclasses import dataclass, field, replace

from gpu.device.interface import GrowableArena
from gpu.errors import OutOfMemoryError
from gpu.plan.budget import Footprint, MemoryRequirement, footprint, mebibytes
from gpu.runtime.paging import WeightPager


@dataclass(frozen=True)
class Reservations:
    """What the contexts' `arenas` are sized for. A `pager` gets the room that the rest leaves.

    Hold the device's lock to change the `requirements`.
    """

    limit_bytes: int | None = None
    pager: WeightPager | None = None
    requirements: list[MemoryRequirement] = field(default_factory=list)
    arenas: list[GrowableArena] = field(default_factory=list)

    def footprint(self) -> Footprint:
        memory = footprint(tuple(self.requirements), self.limit_bytes)
        retained = sum(arena.retained_bytes for arena in self.arenas)
        return replace(memory, total_bytes=memory.total_bytes + retained)

    def require_limit(self) -> None:
        if not (memory := self.footprint()).fits:
            raise OutOfMemoryError(f"it takes {mebibytes(memory.total_bytes)}, over --memory-limit")

    def update_pager(self) -> None:
        if self.pager:
            self.pager.set_room(self.footprint().resident_bytes)
