"""A batch in flight: launching it so that one caller's fault stays its own, and counting it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpu.errors import InputError
from gpu.runtime.executor import PendingBatch
from gpu.runtime.loaded_program import BatchItem
from service.engine.batcher import RequestSlice
from service.engine.runners import Runner
from service.engine.streams import BatchTraits
from service.ipc import counters
from service.ipc.counters import CounterRow
from service.ipc.view import ModelKey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScheduledModel:
    """A model on a scheduler, with its runner and its counters."""

    key: ModelKey
    runner: Runner
    counts: CounterRow


@dataclass(frozen=True, eq=False)
class InFlightBatch:
    """A batch that is launched and not yet answered. `errors` has an entry for each slice."""

    model: ScheduledModel
    parts: Sequence[RequestSlice]
    batch: Sequence[BatchItem]
    errors: Sequence[Exception | None]
    pending_batch: PendingBatch | None
    started: float
    stream: int
    traits: BatchTraits

    def shares_request(self, other: "InFlightBatch") -> bool:
        """Whether the other has slices of a request that this one continues."""
        continued = {part.request.id for part in self.parts if part.start}
        return any(part.request.id in continued for part in other.parts) if continued else False


def try_launch(
    runner: Runner, batch: Sequence[BatchItem], stream: int, is_behind: bool, meanwhile: Callable[[], None]
) -> tuple[list[Exception | None], PendingBatch | None]:
    """Launches a batch, and returns each item's error and the batch to wait for.

    A host node may refuse one caller's values, such as an index. The other callers are not to blame, so each
    item then runs alone, in the bucket that they had together.
    """
    try:
        return [None] * len(batch), runner.launch(batch, stream, is_behind, meanwhile=meanwhile)
    except InputError as error:
        return [_run_alone(runner, batch, stream, item) for item in batch] if batch[1:] else [error], None


def _run_alone(runner: Runner, batch: Sequence[BatchItem], stream: int, item: BatchItem) -> InputError | None:
    """Runs one item of a batch to its end, and returns its error if it has one."""
    try:
        runner.launch(batch, stream, only=item).wait()
    except InputError as error:
        return error
    return None


def count_batch(launched: InFlightBatch, seconds: float, non_finite: int, on_gpu: bool) -> None:
    """Adds a finished batch to its model's counters."""
    counts = launched.model.counts
    counters.BATCH_SIZE.observe(counts, launched.traits.rows)
    counters.COMPUTE_SECONDS.observe(counts, seconds)
    counts[counters.CALLER_SECONDS] += seconds * len(launched.parts)
    counts[counters.REPLAYS] += on_gpu
    for part in (part for part in launched.parts if part.start == 0):
        counters.QUEUE_SECONDS.observe(counts, launched.started - part.arrived)
    before = int(counts[counters.NON_FINITE])
    counts[counters.NON_FINITE] = total = before + non_finite
    # Warn the first time, and then each time that the count has doubled.
    if total.bit_length() > before.bit_length():
        advice = "If it runs in fp16, try --precision tf32."
        key = launched.model.key
        log.warning("%s has answered finite inputs with NaN or infinity %d times. %s", key, total, advice)
