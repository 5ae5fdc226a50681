"""Formulas, unrolled when a kernel is compiled. Floats are float32, and NaN passes through every function."""

import triton.language as tl
from triton.language.extra.cuda import libdevice

from gpu.kernels.jit.common import COMPILED, jit, maximum
from gpu.kernels.jit.int8 import saturate, to_float, to_int8


@jit
def evaluate(values: tl.tensor, numbers: tl.tensor, STEPS: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    """A formula's result, from its inputs `values` and the bits of its `numbers`. A NARROW result is about
    to be rounded to 16 bits or fewer."""
    values = with_numbers(values, numbers)
    for i in tl.static_range(len(STEPS)):
        values += (apply_step(values, STEPS[i], NARROW),)
    return values[len(values) - 1]


@jit
def with_numbers(values: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    if numbers is not None:
        for i in tl.static_range(len(numbers)):
            values += (tl.cast(numbers[i], tl.int32).to(tl.float32, bitcast=True),)
    return values


@jit
def epilogue(
    total: tl.tensor, added: tl.tensor, vectors: tl.tensor, numbers: tl.tensor, y: tl.tensor,
    channel: tl.tensor, channels: tl.tensor, STEPS: tl.constexpr, VECTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A convolution's activation. `added` is its residual or None, and `vectors` is [VECTORS, channels].

    For an 8-bit y, the result is rounded and saturated.
    """
    values = (total,)
    if added is not None:
        values += (to_float(added),)
    if vectors is not None:
        for i in tl.static_range(VECTORS):
            values += (tl.load(vectors + i * channels + channel, channel < channels, 0.0),)
    result = evaluate(values, numbers, STEPS, y.dtype.element_ty.primitive_bitwidth <= 16)
    if y.dtype.element_ty == tl.int8:
        result = to_int8(result)
    return result


@jit
def apply_step(values: tl.tensor, STEP: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = STEP[0]
    a = values[STEP[1]]
    if NAME == "fetch" or NAME == "take":
        result = _fetch(values, STEP)
    elif NAME == "where":
        result = tl.where(a != 0, values[STEP[2]], values[STEP[3]])
    elif len(STEP) == 3:
        result = _of_two(NAME, a, values[STEP[2]])
    else:
        result = _of_one(NAME, a, NARROW)
    return result


@jit
def _fetch(values: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """An input at the step's indices, which are whole numbers of any type. Outside it, `fetch` gives 0.
    `take` counts a negative index from the end, and gives NaN outside if the input has floats."""
    pointers, inside, strides, lengths = values[STEP[1]]
    offset = 0
    for i in tl.static_range(len(STEP) - 2):
        index = values[STEP[2 + i]]
        if STEP[0] == "take":
            index = tl.where(index < 0, index + lengths[i], index)
        inside &= (index >= 0) & (index < lengths[i])
        offset += index.to(tl.int32) * strides[i]
    result = widen(tl.load(pointers + offset, inside, 0))
    if STEP[0] == "take" and result.dtype.is_floating():
        result = tl.where(inside, result, float("nan"))
    return result


@jit
def widen(value: tl.tensor) -> tl.tensor:
    if value.dtype.primitive_bitwidth == 16 and value.dtype.is_floating():
        value = value.to(tl.float32)
    return value


@jit
def _of_two(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "sub":
        result = a - b
    elif NAME == "mul":
        result = a * b
    elif NAME == "div":
        result = a / b
    elif NAME == "mul_rn" and COMPILED:
        # An explicit rounding mode keeps the product out of a fused multiply-add.
        result = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    elif NAME == "mul_rn":
        result = a * b
    elif NAME == "div_rn":
        a, b = tl.broadcast(a, b)
        result = tl.div_rn(a, b)
    elif NAME == "quotient":
        result = a // tl.where(b == 0, 1, b).to(b.dtype)
    elif NAME == "remainder" and a.dtype.is_int():
        result = a % tl.where(b == 0, 1, b).to(b.dtype)
    elif NAME == "remainder" and COMPILED:
        a, b = tl.broadcast(a, b)
        result = libdevice.fmod(a, b)
    elif NAME == "remainder":
        result = a % b
    elif NAME == "maximum":
        result = maximum(a, b)
    elif NAME == "minimum":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "leaky":
        result = tl.where(a < 0, a * b, a)
    elif NAME == "elu":
        result = tl.where(a < 0, b * _expm1(a), a)
    elif NAME == "power":
        a, b = tl.broadcast(a, b)
        size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, tl.exp2(b * tl.log2(tl.abs(a))))
        signed = tl.where(tl.floor(b / 2) * 2 == b, size, tl.where(tl.floor(b) == b, -size, float("nan")))
        result = tl.where(a < 0, signed, size)
    elif NAME == "less":
        result = a < b
    elif NAME == "at_most":
        result = a <= b
    elif NAME == "equal":
        result = a.to(b.dtype) == b
    elif NAME == "both":
        result = (a != 0) & (b != 0)
    else:
        tl.static_assert(NAME == "either")
        result = (a != 0) | (b != 0)
    return result


@jit
def _of_one(NAME: tl.constexpr, a: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    if NAME == "same":
        result = a
    elif NAME == "relu":
        result = maximum(a, 0.0)
    elif NAME == "silu" and NARROW and COMPILED:
        # One special-function instruction in place of two, which are what limits a mobile net's wide layers.
        half = 0.5 * a
        result = half + half * _approximate_tanh(half)
    elif NAME == "tanh" and NARROW and COMPILED:
        result = _approximate_tanh(a)
    elif NAME == "erf" and NARROW and COMPILED:
        # The polynomial is fitted to atanh(erf(a)), and leaves an error of under 4e-5.
        square = tl.minimum(a * a, 16.0)
        result = _approximate_tanh(a * (1.12814372 + square * (0.10408110 - 0.00178647 * square)))
    elif NAME == "silu":
        result = a / (1.0 + tl.exp(-a))
    elif NAME == "sigmoid":
        result = 1.0 / (1.0 + tl.exp(-a))
    elif NAME == "tanh":
        less_one = _expm1(-2.0 * tl.abs(a))
        result = tl.where(a < 0, less_one, -less_one) / (less_one + 2.0)
    elif NAME == "softplus":
        small = tl.exp(-tl.abs(a))
        series = small * (1.0 + small * (small / 3 - 0.5))
        result = maximum(a, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    elif NAME == "neg" and a.dtype.is_int():
        result = -a
    elif NAME == "neg":
        result = a * -1.0
    elif NAME == "abs":
        result = tl.abs(a)
    elif NAME == "exp":
        result = tl.exp(a)
    elif NAME == "log":
        result = tl.log(a)
    elif NAME == "sqrt":
        result = tl.sqrt_rn(a)
    elif NAME == "erf":
        result = tl.erf(a)
    elif NAME == "sin":
        result = tl.sin(a)
    elif NAME == "cos":
        result = tl.cos(a)
    elif NAME == "floor":
        result = tl.floor(a)
    elif NAME == "ceil":
        result = tl.ceil(a)
    elif NAME == "round":
        # From 2²³ on a float32 has no fraction, so the sum rounds, with ties to even.
        whole = tl.where(tl.abs(a) < 8388608.0, tl.abs(a) + 8388608.0 - 8388608.0, tl.abs(a))
        result = tl.where(a < 0, -whole, whole)
    elif NAME == "saturate":
        result = saturate(a)
    elif NAME == "opposite":
        result = a == 0
    elif NAME == "bool":
        result = a != 0
    elif NAME == "complement":
        result = ~a
    elif NAME == "sort_key":
        # An int32 that is ordered as the float is, with both zeros alike and NaN last.
        size = a.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        result = tl.where(a != a, 0x7FFFFFFF, tl.where(a < 0, -size, size))
    elif NAME == "bfloat16":
        bits = a.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(a != a, a, rounded.to(tl.float32, bitcast=True))
    else:
        result = widen(a.to(getattr(tl, NAME)))
    return result


@jit
def _approximate_tanh(a: tl.tensor) -> tl.tensor:
    """tanh in one instruction, as exact as float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)


@jit
def _expm1(a: tl.tensor) -> tl.tensor:
    """exp(a) - 1, which near 0 would lose its digits to the subtraction."""
    series = a * (1.0 + a * (0.5 + a * (1 / 6 + a * (1 / 24 + a * (1 / 120)))))
    return tl.where(tl.abs(a) < 0.125, series, tl.exp(a) - 1.0)
