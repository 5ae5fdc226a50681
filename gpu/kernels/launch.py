"""A kernel launch as data, which the GPU and the interpreter both run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu.graph.formula import Formula
from gpu.graph.ir import Shape, Window, as_formula
from gpu.kernels.problems import ConvProblem, Operand

Constant = int | bool | str | tuple[Any, ...] | None


# No launch has more arrival counters than this.
MOST_COUNTERS = 4096
# CUDA's limit on the second axis of a grid.
MOST_GRID_ROWS = 65535


@dataclass(frozen=True)
class Kernel:
    """All that decides a compilation. `function` is "module.name", relative to `gpu.kernels.jit`
    if it starts with a dot.

    A kernel's parameters are its pointers, then its sizes, then its constants. Heights, widths and
    batch sizes are sizes, so that one compilation serves every bucket. A kernel that `rereads` its input
    needs the L1 cache. Pointers are aligned to 16 bytes, but for the `unaligned` ones.
    """

    function: str
    pointers: tuple[tuple[str, str], ...]
    sizes: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    warps: int
    stages: int
    rereads: bool = False
    unaligned: tuple[str, ...] = ()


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
    rereads: bool = False,
    unaligned: tuple[str, ...] = (),
) -> Launch:
    """Pointers are named by their role. A parameter that is given nowhere is None in the kernel."""
    pointers = tuple((role, operand.dtype) for role, operand in operands.items())
    kernel = Kernel(
        function, pointers, tuple(sizes), tuple(constants.items()), warps, stages, rereads, unaligned
    )
    scratch, arrivals = operands.get("workspace"), operands.get("arrivals")
    needs = (scratch.nbytes if scratch else 0, arrivals.size if arrivals else 0)
    return Launch(algorithm, kernel, grid, tuple(sizes.items()), *needs)


def conv_launch(
    problem: ConvProblem,
    algorithm: str,
    function: str,
    grid: tuple[int, ...],
    sizes: Mapping[str, int],
    constants: Mapping[str, Constant],
    warps: int = 4,
    stages: int = 1,
    scratch: Mapping[str, Operand] | None = None,
    rereads: bool = False,
) -> Launch:
    """Adds the problem's operands, its activations as formulas, and the weights to prefetch."""
    formula = as_formula(problem.activation, problem.residual)
    sizes = {**sizes, **numbers("numbers", formula), "ahead_bytes": 0}
    constants = {**constants, "STEPS": formula.steps} | (
        {"VECTORS": problem.vectors} if problem.vectors else {}
    )
    if problem.chained:
        formula = as_formula(problem.chained.activation, False)
        sizes |= numbers("chained_numbers", formula)
        constants["CHAINED_STEPS"] = formula.steps
    operands = {**problem.operands(), **(scratch or {}), "ahead": Operand((0,), "int32")}
    return describe(algorithm, function, grid, operands, sizes, constants, warps, stages, rereads)


def numbers(name: str, formula: Formula) -> dict[str, int]:
    """Sizes are integers, so each goes as the bits of a float32."""
    if not formula.numbers:
        return {}
    with np.errstate(over="ignore"):
        return listed(name, np.array(formula.numbers, np.float32).view(np.int32).tolist())


def listed(name: str, values: Iterable[int]) -> dict[str, int]:
    return {f"{name}.{index}": value for index, value in enumerate(values)}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A kernel's parameters: "x.0" and "x.1" are the items of the tuple x."""
    plain: dict[str, Any] = {}
    items: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        name, dot, rest = key.partition(".")
        if dot:
            items.setdefault(name, {})[rest] = value
        else:
            plain[name] = value
    return plain | {name: tuple(nested(inner).values()) for name, inner in items.items()}


def arithmetic(math: str) -> dict[str, Constant]:
    """MATH is Triton's `input_precision`, which matters for float32 alone."""
    return {"MATH": math if math.startswith("tf32") else "ieee"}


def window_constants(window: Window) -> dict[str, int]:
    pairs = {"TAPS": window.size, "STRIDE": window.stride, "DILATION": window.dilation}
    return {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}


def image_sizes(x: Shape, y: Shape, window: Window) -> dict[str, int]:
    """The padding is among them, since SAME makes it depend on the image."""
    top, left = window.pad_before
    return {"height": x.h, "width": x.w, "out_height": y.h, "out_width": y.w, "pad_h": top, "pad_w": left}


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def block_for(length: int, smallest: int, largest: int) -> int:
    """The power of two that covers `length`, within bounds."""
    return max(smallest, min(largest, 1 << (length - 1).bit_length()))
