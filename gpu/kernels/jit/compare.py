"""Kernels that check an output on the device."""

import triton.language as tl

from gpu.kernels.jit.common import jit


@jit
def compare(
    actual: tl.tensor, expected: tl.tensor, floor: tl.tensor, worst: tl.tensor,
    length: tl.tensor, period: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """worst = max |actual - expected| / (|expected| + floor), or infinity if one alone is NaN.

    Image n of `actual`, [N, length], should be image n % period of `expected`; image 0 should be `first`.
    """
    image = tl.program_id(1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    got = tl.load(actual + image * length + at, at < length, 0.0).to(tl.float32)
    want = tl.load(expected + tl.where(image == 0, first, image % period) * length + at, at < length, 0.0)
    error = tl.abs(got - want) / (tl.abs(want) + tl.load(floor))
    error = tl.where((got != got) & (want != want), 0.0, tl.where(error == error, error, float("inf")))
    tl.atomic_max(worst, tl.max(error, 0), sem="relaxed")


@jit
def compare_bits(
    actual: tl.tensor, expected: tl.tensor, differs: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sets `differs` unless the two runs of integers are equal."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    unequal = tl.load(actual + at, at < length, 0) != tl.load(expected + at, at < length, 0)
    tl.store(differs, 1, tl.max(unequal.to(tl.int32), 0) > 0)


@jit
def find_non_finite(values: tl.tensor, found: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sets `found` if any value is NaN or infinite."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    finite = tl.abs(tl.load(values + at, at < length, 0.0).to(tl.float32)) < float("inf")
    tl.store(found, 1, tl.min(finite.to(tl.int32), 0) == 0)
