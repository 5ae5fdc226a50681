"""Pieces that several kernels share.

The compiler sets a kernel's DEPENDENT where the GPU has programmatic dependent launch (Hopper and
later). Such a kernel starts while the one before it still runs, and until `await_inputs` it may touch
nothing but weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_Function = TypeVar("_Function", bound=Callable[..., object])

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
    " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


def jit(function: _Function) -> _Function:
    """`triton.jit`, keeping the function's type."""
    compiled: _Function = triton.jit(function)
    return compiled


@jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Returns once the kernel before this one has finished."""
    if DEPENDENT:
        gdc_wait()


@jit
def start_next(DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start, up to its `await_inputs`, once every program has called this."""
    if DEPENDENT:
        gdc_launch_dependents()


@jit
def prefetch(weights: tl.tensor, nbytes: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Prefetches this program's share of later steps' weights into the L2. `nbytes` is a multiple of 16."""
    if DEPENDENT:
        share = tl.cdiv(nbytes, 128 * tl.num_programs(0) * tl.num_programs(1)) * 128
        start = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * share
        arguments = [weights.to(tl.int64) + start, tl.minimum(share, nbytes - start)]
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", arguments, tl.int32, is_pure=False, pack=1)


@tl.core.builtin  # type: ignore[untyped-decorator]
def _round_to_tf32(_semantic: Any = None) -> tl.constexpr:
    """The PTX that rounds to TF32. Ties go to even from Hopper on, which takes one instruction for three."""
    mode = "rn" if int(_semantic.builder.options.arch.removeprefix("sm")) >= 90 else "rna"
    return tl.constexpr(f"cvt.{mode}.tf32.f32 $0, $1;")


@jit
def operand(values: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Rounds a product's operand to TF32. Tensor cores would truncate it, which biases every sum."""
    if MATH == "tf32" and COMPILED:
        values = tl.inline_asm_elementwise(_round_to_tf32(), "=r,r", [values], tl.float32, True, 1)
    return values


@jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """total + a · b, in total's type."""
    return tl.dot(a, b, total, input_precision=MATH, out_dtype=total.dtype)


@jit
def wait_for_product(total: tl.tensor) -> tl.tensor:
    """Finishes a product within its loop iteration. If one of several, or one of operands that were rounded
    in registers, is left running into the next, ptxas makes every tensor-core instruction of the kernel wait
    for the one before."""
    if COMPILED:
        REGISTERS: tl.constexpr = "=r,r" if total.dtype == tl.int32 else "=f,f"
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", REGISTERS, [total], total.dtype, False, 1)
    return total


@jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum that keeps NaN, as ONNX's does. `tl.maximum` drops it by default."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether all the other `programs` have stored their parts. The last puts the counter back to zero."""
    # One thread counts for the program, so all the others must have stored first.
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@jit
def locate(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image, row and column of a pixel, counted through the whole batch."""
    line = pixel // width
    image = line // height
    return image, line - image * height, pixel - line * width


@jit
def within(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """0 <= index < length, in one comparison."""
    return tl.cast(index, tl.uint32) < tl.cast(length, tl.uint32)
