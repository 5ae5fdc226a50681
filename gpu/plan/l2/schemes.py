"""Schemes: ways to divide the set-aside among models.

No scheme pins more than its set-aside holds, or lines would evict each other. A set-aside applies to the
whole context and takes its bytes from every other access, and a large one can halve the speed of large
batches. So no set-aside is larger than what it is to hold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpu.plan.l2.policy import L2Facts, L2Scheme, L2Share, L2Window, WeightRange
from gpu.plan.memory import align


@dataclass(frozen=True)
class L2Demand:
    """What a model could pin: its weight `ranges`, the most valuable first, and each bucket's activations."""

    name: str
    ranges: tuple[WeightRange, ...]
    activation_bytes: tuple[int, ...]
    priority: int = 0

    @property
    def weight_bytes(self) -> int:
        return sum(part.nbytes for part in self.ranges)


def forced(
    facts: L2Facts, demands: Sequence[L2Demand], budget_bytes: int | None, step_bytes: int
) -> L2Scheme:
    """The scheme of `on`. The driver grants multiples of `step_bytes`, and more than its maximum is an error.

    If not all weights fit, those of the models that claim priority may.
    """
    claimed = sum(demand.weight_bytes for demand in demands if demand.priority > 0)
    wishes = (sum(demand.weight_bytes for demand in demands), claimed)
    wanted = next((n for n in wishes if 0 < n <= facts.max_set_aside_bytes), facts.default_set_aside_bytes)
    if budget_bytes is not None:
        wanted = min(budget_bytes, facts.max_set_aside_bytes)
    return L2Scheme("weights", wanted, _by_worth(demands, align(wanted, step_bytes)))


def candidates(
    facts: L2Facts, demands: Sequence[L2Demand], budget_bytes: int | None, step_bytes: int
) -> list[L2Scheme]:
    """The schemes that `auto` measures: each size that is granted, up to the first that holds all."""
    largest, default = facts.max_set_aside_bytes, facts.default_set_aside_bytes
    hot_bytes = max(min(demand.activation_bytes) for demand in demands)
    useful = align(sum(demand.weight_bytes for demand in demands) + hot_bytes, step_bytes)
    sizes = list(range(step_bytes, min(largest, useful) + 1, step_bytes))
    # The kinds that seldom win are tried at fewer sizes, to keep the search short.
    few = {min(sizes[-1], align(n, step_bytes)) for n in (default, 2 * default, largest)}
    if budget_bytes is not None:
        sizes = list(few := {align(min(budget_bytes, largest), step_bytes)})
    schemes = [L2Scheme("weights", size, _by_worth(demands, size)) for size in sizes]
    for size in (size for size in sizes if size > hot_bytes and size >= min(few)):
        shares = (replace(s, activation_bytes=hot_bytes) for s in _by_worth(demands, size - hot_bytes))
        schemes.append(L2Scheme("both", size, tuple(shares)))
    for size in sorted(few):
        shares = (L2Share(t.name, activation_bytes=min(size, max(t.activation_bytes))) for t in demands)
        needed = min(size, max(align(n, step_bytes) for t in demands for n in (1, *t.activation_bytes)))
        schemes.append(L2Scheme("activations", size if budget_bytes else needed, tuple(shares)))
        schemes += _by_ratio(facts, demands, size)
    for demand in _highest_priority(demands) if demands[1:] else ():
        size = next((size for size in sizes if size >= demand.weight_bytes), min(few))
        schemes.append(L2Scheme("one_model", size, _by_worth([demand], size)))
    distinct: dict[tuple[L2Share, ...], L2Scheme] = {}
    for scheme in schemes:
        distinct.setdefault(tuple(s for s in scheme.shares if s != L2Share(s.model)), scheme)
    return list(distinct.values())


def _by_worth(demands: Sequence[L2Demand], room_bytes: int) -> tuple[L2Share, ...]:
    """Shares out the room by priority and then by worth. A model's share is the start of its arena."""
    taken = dict.fromkeys((demand.name for demand in demands), 0)
    claims = [(demand, part) for demand in demands for part in demand.ranges]
    for demand, part in sorted(claims, key=lambda claim: (-claim[0].priority, -claim[1].worth)):
        taken[demand.name] += min(part.nbytes, room_bytes - sum(taken.values()))
    return tuple(L2Share(name, L2Window(nbytes, 1.0 if nbytes else 0.0)) for name, nbytes in taken.items())


def _by_ratio(facts: L2Facts, demands: Sequence[L2Demand], room_bytes: int) -> Iterator[L2Scheme]:
    """The scheme that pins a random part of all the weights through the hit ratio, if they do not fit."""
    sizes = {
        demand.name: min(demand.weight_bytes, facts.max_window_bytes) for demand in _highest_priority(demands)
    }
    # Rounded down to a value that the driver's float32 holds exactly.
    if (ratio := (room_bytes << 16) // max(1, sum(sizes.values())) / (1 << 16)) < 1:
        yield L2Scheme(
            "ratio", room_bytes, tuple(L2Share(name, L2Window(n, ratio)) for name, n in sizes.items())
        )


def _highest_priority(demands: Sequence[L2Demand]) -> list[L2Demand]:
    highest = max(demand.priority for demand in demands)
    return [demand for demand in demands if demand.priority == highest]
