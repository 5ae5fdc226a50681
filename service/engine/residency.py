"""Holds the paged weights of the models that have work, and tells which models must wait for theirs."""

import math
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future

from gpu.errors import OutOfMemoryError
from gpu.runtime.paging import PagedWeights, PagingObserver, WeightPager
from service.engine.batcher import RequestSlice
from service.ipc import counters
from service.ipc.counters import CounterRow


class PageInError(Exception):
    """The GPU has no memory for a model's weights at present. Unlike a DeviceError, it ends no engine."""


class WeightHolds:
    """A scheduler's holds, one for each model. `weights_of` gives a model's weights, and `wake` is called
    when they have come.

    While the pager drains, a model runs only the requests that it had before, so that its hold ends. Its
    later requests gather into larger batches until its next turn.
    """

    def __init__(
        self, pager: WeightPager, weights_of: Callable[[int], PagedWeights | None], wake: Callable[[], None]
    ) -> None:
        self._pager, self._weights_of, self._wake = pager, weights_of, wake
        self._holds: dict[int, tuple[PagedWeights, Future[None]]] = {}

    def update(self, waiting: Iterable[RequestSlice], running: Collection[int]) -> set[int]:
        """Takes and ends holds, given the first of each queue and the models with a batch in flight. Returns
        the models that may not launch."""
        oldest: dict[int, float] = {}
        for part in waiting:
            oldest[part.request.model] = min(part.arrived, oldest.get(part.request.model, math.inf))
        until = self._pager.draining_since or math.inf
        admitted = {model for model, arrived in oldest.items() if arrived <= until}
        for model, (weights, granted) in list(self._holds.items()):
            if granted.done() and model not in admitted and model not in running:
                del self._holds[model]
                if not granted.cancelled() and not granted.exception():
                    self._pager.release(weights)
        for model in sorted(oldest.keys() - self._holds.keys(), key=oldest.__getitem__):
            if wanted := self._weights_of(model):
                self._holds[model] = wanted, (granted := self._pager.hold(wanted))
                if not granted.done() or model not in admitted:
                    granted.add_done_callback(lambda _: self._wake())
        holds = self._holds.items()
        return {model for model, (_, granted) in holds if model not in admitted or not granted.done()}

    def require(self, model: int) -> None:
        """Raises the error of a page-in that failed. The model's next batch tries again."""
        if model in self._holds and (error := self._holds[model][1].exception()):
            del self._holds[model]
            if isinstance(error, OutOfMemoryError):
                raise PageInError(error) from error
            raise error


def counting(counts: CounterRow) -> PagingObserver:
    """An observer that keeps a model's counters. Two versions share those during a reload, so each adds."""
    was_resident = False

    def observe(is_resident: bool, seconds: float | None) -> None:
        nonlocal was_resident
        counts[counters.RESIDENT] += is_resident - was_resident
        was_resident = is_resident
        if seconds is not None:
            counters.PAGE_IN_SECONDS.observe(counts, seconds)

    return observe
