"""The verdict on timed rounds: which scheme, if any, and up to which bucket."""

import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import median

from gpu.plan.l2.policy import Cache, L2Policy, L2Scheme, L2Trial, SchemeResult

# A verdict looks at dozens of cases, and a gain in any one of them is enough. Hence the strictness.
_CONFIDENCE = 0.998
# With fewer, not even a gain in every round reaches that confidence.
MIN_FINAL_ROUNDS = 10
_SMALLEST_GAIN = 0.0025
_TOLERATED_LOSS = 0.02
# Where only the same model's other buckets gain. Another model's gain comes from alternating with this one,
# and unpinning would lose it for good.
_HARMLESS_LOSS = 0.01
_FINALISTS = 3


def interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """Bounds on the median, by the sign test, which assumes nothing of the noise. At most the extremes."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    dropped = max(0, sum(tail <= (1 - confidence) / 2 for tail in tails) - 1)
    return ordered[dropped], ordered[-1 - dropped]


def trial(model: str, batch: int, cache: Cache, off_us: Sequence[float], on_us: Sequence[float]) -> L2Trial:
    """Summarises timed rounds. Each round's two times are a pair, which cancels the GPU's drift."""
    gains = [1 - on / off for off, on in zip(off_us, on_us, strict=True)]
    gain, low, high = (round(value, 5) for value in (median(gains), *interval(gains, _CONFIDENCE)))
    off, on = round(median(off_us), 2), round(median(on_us), 2)
    return L2Trial(model, batch, cache, off, on, gain, low, high, len(gains))


def finalists(results: Sequence[SchemeResult], priorities: Mapping[str, int]) -> list[L2Scheme]:
    ranked = sorted(results, key=lambda result: _merit(result, priorities), reverse=True)
    return [result.scheme for result in ranked[:_FINALISTS]]


def decide(results: tuple[SchemeResult, ...], priorities: Mapping[str, int]) -> L2Policy:
    """The policy of `auto`: pin if some bucket gains beyond noise, but not at the buckets that lose."""

    def gains(result: SchemeResult) -> list[L2Trial]:
        return [t for t in _while_pinned(result.trials) if _gains(t) and t.rounds >= MIN_FINAL_ROUNDS]

    finals = [result for result in results if result.final]
    best = max(finals, key=lambda result: (bool(gains(result)), _merit(result, priorities)))
    if not gains(best):
        detail = "pinning was no faster, beyond noise, at any batch size"
        if loss := worst_loss(best.trials):
            detail += f", and was {loss}"
        return L2Policy("auto", "no_gain", detail, best.scheme, best.trials, results=results)
    pinned = _while_pinned(best.trials)
    largest = {t.model: 0 for t in best.trials} | {t.model: t.batch for t in pinned}
    detail = f"pinning was {max(gains(best), key=lambda t: t.gain)}"
    if released := [t for t in best.trials if t not in pinned]:
        detail += f"; it is off where it loses, as it was {min(released, key=lambda t: t.gain)}"
    return L2Policy("auto", "measured_gain", detail, best.scheme, best.trials, largest, results)


def worst_loss(trials: Sequence[L2Trial]) -> L2Trial | None:
    """The trial with the largest loss, among those over 2% that are beyond noise."""
    losses = (t for t in trials if t.gain < -_TOLERATED_LOSS and t.high < 0)
    return min(losses, key=lambda t: t.gain, default=None)


def _gains(case: L2Trial) -> bool:
    return case.low > 0 and case.gain >= _SMALLEST_GAIN


def _while_pinned(trials: Sequence[L2Trial]) -> list[L2Trial]:
    """Each model's trials up to its first bucket that loses, in rising order of batch."""
    kept: list[L2Trial] = []
    harmed, gaining = set(), {t.model for t in trials if _gains(t)}
    ordered = sorted(trials, key=lambda t: (t.model, t.batch))
    for (model, _), group in itertools.groupby(ordered, lambda t: (t.model, t.batch)):
        cases = list(group)
        is_repaid = any(map(_gains, cases)) or bool(gaining - {model})
        if min(t.gain for t in cases) < -(_TOLERATED_LOSS if is_repaid else _HARMLESS_LOSS):
            harmed.add(model)
        if model not in harmed:
            kept += cases
    return kept


def _merit(result: SchemeResult, priorities: Mapping[str, int]) -> tuple[float, ...]:
    """A sort key: the certain gains and losses at each priority from the highest, and then the medians."""
    pinned = _while_pinned(result.trials)
    sure = (
        sum(max(0, t.low) + min(0, t.high) for t in pinned if priorities[t.model] == level)
        for level in sorted(set(priorities.values()), reverse=True)
    )
    return (*sure, sum(t.gain for t in pinned or result.trials))
