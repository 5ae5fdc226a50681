"""Device time, by CUDA events."""

import itertools
from typing import Any

from gpu.device.cuda.driver import check, cu, release
from gpu.device.streams import Call


def time_calls(
    stream: Any, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3
) -> list[float]:
    """Microseconds for each of `repeats` calls. `before` runs ahead of each, untimed.

    All are queued before any is waited for, so that the host's time to launch stays out of the result.
    """
    events = [[check(cu.cuEventCreate(0)) for _ in range(2)] for _ in range(warm_ups + repeats)]
    try:
        for start, end in events:
            if before:
                before()
            check(cu.cuEventRecord(start, stream))
            call()
            check(cu.cuEventRecord(end, stream))
        check(cu.cuStreamSynchronize(stream))
        return [1000 * check(cu.cuEventElapsedTime(start, end)) for start, end in events[warm_ups:]]
    finally:
        for event in itertools.chain(*events):
            release(cu.cuEventDestroy(event))
