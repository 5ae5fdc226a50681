"""The L2 policy: whether to pin weights, and how many.

A set-aside holds for the whole context and takes its bytes from every other load and store, so a
large one can halve the speed of large batches. It is therefore never larger than the weights, and is
left at the context's default when they would not fit anyway.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

L2Mode = Literal["auto", "on", "off"]
L2Reason = Literal[
    "forced", "measured_gain", "no_gain", "disabled", "no_gpu", "not_hopper", "mig", "mps", "not_granted"
]

_TOLERATED_LOSS = 0.02
_SMALLEST_GAIN = 0.01
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class L2Facts:
    capability: tuple[int, int]
    cache_bytes: int
    max_set_aside_bytes: int
    default_set_aside_bytes: int
    max_window_bytes: int
    mig: bool = False
    mps: bool = False


@dataclass(frozen=True)
class L2Window:
    """The first `nbytes` of a model's weights, of which `ratio` (CUDA's hitRatio) persist."""

    nbytes: int = 0
    ratio: float = 0.0


@dataclass(frozen=True)
class L2Trial:
    """One program's median time in each of several interleaved rounds, without and with pinning."""

    model: str
    batch: int
    cache: Literal["warm", "swept"]
    off_us: tuple[float, ...]
    on_us: tuple[float, ...]

    @property
    def gain(self) -> float:
        """The share of the time that pinning saves; negative for a loss."""
        return 1 - statistics.median(self.on_us) / statistics.median(self.off_us)

    @property
    def gains_beyond_noise(self) -> bool:
        saved = [off - on for off, on in zip(self.off_us, self.on_us, strict=True)]
        noise = _STANDARD_ERRORS * statistics.stdev(saved) / math.sqrt(len(saved))
        return self.gain > _SMALLEST_GAIN and statistics.fmean(saved) > noise

    def __str__(self) -> str:
        change = f"{abs(self.gain):.1%} {'faster' if self.gain > 0 else 'slower'}"
        return f"{change} for {self.model} at batch {self.batch} with a {self.cache} cache"


@dataclass(frozen=True)
class L2Policy:
    """`set_aside_bytes` is what the driver reports, which is its default while nothing is pinned."""

    mode: L2Mode
    reason: L2Reason
    detail: str
    requested_bytes: int = 0
    set_aside_bytes: int = 0
    max_set_aside_bytes: int = 0
    trials: tuple[L2Trial, ...] = ()

    @property
    def active(self) -> bool:
        return self.reason in ("forced", "measured_gain")


def obstacle(mode: L2Mode, facts: L2Facts | None) -> tuple[L2Reason, str] | None:
    """Why pinning is not even tried. `facts` is None on a CPU."""
    if mode == "off":
        return "disabled", "--l2-pinning is off"
    if facts is None:
        return "no_gpu", "the model runs on the CPU"
    if facts.capability[0] != 9:
        return "not_hopper", "compute capability is {}.{}, not 9.x".format(*facts.capability)
    if facts.mig:
        return "mig", "MIG disables the set-aside"
    if facts.mps:
        return "mps", "under MPS only the daemon can size the set-aside"
    return None


def policy_without_gpu(mode: L2Mode) -> L2Policy:
    return L2Policy(mode, *(obstacle(mode, None) or ("no_gpu", "")))


def request_bytes(facts: L2Facts, weight_bytes: int, budget_bytes: int | None) -> int:
    """Clamped, because asking the driver for more than its maximum is an error."""
    if budget_bytes is not None:
        return min(budget_bytes, facts.max_set_aside_bytes)
    return weight_bytes if weight_bytes <= facts.max_set_aside_bytes else facts.default_set_aside_bytes


def windows(facts: L2Facts, weight_bytes: Sequence[int], set_aside_bytes: int) -> list[L2Window]:
    """One for each model. Marking more than the set-aside holds would make the lines evict each other."""
    sizes = [min(nbytes, facts.max_window_bytes) for nbytes in weight_bytes]
    # Rounded down to a value that the driver's float32 holds exactly.
    ratio = min(1.0, (set_aside_bytes << 16) // max(1, sum(sizes)) / (1 << 16))
    return [L2Window(nbytes, ratio) if nbytes else L2Window() for nbytes in sizes]


def verdict(trials: Sequence[L2Trial]) -> tuple[L2Reason, str]:
    """Pin if some trial gains beyond noise and none loses more than 2%."""
    worst = min(trials, key=lambda trial: trial.gain)
    if worst.gain < -_TOLERATED_LOSS:
        return "no_gain", f"pinning was {worst}"
    if gains := [trial for trial in trials if trial.gains_beyond_noise]:
        return "measured_gain", f"pinning was {max(gains, key=lambda trial: trial.gain)}"
    return "no_gain", "pinning was no faster, beyond noise, at any batch size"
