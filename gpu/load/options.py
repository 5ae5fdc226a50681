"""The settings that hold for all the models on a device."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpu.device.compiler import toolchain
from gpu.device.interface import Device
from gpu.plan.l2.policy import L2Mode
from gpu.plan.store.records import PlanStore
from gpu.providers.limits import Limits


@dataclass(frozen=True)
class Options:
    """A session's settings. `keep_inputs` is for benchmarks, which repeat a replay with nothing between.

    `host_limit` is for the page-locked memory of paged weights.
    """

    planner: Literal["heuristic", "tuned"] = "heuristic"
    workspace_limit: int = 1 << 30
    memory_limit: int | None = None
    deny: tuple[str, ...] = ()
    l2_mode: L2Mode = "auto"
    l2_budget: int | None = None
    store: Path | None = None
    frozen: bool = False
    tune_seconds: float = math.inf
    stall_seconds: float = 30
    replays: int = 1000
    check: bool = True
    profile: bool = False
    keep_inputs: bool = False
    host_limit: int | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.workspace_limit, self.deny)


def open_store(device: Device, options: Options) -> PlanStore | None:
    if options.store is None:
        return None
    gpu = f"{device.description}, {device.chip.multiprocessors} multiprocessors"
    return PlanStore(options.store, gpu, toolchain() | device.library_versions(), options.frozen)
