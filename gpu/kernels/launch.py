"""A kernel launch as data, which the GPU and the interpreter both run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu.graph.formula import Formula
from gpu.graph.ir import Shape, Window, as_formula
from gpu.graph.tensors import VECTOR
from gpu.kernels.fusions import Chained, InputFormula
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Operand

Constant = int | bool | str | tuple[Any, ...] | None


# No launch has more split-K counters than this.
MAX_COUNTERS = 4096
# No more steps than this run side by side.
MAX_BRANCHES = 4
# CUDA's limit on the second axis of a grid.
MAX_GRID_ROWS = 65535


@dataclass(frozen=True)
class Kernel:
    """One compilation of a Triton function. `function` is "module.name", relative to `gpu.kernels.jit`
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
    """A kernel with its grid and its size arguments. Addresses are given when it is bound to a stream.

    `workspace_bytes` and `counters` size the roles "workspace" and "arrivals". The split-K counters are
    int32, and zero before and after each launch.
    """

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
        """The same launch, prefetching that much of the role "ahead" (later steps' weights) into the L2."""
        return self.with_sizes({"ahead_bytes": nbytes})

    def with_sizes(self, sizes: Mapping[str, int]) -> "Launch":
        return replace(self, sizes=tuple({**dict(self.sizes), **sizes}.items()))


@dataclass(frozen=True)
class Chip:
    """The properties of a GPU that size a kernel's tiles. `arch` is its compute capability, such as 90."""

    arch: int
    multiprocessors: int
    shared_bytes: int


H100 = Chip(arch=90, multiprocessors=132, shared_bytes=227 << 10)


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
    """Builds a launch. Pointers are named by role, and a parameter that is not given is None."""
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
    """Builds a convolution's launch, adding its operands, its activations and the weights to prefetch."""
    formula = as_formula(problem.activation, problem.residual)
    sizes = {**sizes, **numbers("numbers", formula), "ahead_bytes": 0}
    constants = {**constants, "STEPS": formula.steps} | (
        {"VECTORS": problem.vectors} if problem.vectors else {}
    )
    if chained := problem.fusion(Chained):
        formula = as_formula(chained.activation, False)
        sizes |= numbers("chained_numbers", formula)
        constants["CHAINED_STEPS"] = formula.steps
    if prologue := problem.fusion(InputFormula):
        sizes |= numbers("x_numbers", prologue.formula)
        constants["X_STEPS"] = prologue.formula.steps
    operands = {**problem.operands(), **(scratch or {}), "ahead": Operand((0,), "int32")}
    return describe(algorithm, function, grid, operands, sizes, constants, warps, stages, rereads)


def numbers(name: str, formula: Formula) -> dict[str, int]:
    """A formula's numbers as size arguments. Those are integers, so each is the bits of a float32."""
    if not formula.numbers:
        return {}
    with np.errstate(over="ignore"):
        return listed(name, np.array(formula.numbers, np.float32).view(np.int32).tolist())


def reciprocal(name: str, divisor: int) -> dict[str, int]:
    """A divisor as size arguments: n // divisor is the high half of 2n × the first, shifted by the second."""
    shift = (divisor - 1).bit_length()
    return listed(name, [ceil_div(1 << (31 + shift), divisor) - (1 << 32), shift])


def listed(name: str, values: Iterable[int]) -> dict[str, int]:
    return {f"{name}.{index}": value for index, value in enumerate(values)}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Groups a kernel's arguments into tuples: "x.0" and "x.1" become the items of x."""
    plain: dict[str, Any] = {}
    items: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        name, dot, rest = key.partition(".")
        if dot:
            items.setdefault(name, {})[rest] = value
        else:
            plain[name] = value
    return plain | {name: tuple(nested(inner).values()) for name, inner in items.items()}


def arithmetic(math: Math) -> dict[str, Constant]:
    """The constant MATH: Triton's `input_precision`, which matters for float32 operands alone."""
    return {"MATH": math.value if math.startswith("tf32") else "ieee"}


def widest_load(dtype: str) -> int:
    """The most elements that a channel count or a pitch is promised to be a multiple of."""
    return 2 * VECTOR if dtype == "int8" else VECTOR


def min_depth(math: Math) -> int:
    """The shallowest product that tensor cores take."""
    return 32 if math is Math.INT8 else 16


def window_constants(window: Window) -> dict[str, int]:
    pairs = {"TAPS": window.size, "STRIDE": window.stride, "DILATION": window.dilation}
    return {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}


def image_sizes(x: Shape, y: Shape, window: Window) -> dict[str, int]:
    """The size arguments of an image, with the padding, since SAME makes that depend on the image."""
    top, left = window.pad_before
    return {"height": x.h, "width": x.w, "out_height": y.h, "out_width": y.w, "pad_h": top, "pad_w": left}


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def block_for(length: int, smallest: int, largest: int) -> int:
    """The power of two that covers `length`, within bounds."""
    return max(smallest, min(largest, 1 << (length - 1).bit_length()))
