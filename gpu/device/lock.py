"""The lock that threads hold to use a device."""

import threading


class DeviceLock:
    """A reentrant lock that is fair: a thread that releases it cannot take it back from one that waits."""

    def __init__(self) -> None:
        self._waiting, self._lock = threading.Lock(), threading.Lock()
        self._holder: int | None = None
        self._depth = 0

    @property
    def is_held(self) -> bool:
        """Whether the calling thread holds it."""
        return self._holder == threading.get_ident()

    def __enter__(self) -> None:
        if not self.is_held:
            with self._waiting:
                self._lock.acquire()
            self._holder = threading.get_ident()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
            self._lock.release()
