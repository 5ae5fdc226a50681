"""What the kernels need for 8-bit operands: conversions, and an order of channels that suits their stores."""

import triton.language as tl

from gpu.kernels.jit.common import COMPILED, jit

# ptxas makes one instruction of each two conversions and their packing.
_PACK = tl.constexpr(
    "{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3;"
    " cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }"
)
# A conversion straight from 8 bits runs on the special-function units, at a quarter of the rate.
_UNPACK = tl.constexpr(
    "{ .reg .s32 a, b, c, d; prmt.b32 a, $4, 0, 0x8880; prmt.b32 b, $4, 0, 0x9991; prmt.b32 c, $4, 0, 0xaaa2;"
    " prmt.b32 d, $4, 0, 0xbbb3; cvt.rn.f32.s32 $0, a; cvt.rn.f32.s32 $1, b; cvt.rn.f32.s32 $2, c;"
    " cvt.rn.f32.s32 $3, d; }"
)


@jit
def saturate(a: tl.tensor) -> tl.tensor:
    """The nearest whole number from -128 to 127, with ties to even. Floats near 1.5·2²³ have no fraction."""
    return tl.minimum(tl.maximum(a, -128.0), 127.0) + 12582912.0 - 12582912.0


@jit
def to_int8(a: tl.tensor) -> tl.tensor:
    if COMPILED:
        result = tl.inline_asm_elementwise(_PACK, "=r,f,f,f,f", [a], tl.int8, True, 4)
    else:
        result = saturate(a).to(tl.int8)
    return result


@jit
def to_float(a: tl.tensor) -> tl.tensor:
    if COMPILED and a.dtype == tl.int8:
        a = tl.inline_asm_elementwise(_UNPACK, "=&f,=&f,=&f,=&f,r", [a], tl.float32, True, 4)
    return a.to(tl.float32)


@jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, w: tl.tensor) -> tl.tensor:
    """An accumulator for products with w."""
    return tl.zeros((ROWS, COLUMNS), tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32)


@jit
def filter_order(BLOCK_N: tl.constexpr, y: tl.tensor) -> tl.tensor:
    """The channel that each column of a product computes, [1, BLOCK_N].

    A thread holds two of every eight columns of a tensor-core result. For an 8-bit y it is given a run of
    channels instead, which it can store at once. `in_channel_order` undoes that, and moves no data.
    """
    column = tl.arange(0, BLOCK_N)[None, :]
    if y.dtype.element_ty == tl.int8:
        RUN: tl.constexpr = 16 if BLOCK_N >= 64 else BLOCK_N // 4
        column = column // 64 * 64 + column // 2 % 4 * RUN + column % 64 // 8 * 2 + column % 2
    return column


@jit
def in_channel_order(total: tl.tensor, y: tl.tensor) -> tl.tensor:
    if y.dtype.element_ty == tl.int8:
        ROWS: tl.constexpr = total.shape[0]
        COLUMNS: tl.constexpr = total.shape[1]
        GROUP: tl.constexpr = 64 if COLUMNS >= 64 else COLUMNS
        split = tl.reshape(total, (ROWS, COLUMNS // GROUP, GROUP // 8, 4, 2))
        total = tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), (ROWS, COLUMNS))
    return total


@jit
def load_padded(pointers: tl.tensor, inside: tl.tensor, padding: tl.tensor) -> tl.tensor:
    """A tile that is 0 where it is not `inside`, or is read from `padding` there.

    An asynchronous copy can fill with nothing but zeros. The padding's rows are spread over the L2's slices.
    """
    if padding is None:
        tile = tl.load(pointers, inside, 0.0)
    else:
        row, column = tl.arange(0, pointers.shape[0])[:, None], tl.arange(0, pointers.shape[1])[None, :]
        tile = tl.load(tl.where(inside, pointers, padding + (row % 32 * 256 + column)))
    return tile


@jit
def pitch_of(units: tl.tensor, UNIT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """A pitch from its count of units. A unit has 8 elements at most, or 16 of 8 bits."""
    WIDEST: tl.constexpr = 16 if x.dtype.element_ty == tl.int8 else 8
    return units * (UNIT if UNIT < WIDEST else WIDEST)
