"""How many processes a server has, and where each one's part of the shared memory lies.

    | counters | pool 0 | pool 1 | ... | overflow 0 | overflow 1 | ... |
               '----- page-locked -----'

Pages take memory only once they are touched or locked.
"""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from service.config.settings import Settings

MAX_MODELS = 1024
# The size of the counters for one model in one process.
COUNTER_ROW_BYTES = 1024
_MAX_WORKERS_PER_ENGINE = 14
_MIB = 1 << 20
# How long an engine that has answered, and a worker that waits for the only request, poll before they sleep.
# A core that has slept wakes slowly and with cold caches, which costs a lone request more than the GPU does.
_SPIN_SECONDS, _MIN_CORES_TO_SPIN = 0.002, 8


@dataclass(frozen=True)
class ServerLayout:
    """The numbers of workers and engines, and the sizes and offsets of their shared memory. A worker's
    overflow has room for `heap_bytes` of inputs and `output_bytes` of outputs. `gpus` has each engine's
    GPU, if any is going to be used."""

    workers: int
    engines: int
    pool_bytes: int
    heap_bytes: int
    output_bytes: int
    spin_seconds: float = 0
    gpus: tuple[int, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> "ServerLayout":
        """The layout for these settings on this machine."""
        engines, cores = len(settings.devices), usable_cores()
        has_gpu = settings.devices[0] != "cpu" and any(Path("/dev", n).exists() for n in ("nvidiactl", "dxg"))
        workers = settings.workers or default_workers(cores, engines, has_gpu)
        # As JSON, an element can take a quarter of the bytes that it takes in memory.
        heap_mib = max(256, math.ceil(4 * settings.max_body_size / _MIB))
        spin_seconds = _SPIN_SECONDS if has_gpu and cores >= _MIN_CORES_TO_SPIN else 0
        pool_mib, output_mib = max(64, 256 // workers), math.ceil(settings.max_output_size / _MIB)
        sizes = pool_mib * _MIB, heap_mib * _MIB, output_mib * _MIB
        return cls(workers, engines, *sizes, spin_seconds, settings.gpu_indices if has_gpu else ())

    @property
    def overflow_bytes(self) -> int:
        return self.heap_bytes + self.output_bytes

    @property
    def counter_bytes(self) -> int:
        """The size of the counters. One slot beyond the models' holds the heartbeats."""
        return math.ceil((MAX_MODELS + 1) * (self.workers + self.engines) * COUNTER_ROW_BYTES / _MIB) * _MIB

    @property
    def pinned(self) -> slice:
        """The part that engines page-lock: all workers' pools."""
        return slice(self.pool_offset(0), self.pool_offset(self.workers))

    @property
    def total_bytes(self) -> int:
        return self.overflow_offset(self.workers)

    def pool_offset(self, worker: int) -> int:
        return self.counter_bytes + worker * self.pool_bytes

    def overflow_offset(self, worker: int) -> int:
        return self.pool_offset(self.workers) + worker * self.overflow_bytes


def default_workers(cores: int, engines: int, has_gpu: bool) -> int:
    """The number of workers if --workers is not given. With no GPU, most cores are left to the models."""
    return max(1, min(cores * (7 if has_gpu else 2) // 8, _MAX_WORKERS_PER_ENGINE * engines))


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores allowed by the affinity mask, and by the CPU quotas of this cgroup and its parents."""
    limits, mount = [len(os.sched_getaffinity(0))], root / "sys/fs/cgroup"
    files = [(mount / "cpu/cpu.cfs_quota_us", mount / "cpu/cpu.cfs_period_us")]
    with suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files += [(mount / folder / "cpu.max",) for folder in (own, *own.parents)]  # type: ignore[misc]
    for paths in files:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)
