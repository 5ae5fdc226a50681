"""Device time, by CUDA events."""

import itertools
from typing import Any

from gpu.runtime.device import Call
from gpu.runtime.driver import check, cu, release

_WARM_UP_CALLS = 3


def time_calls(stream: Any, call: Call, repeats: int, before: Call | None = None) -> list[float]:
    """Microseconds for each of `repeats` calls. `before` runs ahead of each, untimed.

    All are queued before any is waited for, so that the host's time to launch stays out of the result.
    """
    events = [[check(cu.cuEventCreate(0)) for _ in range(2)] for _ in range(_WARM_UP_CALLS + repeats)]
    try:
        for start, end in events:
            if before:
                before()
            check(cu.cuEventRecord(start, stream))
            call()
            check(cu.cuEventRecord(end, stream))
        check(cu.cuStreamSynchronize(stream))
        return [1000 * check(cu.cuEventElapsedTime(start, end)) for start, end in events[_WARM_UP_CALLS:]]
    finally:
        for event in itertools.chain(*events):
            release(cu.cuEventDestroy(event))
