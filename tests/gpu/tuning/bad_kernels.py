"""Kernels that are wrong on purpose. Each stands in for a 1×1 convolution with a ReLU."""

import triton
import triton.language as tl


@triton.jit
def faulty(x, w, bias, y, arrivals, pixels, C: tl.constexpr, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    pixel, channel = tl.arange(0, BLOCK)[:, None], tl.arange(0, C)
    real = pixel < pixels
    rows = tl.load(x + pixel * C + channel[None, :], real, 0.0)
    total = tl.dot(rows, tl.load(w + channel[None, :] * C + channel[:, None]), input_precision="ieee")
    total += tl.load(bias + channel)[None, :]
    result = tl.where(total < 0, 0.0, total)
    if FAULT == "drops_nan":
        result = tl.where(total > 0, total, 0.0)
    if FAULT == "one_element":
        result += tl.where((pixel == pixels - 1) & (channel[None, :] == 3), 0.01, 0.0)
    if FAULT == "skips_a_row":
        real = pixel < pixels - 1
    if FAULT == "overruns":
        real = pixel < pixels + 1
    if FAULT == "rare_race":
        # Right within any tolerance, but one launch in a hundred differs in its last bits.
        result *= tl.where(tl.atomic_add(arrivals + 1023, 1) % 100 == 99, 1.000001, 1.0)
    if FAULT == "bad_address":
        y = tl.full((), 256, tl.int64).to(y.dtype)
    tl.store(y + pixel * C + channel[None, :], result, real)
