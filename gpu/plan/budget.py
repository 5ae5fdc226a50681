"""The memory budget: what models take of a device, beyond the CUDA context and the libraries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu.kernels.launch import MAX_BRANCHES, MAX_COUNTERS
from gpu.plan.memory import align

# The driver maps memory in pages of this size. Blocks of up to half a page share theirs.
PAGE_BYTES = 2 << 20
# The split-K counters of every branch, which lie before the activations.
COUNTER_BYTES = 4 * MAX_COUNTERS * MAX_BRANCHES
# The driver's own share, fitted to NVML on an H100: its first blocks for code and graphs, and the steps
# that those hold; each step beyond them; and what cuDNN adds once any step uses it.
_FIRST_BLOCKS_BYTES = 3 << 20
_FIRST_STEPS = 400
_STEP_BYTES = 20 << 10
_CUDNN_BYTES = 4 << 20


@dataclass(frozen=True)
class MemoryRequirement:
    """The device memory that a model, or a later shape, needs. `steps` counts those of all its graphs.

    The arenas are those of one execution `context`. Weights that are paged need not all be resident at once.
    """

    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
    steps: int = 0
    uses_cudnn: bool = False
    inbound_bytes: int = 0
    outbound_bytes: int = 0
    context: int = 0
    is_paged: bool = False


class ArenaSizes(NamedTuple):
    """The sizes of one execution context's arenas."""

    activation_bytes: int
    workspace_bytes: int
    inbound_bytes: int
    outbound_bytes: int

    @property
    def mapped_bytes(self) -> int:
        activations, workspace, *staging = self
        return sum(map(whole_pages, (COUNTER_BYTES + activations, max(1, workspace), *staging)))


@dataclass(frozen=True)
class Footprint:
    """The memory of all the models on a device. `total_bytes` also has what rounds the parts up to pages.

    The arenas are the first stream's, and `other_streams_bytes` has those of the rest. `paged_bytes` of the
    weights wait on the host, and up to `resident_bytes` of those are on the device at a time.
    """

    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
    graph_bytes: int = 0
    total_bytes: int = 0
    limit_bytes: int | None = None
    inbound_bytes: int = 0
    outbound_bytes: int = 0
    streams: int = 1
    other_streams_bytes: int = 0
    paged_bytes: int = 0
    resident_bytes: int = 0

    @property
    def device_weight_bytes(self) -> int:
        """The most that weights take on the device at a time."""
        return self.resident_bytes or self.weight_bytes

    @property
    def fits(self) -> bool:
        return self.limit_bytes is None or self.total_bytes <= self.limit_bytes


@dataclass(frozen=True)
class Concessions:
    """What a model gave up to fit the limit: kernels that need more workspace than this, and buckets."""

    workspace_bytes: int | None = None
    buckets: tuple[int, ...] = ()


def whole_pages(nbytes: int) -> int:
    return align(nbytes, PAGE_BYTES)


def arena_sizes(requirements: Iterable[MemoryRequirement], context: int) -> ArenaSizes:
    """Each arena of a context is as large as the largest need."""
    own = [each for each in requirements if each.context == context]
    return ArenaSizes(*(max((getattr(each, name) for each in own), default=0) for name in ArenaSizes._fields))


def footprint(requirements: Sequence[MemoryRequirement], limit_bytes: int | None = None) -> Footprint:
    """Totals some requirements. Paged weights get what the limit leaves, and at least room for one model."""
    streams = 1 + max((each.context for each in requirements), default=0)
    first, *others = (arena_sizes(requirements, context) for context in range(streams))
    others_bytes = sum(sizes.mapped_bytes for sizes in others)
    graph_bytes = _drivers_share(requirements) if requirements else 0
    fixed = _allocated(each.weight_bytes for each in requirements if not each.is_paged)
    fixed += first.mapped_bytes + others_bytes + graph_bytes
    paged = [whole_pages(max(1, each.weight_bytes)) for each in requirements if each.is_paged]
    resident = sum(paged) if limit_bytes is None else max([min(sum(paged), limit_bytes - fixed), 0, *paged])
    return Footprint(
        weight_bytes=sum(each.weight_bytes for each in requirements),
        graph_bytes=graph_bytes,
        total_bytes=fixed + resident,
        limit_bytes=limit_bytes,
        streams=streams,
        other_streams_bytes=others_bytes,
        paged_bytes=sum(paged),
        resident_bytes=resident,
        **first._asdict(),
    )


def workspace_room(memory: Footprint) -> int:
    """The largest workspace that the limit leaves each stream. Less than a page would save nothing."""
    spare = ((memory.limit_bytes or 0) - memory.total_bytes) // memory.streams
    return max(1, (whole_pages(max(1, memory.workspace_bytes)) + spare) // PAGE_BYTES) * PAGE_BYTES


def mebibytes(nbytes: int) -> str:
    """A size as text, rounded up so that a limit of that size is enough."""
    return f"{-(-nbytes >> 20)} MiB"


def describe_concessions(given_up: Concessions) -> str:
    parts = []
    if given_up.workspace_bytes is not None:
        parts.append(f"kernels that need over {mebibytes(given_up.workspace_bytes)} of workspace")
    if given_up.buckets:
        parts.append(f"batch size{'s' * bool(given_up.buckets[1:])} {', '.join(map(str, given_up.buckets))}")
    return " and ".join(parts)


def _drivers_share(requirements: Sequence[MemoryRequirement]) -> int:
    further_steps = max(0, sum(each.steps for each in requirements) - _FIRST_STEPS)
    uses_cudnn = any(each.uses_cudnn for each in requirements)
    return _FIRST_BLOCKS_BYTES + further_steps * _STEP_BYTES + uses_cudnn * _CUDNN_BYTES


def _allocated(blocks: Iterable[int]) -> int:
    return whole_pages(sum(whole_pages(n) if 2 * n > PAGE_BYTES else n for n in blocks))
