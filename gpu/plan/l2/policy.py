"""The L2 policy as data: what a device offers, ways to pin, what was measured of them, and the decision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

L2Mode = Literal["auto", "on", "off"]
L2Reason = Literal[
    "forced", "measured_gain", "no_gain", "shared_gpu", "disabled", "no_gpu", "not_hopper", "mig", "mps",
    "not_granted",
]  # fmt: skip
SchemeKind = Literal["weights", "one_model", "ratio", "activations", "both"]
Cache = Literal["warm", "swept"]
CACHES: tuple[Cache, ...] = ("warm", "swept")


@dataclass(frozen=True)
class L2Facts:
    """What the driver reports of a GPU's L2 cache and its persistence."""

    capability: tuple[int, int]
    cache_bytes: int
    max_set_aside_bytes: int
    default_set_aside_bytes: int
    max_window_bytes: int
    mig: bool = False
    mps: bool = False
    has_virtual_memory: bool = True


class WeightRange(NamedTuple):
    """Adjacent weights, and what each of their bytes is worth in the L2."""

    nbytes: int
    worth: float


@dataclass(frozen=True)
class L2Window:
    """An access-policy window: the first `nbytes` of an arena, of which `ratio` (CUDA's hitRatio) persist."""

    nbytes: int = 0
    ratio: float = 0.0


@dataclass(frozen=True)
class L2Share:
    """One model's part of the set-aside. A kernel has only one window: it is on the activations if some are
    pinned, and the weights then persist through priming alone."""

    model: str
    weights: L2Window = L2Window()
    activation_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return round(self.weights.nbytes * self.weights.ratio)


@dataclass(frozen=True)
class L2Scheme:
    """One way to use the set-aside."""

    kind: SchemeKind
    set_aside_bytes: int
    shares: tuple[L2Share, ...]

    def share(self, model: str) -> L2Share:
        return next((share for share in self.shares if share.model == model), L2Share(model))


@dataclass(frozen=True)
class L2Trial:
    """One program's median times with and without pinning, over interleaved rounds.

    `gain` is the share of the time that pinning saves, and is negative for a loss. It lies between `low`
    and `high`, unless the rounds are too few to tell.
    """

    model: str
    batch: int
    cache: Cache
    off_us: float
    on_us: float
    gain: float
    low: float
    high: float
    rounds: int

    def __str__(self) -> str:
        change = f"{abs(self.gain):.1%} {'faster' if self.gain > 0 else 'slower'}"
        return f"{change} for {self.model} at batch {self.batch} with a {self.cache} cache"


@dataclass(frozen=True)
class SchemeResult:
    """A scheme's trials. The `final` ones are measured anew, to be free of the search's selection bias."""

    scheme: L2Scheme
    trials: tuple[L2Trial, ...]
    final: bool


@dataclass(frozen=True)
class L2Policy:
    """A device's decision on pinning, and the measurements behind it.

    `scheme` is the one in force, or the best of those that were turned down, and `trials` are its own.
    It applies up to each model's `largest_batches`; larger ones run unpinned. `set_aside_bytes` and the
    `windows` are read back from the driver, whose default stands while nothing is pinned. It is `outdated`
    if a frozen store has only trials of other kernels.
    """

    mode: L2Mode
    reason: L2Reason
    detail: str
    scheme: L2Scheme | None = None
    trials: tuple[L2Trial, ...] = ()
    largest_batches: Mapping[str, int] = field(default_factory=dict)
    results: tuple[SchemeResult, ...] = ()
    set_aside_bytes: int = 0
    windows: Mapping[str, L2Window] = field(default_factory=dict)
    max_set_aside_bytes: int = 0
    cache_bytes: int = 0
    outdated: bool = False

    @property
    def active(self) -> bool:
        return self.reason in ("forced", "measured_gain")

    @property
    def requested_bytes(self) -> int:
        return self.scheme.set_aside_bytes if self.scheme else 0

    def share(self, model: str) -> L2Share:
        return self.scheme.share(model) if self.scheme and self.active else L2Share(model)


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
    if not facts.has_virtual_memory:
        return "not_granted", "without virtual memory calls, the activations have no fixed address"
    return None


def policy_without_gpu(mode: L2Mode) -> L2Policy:
    return L2Policy(mode, *(obstacle(mode, None) or ("no_gpu", "")))
