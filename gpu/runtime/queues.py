"""Queues of work on a device. Those of one device run side by side, unless one follows another's mark."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

# A target, a source and a size in bytes. Each address is on the device or on the host.
Copy = tuple[int, int, int]


class Mark:
    """A point in a queue. In host memory, work is done as it is queued."""

    def wait(self) -> None:
        """Returns once all before it is done."""


class Queue:
    def copy(self, copies: Sequence[Copy]) -> None:
        """In any order. Their host memory must stay as it is until they are done."""
        for target, source, nbytes in copies:
            ctypes.memmove(target, source, nbytes)

    def mark(self) -> Mark:
        return Mark()

    def follow(self, mark: Mark) -> None:
        """What is queued from now on starts after that mark."""


class Queues(NamedTuple):
    """Kernels and graphs run on `main`."""

    main: Queue
    inbound: Queue
    outbound: Queue
