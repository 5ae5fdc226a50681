"""A kernel launch as data, which the GPU and the interpreter both run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpu.graph.ir import Window
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Operand

Constant = int | bool | str | None


# No launch has more split-K counters than this.
MOST_COUNTERS = 1024


@dataclass(frozen=True)
class Kernel:
    """All that decides a compilation. `function` is "module.name", relative to `gpu.kernels.jit`
    if it starts with a dot.

    A kernel's parameters are its pointers, then its sizes, then its constants. Heights, widths and
    batch sizes are sizes, so that one compilation serves every bucket. A kernel that `rereads` its input
    needs the L1 cache.
    """

    function: str
    pointers: tuple[tuple[str, str], ...]
    sizes: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    warps: int
    stages: int
    rereads: bool = False


@dataclass(frozen=True)
class Launch:
    """`workspace_bytes` and `counters` size the roles "workspace" and "arrivals". The counters are int32,
    zero before and after each launch."""

    algorithm: str
    kernel: Kernel
    grid: tuple[int, ...]
    sizes: tuple[tuple[str, int], ...]
    workspace_bytes: int = 0
    counters: int = 0

    @property
    def prefetches(self) -> bool:
        return "ahead_bytes" in self.kernel.sizes

    def prefetching(self, nbytes: int) -> "Launch":
        """It will ask the L2 for that much of the role "ahead", the weights of later steps."""
        return replace(self, sizes=tuple((dict(self.sizes) | {"ahead_bytes": nbytes}).items()))


@dataclass(frozen=True)
class Chip:
    """What a kernel's tiles are sized by."""

    arch: int
    multiprocessors: int
    shared_bytes: int


def describe(
    algorithm: str,
    function: str,
    grid: tuple[int, ...],
    operands: Mapping[str, Operand],
    sizes: Mapping[str, int],
    constants: Mapping[str, Constant],
    warps: int = 4,
    stages: int = 1,
    prefetches: bool = False,
    rereads: bool = False,
) -> Launch:
    """Pointers are named by their role. A parameter that is given nowhere is None in the kernel."""
    if prefetches:
        operands, sizes = {**operands, "ahead": Operand((0,), "int32")}, {**sizes, "ahead_bytes": 0}
    pointers = tuple((role, operand.dtype) for role, operand in operands.items())
    kernel = Kernel(function, pointers, tuple(sizes), tuple(constants.items()), warps, stages, rereads)
    scratch, arrivals = operands.get("workspace"), operands.get("arrivals")
    needs = (scratch.nbytes if scratch else 0, arrivals.size if arrivals else 0)
    return Launch(algorithm, kernel, grid, tuple(sizes.items()), *needs)


def arithmetic(problem: ConvProblem) -> dict[str, Constant]:
    """MATH is Triton's `input_precision`, which matters for float32 alone."""
    return {
        "ACTIVATION": problem.activation,
        "MATH": "tf32" if problem.precision is Precision.TF32 else "ieee",
    }


def window_constants(window: Window) -> dict[str, int]:
    pairs = {
        "TAPS": window.size,
        "STRIDE": window.stride,
        "PAD": window.pad_before,
        "DILATION": window.dilation,
    }
    return {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def block_for(length: int, smallest: int, largest: int) -> int:
    """The power of two that covers `length`, within bounds."""
    return max(smallest, min(largest, 1 << (length - 1).bit_length()))
