"""Softmax over the channels."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next


@jit
def softmax(
    x: tl.tensor, y: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row of [rows, C], in three passes so that C may be any length."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    row = tl.program_id(0) * C
    lanes = tl.arange(0, BLOCK_C)
    peaks = tl.full((BLOCK_C,), float("-inf"), tl.float32)
    for start in range(0, C, BLOCK_C):
        peaks = tl.maximum(peaks, _load(x + row, start + lanes, C))
    peak = tl.max(peaks, 0)
    sums = tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, C, BLOCK_C):
        sums += tl.exp(_load(x + row, start + lanes, C) - peak)
    total = tl.sum(sums, 0)
    for start in range(0, C, BLOCK_C):
        channel = start + lanes
        tl.store(y + row + channel, tl.exp(_load(x + row, channel, C) - peak) / total, channel < C)


@jit
def _load(row: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(row + channel, channel < C, float("-inf")).to(tl.float32)
