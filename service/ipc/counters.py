"""Counters and heartbeats in shared memory. Each process writes only its own rows, so none takes a lock. A
scrape adds the rows up, and what a process counted outlives it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast, get_args

import numpy as np

from gpu.graph.tensors import Array
from service.ipc.layout import COUNTER_ROW_BYTES, MAX_MODELS, ServerLayout
from service.ipc.memory import SharedMemory
from service.protocol.errors import Outcome

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CELLS = COUNTER_ROW_BYTES // 8
_ACTIVITY = slice(8, 20)
# One process's counters for one model, as float64 cells.
CounterRow: TypeAlias = "memoryview[float]"


class SharedHistogram(NamedTuple):
    """A histogram's place in a counter row. Its cells are the sum, a count for each bound, and a count for
    larger values."""

    start: int
    bounds: Sequence[float]

    @property
    def end(self) -> int:
        return self.start + len(self.bounds) + 2

    def observe(self, row: CounterRow, value: float) -> None:
        row[self.start] += value
        row[self.start + 1 + bisect_left(self.bounds, value)] += 1

    def total(self, totals: Array) -> float:
        return float(totals[self.start])

    def count(self, totals: Array) -> int:
        return int(totals[self.start + 1 : self.end].sum())

    def buckets(self, totals: Array) -> list[tuple[str, float]]:
        """Prometheus's cumulative buckets: each bound, and how many values were at most that."""
        names = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        return list(zip(names, totals[self.start + 1 : self.end].cumsum().tolist(), strict=True))


# The cells of a row. WAITING is the queue's depth. CALLER_SECONDS counts a batch's time once for each of its
# callers. RESIDENT is above 0 while paged weights are on the device.
(
    WAITING, LAST_REQUEST_TIME, FAILED_SECONDS, CALLER_SECONDS, REPLAYS, NON_FINITE, GPU_IMAGES,
    CPU_IMAGES, RESIDENT, _FIRST_OUTCOME,
) = range(10)  # fmt: skip
OUTCOMES: dict[Outcome, int] = {name: cell for cell, name in enumerate(get_args(Outcome), _FIRST_OUTCOME)}
REQUEST_SECONDS = SharedHistogram(max(OUTCOMES.values()) + 1, SECONDS)
QUEUE_SECONDS = SharedHistogram(REQUEST_SECONDS.end, SECONDS)
COMPUTE_SECONDS = SharedHistogram(QUEUE_SECONDS.end, SECONDS)
BATCH_SIZE = SharedHistogram(COMPUTE_SECONDS.end, _ROWS)
PAGE_IN_SECONDS = SharedHistogram(BATCH_SIZE.end, SECONDS)


class SharedCounters:
    """The table of counters, with a row for each model's slot and each process. The workers are numbered
    first, then the engines."""

    def __init__(self, memory: SharedMemory, layout: ServerLayout) -> None:
        self._workers, self._processes = layout.workers, layout.workers + layout.engines
        cells = memory.bytes[: (MAX_MODELS + 1) * self._processes * COUNTER_ROW_BYTES].view(np.float64)
        self._cells, self._table = cast(CounterRow, cells.data), cells.reshape(-1, self._processes, _CELLS)

    def row(self, slot: int, process: int) -> CounterRow:
        start = (slot * self._processes + process) * _CELLS
        return self._cells[start : start + _CELLS]

    def heartbeats(self, process: int) -> CounterRow:
        """A process's heartbeat cells, one for each thread. A thread keeps writing the time while it has
        work, and leaves 0 while it is idle."""
        return self.row(MAX_MODELS, process)[:4]

    def closed_connections(self, worker: int) -> CounterRow:
        """The one cell that counts a worker's closed connections."""
        return self.row(MAX_MODELS, worker)[4:5]

    def activity(self, process: int) -> CounterRow:
        """The cells in which an engine's threads record what they run. They outlive its process."""
        return self.row(MAX_MODELS, process)[_ACTIVITY]

    def waiting(self, slot: int) -> int:
        """A model's queue depth, over all workers."""
        start = slot * self._processes * _CELLS + WAITING
        return int(sum(self._cells[start : start + self._workers * _CELLS : _CELLS]))

    def totals(self, slot: int) -> Array:
        """A model's row, added up over all processes."""
        totals: Array = self._table[slot].sum(0)
        totals[LAST_REQUEST_TIME] = self._table[slot, :, LAST_REQUEST_TIME].max()
        return totals

    def of_engine(self, slot: int, engine: int) -> Array:
        """One engine's row for a model."""
        row: Array = self._table[slot, self._workers + engine].copy()
        return row

    def clear(self, slot: int) -> None:
        self._table[slot] = 0

    def reset_process(self, process: int) -> None:
        """Clears the heartbeats, the queue depths and the residency of a process that has ended."""
        self._table[MAX_MODELS, process, : _ACTIVITY.start] = 0
        self._table[:MAX_MODELS, process, [WAITING, RESIDENT]] = 0
