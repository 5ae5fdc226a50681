"""Convolution as a matrix product whose left matrix is gathered as it is loaded."""

import triton.language as tl

from gpu.kernels.jit.common import activate, jit, locate


@jit
def implicit_gemm(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, MATH: tl.constexpr,
    TAPS_H: tl.constexpr, TAPS_W: tl.constexpr, STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr,
    PAD_H: tl.constexpr, PAD_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = patches[pixels, taps × C] · w[K, taps × C]ᵀ, over NHWC x and y of any size."""
    DEPTH: tl.constexpr = TAPS_H * TAPS_W * C
    tiles_n = tl.cdiv(K, BLOCK_N)
    pixel = (tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    channel = (tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    image, out_row, out_column = locate(pixel, out_height, out_width)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        tap = (depth // C)[None, :]
        row = out_row * STRIDE_H - PAD_H + tap // TAPS_W * DILATION_H
        column = out_column * STRIDE_W - PAD_W + tap % TAPS_W * DILATION_W
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        at = ((image * height + row) * width + column) * C + (depth % C)[None, :]
        patches = tl.load(x + at, inside & (pixel < pixels) & (depth < DEPTH)[None, :], 0.0)
        filters = tl.load(w + channel * DEPTH + depth[:, None], (channel < K) & (depth < DEPTH)[:, None], 0.0)
        total = tl.dot(patches, filters, total, input_precision=MATH)
    real = (pixel < pixels) & (channel < K)
    total += tl.load(bias + channel, channel < K).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + pixel * K + channel, real).to(tl.float32)
    tl.store(y + pixel * K + channel, activate(total, ACTIVATION), real)
