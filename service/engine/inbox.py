"""What an idle scheduler waits on."""

import threading
from typing import Protocol


class Inbox(Protocol):
    """A scheduler's source of requests and of other events."""

    def wait(self, seconds: float | None) -> None:
        """Blocks until woken, counting any `wake` since the last wait. It may return sooner, and may submit
        requests meanwhile."""

    def wake(self) -> None: ...


class ThreadInbox:
    """The inbox of a scheduler whose requests come from other threads."""

    def __init__(self) -> None:
        self._woken = threading.Event()

    def wait(self, seconds: float | None) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()
