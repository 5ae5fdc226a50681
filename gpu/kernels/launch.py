"""A kernel launch as data, which the GPU and the interpreter both run."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpu.graph.ir import Window
from gpu.kernels.problems import Operand

Constant = int | bool | str | None


@dataclass(frozen=True)
class Kernel:
    """All that decides a compilation. `function` is "module.name" inside `gpu.kernels.jit`.

    A kernel's parameters are its pointers, then its sizes, then its constants. Heights, widths and
    batch sizes are sizes, so that one compilation serves every bucket.
    """

    function: str
    pointers: tuple[tuple[str, str], ...]
    sizes: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class Launch:
    algorithm: str
    kernel: Kernel
    grid: tuple[int, ...]
    sizes: tuple[tuple[str, int], ...]


def describe(
    algorithm: str,
    function: str,
    grid: tuple[int, ...],
    operands: Mapping[str, Operand],
    sizes: Mapping[str, int],
    constants: Mapping[str, Constant],
    warps: int = 4,
    stages: int = 1,
) -> Launch:
    """Pointers are named by their role. A parameter that is given nowhere is None in the kernel."""
    pointers = tuple((role, operand.dtype) for role, operand in operands.items())
    kernel = Kernel(function, pointers, tuple(sizes), tuple(constants.items()), warps, stages)
    return Launch(algorithm, kernel, grid, tuple(sizes.items()))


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
