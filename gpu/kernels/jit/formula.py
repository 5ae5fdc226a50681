"""Formulas, unrolled when a kernel is compiled. Floats are float32, and NaN passes through every function."""

import triton.language as tl

from gpu.kernels.jit.common import COMPILED, jit, maximum


@jit
def evaluate(values: tl.tensor, numbers: tl.tensor, STEPS: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    """A formula's result, from its inputs `values` and the bits of its `numbers`. A NARROW result is about
    to be rounded to 16 bits."""
    if numbers is not None:
        for i in tl.static_range(len(numbers)):
            values += (tl.cast(numbers[i], tl.int32).to(tl.float32, bitcast=True),)
    for i in tl.static_range(len(STEPS)):
        values += (_step(values, STEPS[i], NARROW),)
    return values[len(values) - 1]


@jit
def epilogue(
    total: tl.tensor, added: tl.tensor, vectors: tl.tensor, numbers: tl.tensor, y: tl.tensor,
    channel: tl.tensor, channels: tl.tensor, STEPS: tl.constexpr, VECTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A convolution's activation. `added` is its residual or None, and `vectors` is [VECTORS, channels]."""
    values = (total,)
    if added is not None:
        values += (added.to(tl.float32),)
    if vectors is not None:
        for i in tl.static_range(VECTORS):
            values += (tl.load(vectors + i * channels + channel, channel < channels, 0.0),)
    return evaluate(values, numbers, STEPS, y.dtype.element_ty.primitive_bitwidth == 16)


@jit
def _step(values: tl.tensor, STEP: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = STEP[0]
    a = values[STEP[1]]
    if NAME == "fetch":
        offset = values[STEP[2]] * a[2]
        if len(STEP) == 4:
            offset += values[STEP[3]] * a[3]
        result = widen(tl.load(a[0] + offset, a[1]))
    elif NAME == "where":
        result = tl.where(a != 0, values[STEP[2]], values[STEP[3]])
    elif len(STEP) == 3:
        result = _of_two(NAME, a, values[STEP[2]])
    else:
        result = _of_one(NAME, a, NARROW)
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
    elif NAME == "maximum":
        result = maximum(a, b)
    elif NAME == "minimum":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "leaky":
        result = tl.where(a < 0, a * b, a)
    elif NAME == "elu":
        result = tl.where(a < 0, b * _expm1(a), a)
    elif NAME == "power":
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
        result = half + half * tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1
        )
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
    elif NAME == "opposite":
        result = a == 0
    elif NAME == "bool":
        result = a != 0
    else:
        result = a.to(getattr(tl, NAME))
    return result


@jit
def _expm1(a: tl.tensor) -> tl.tensor:
    """exp(a) - 1, which near 0 would lose its digits to the subtraction."""
    series = a * (1.0 + a * (0.5 + a * (1 / 6 + a * (1 / 24 + a * (1 / 120)))))
    return tl.where(tl.abs(a) < 0.125, series, tl.exp(a) - 1.0)
