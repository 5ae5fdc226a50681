"""Ways to divide the set-aside among models. None marks more than it holds, or lines would evict each other.

A set-aside holds for the whole context and takes its bytes from every other load and store, so a large one
can halve the speed of large batches. None is larger than what it is to hold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpu.plan.l2 import L2Facts, L2Window, Run, Scheme, Share
from gpu.plan.memory import align


@dataclass(frozen=True)
class Tenant:
    """`runs` are its weight arena, the most valuable first. `activation_bytes` has each bucket's need."""

    name: str
    runs: tuple[Run, ...]
    activation_bytes: tuple[int, ...]
    priority: int = 0

    @property
    def weight_bytes(self) -> int:
        return sum(run.nbytes for run in self.runs)


def forced(facts: L2Facts, tenants: Sequence[Tenant], budget_bytes: int | None, step_bytes: int) -> Scheme:
    """What `on` does. The driver grants multiples of `step_bytes`, and more than its maximum is an error.

    If not all weights fit, those of the models that claim priority may.
    """
    claimed = sum(tenant.weight_bytes for tenant in tenants if tenant.priority > 0)
    wishes = (sum(tenant.weight_bytes for tenant in tenants), claimed)
    wanted = next((n for n in wishes if 0 < n <= facts.max_set_aside_bytes), facts.default_set_aside_bytes)
    if budget_bytes is not None:
        wanted = min(budget_bytes, facts.max_set_aside_bytes)
    return Scheme("weights", wanted, _by_worth(tenants, align(wanted, step_bytes)))


def candidates(
    facts: L2Facts, tenants: Sequence[Tenant], budget_bytes: int | None, step_bytes: int
) -> list[Scheme]:
    """What `auto` measures: each size that the driver grants, up to the first that holds everything."""
    most, default = facts.max_set_aside_bytes, facts.default_set_aside_bytes
    hot_bytes = max(min(tenant.activation_bytes) for tenant in tenants)
    useful = align(sum(tenant.weight_bytes for tenant in tenants) + hot_bytes, step_bytes)
    sizes = list(range(step_bytes, min(most, useful) + 1, step_bytes))
    # The kinds that seldom win are tried at fewer sizes, to keep the search short.
    few = {min(sizes[-1], align(n, step_bytes)) for n in (default, 2 * default, most)}
    if budget_bytes is not None:
        sizes = list(few := {align(min(budget_bytes, most), step_bytes)})
    schemes = [Scheme("weights", size, _by_worth(tenants, size)) for size in sizes]
    for size in (size for size in sizes if size > hot_bytes and size >= min(few)):
        shares = (replace(s, activation_bytes=hot_bytes) for s in _by_worth(tenants, size - hot_bytes))
        schemes.append(Scheme("both", size, tuple(shares)))
    for size in sorted(few):
        shares = (Share(t.name, activation_bytes=min(size, max(t.activation_bytes))) for t in tenants)
        needed = min(size, max(align(n, step_bytes) for t in tenants for n in (1, *t.activation_bytes)))
        schemes.append(Scheme("activations", size if budget_bytes else needed, tuple(shares)))
        schemes += _by_ratio(facts, tenants, size)
    for tenant in _foremost(tenants) if tenants[1:] else ():
        size = next((size for size in sizes if size >= tenant.weight_bytes), min(few))
        schemes.append(Scheme("one_model", size, _by_worth([tenant], size)))
    distinct: dict[tuple[Share, ...], Scheme] = {}
    for scheme in schemes:
        distinct.setdefault(tuple(s for s in scheme.shares if s != Share(s.model)), scheme)
    return list(distinct.values())


def _by_worth(tenants: Sequence[Tenant], room_bytes: int) -> tuple[Share, ...]:
    """By priority, and then by worth. Each model's runs fall in worth, so its share starts its arena."""
    taken = dict.fromkeys((tenant.name for tenant in tenants), 0)
    claims = [(tenant, run) for tenant in tenants for run in tenant.runs]
    for tenant, run in sorted(claims, key=lambda claim: (-claim[0].priority, -claim[1].worth)):
        taken[tenant.name] += min(run.nbytes, room_bytes - sum(taken.values()))
    return tuple(Share(name, L2Window(nbytes, 1.0 if nbytes else 0.0)) for name, nbytes in taken.items())


def _by_ratio(facts: L2Facts, tenants: Sequence[Tenant], room_bytes: int) -> Iterator[Scheme]:
    """A random part of all the weights, where they do not fit."""
    sizes = {tenant.name: min(tenant.weight_bytes, facts.max_window_bytes) for tenant in _foremost(tenants)}
    # Rounded down to a value that the driver's float32 holds exactly.
    if (ratio := (room_bytes << 16) // max(1, sum(sizes.values())) / (1 << 16)) < 1:
        yield Scheme("ratio", room_bytes, tuple(Share(name, L2Window(n, ratio)) for name, n in sizes.items()))


def _foremost(tenants: Sequence[Tenant]) -> list[Tenant]:
    highest = max(tenant.priority for tenant in tenants)
    return [tenant for tenant in tenants if tenant.priority == highest]
