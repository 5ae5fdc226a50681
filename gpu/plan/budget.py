"""The memory budget: what models take of a device, beyond the CUDA context and the libraries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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
    """The device memory that a model, or a later shape, needs. `steps` counts those of all its graphs."""

    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
    steps: int = 0
    uses_cudnn: bool = False
    inbound_bytes: int = 0
    outbound_bytes: int = 0


@dataclass(frozen=True)
class Footprint:
    """The memory of all the models on a device. `total_bytes` also has what rounds the parts up to pages."""

    weight_bytes: int = 0
    activation_bytes: int = 0
    workspace_bytes: int = 0
    graph_bytes: int = 0
    total_bytes: int = 0
    limit_bytes: int | None = None
    inbound_bytes: int = 0
    outbound_bytes: int = 0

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


def footprint(requirements: Sequence[MemoryRequirement], limit_bytes: int | None = None) -> Footprint:
    """Totals some requirements. Weights add up, and each shared arena is as large as the largest need."""
    weights = [each.weight_bytes for each in requirements]
    activations = max((each.activation_bytes for each in requirements), default=0)
    workspace = max((each.workspace_bytes for each in requirements), default=0)
    graphs = _drivers_share(requirements) if requirements else 0
    inbound = max((each.inbound_bytes for each in requirements), default=0)
    outbound = max((each.outbound_bytes for each in requirements), default=0)
    shared = sum(map(whole_pages, (COUNTER_BYTES + activations, max(1, workspace), inbound, outbound)))
    total = _allocated(weights) + shared + graphs
    return Footprint(sum(weights), activations, workspace, graphs, total, limit_bytes, inbound, outbound)


def workspace_room(memory: Footprint) -> int:
    """The largest workspace that the limit leaves room for. Less than a page would save nothing."""
    rest = memory.total_bytes - whole_pages(max(1, memory.workspace_bytes))
    return max(1, ((memory.limit_bytes or 0) - rest) // PAGE_BYTES) * PAGE_BYTES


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
