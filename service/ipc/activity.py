"""What an engine is running, kept in shared memory so that it is known once the engine has ended.

A request that ends or stalls an engine can then fail alone, and not count against the engine.
"""

import time
from typing import NamedTuple

from service.ipc.counters import CounterRow

# The cells of one record: how many requests, the id of the first, and since when.
RECORD_CELLS = 3


class Activity(NamedTuple):
    """The requests that an engine was working on when it ended."""

    requests: int
    first_id: int
    has_stalled: bool


def record(cells: CounterRow, count: int, first_id: int) -> None:
    """Writes the record of one of an engine's threads."""
    cells[0], cells[1], cells[2] = count, first_id, time.monotonic()


def last_activity(records: CounterRow, stall_seconds: float) -> Activity | None:
    """Reads an engine's records. If one thread had stalled, the others do not count. None if all were
    idle."""
    # The watchdog counts in ticks, and may end a stall a little early.
    stalled_before = time.monotonic() - stall_seconds * 0.75
    triples = (records[start : start + RECORD_CELLS] for start in range(0, len(records), RECORD_CELLS))
    busy = [
        Activity(int(count), int(first), since < stalled_before) for count, first, since in triples if count
    ]
    if not (busy := [each for each in busy if each.has_stalled] or busy):
        return None
    return busy[0]._replace(requests=sum(each.requests for each in busy))
