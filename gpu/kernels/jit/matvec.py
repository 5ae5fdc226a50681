"""A 1×1 convolution of one pixel an image, as in squeeze-excite, and the one that may follow it."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, prefetch, start_next
from gpu.kernels.jit.formula import epilogue


@jit
def matvec(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, vectors: tl.tensor, y: tl.tensor,
    chained_w: tl.tensor, chained_bias: tl.tensor, chained_y: tl.tensor,
    ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor, chained_numbers: tl.tensor,
    c_units: tl.tensor, k_units: tl.tensor, chained_k: tl.tensor,
    C_UNIT: tl.constexpr, K_UNIT: tl.constexpr, STEPS: tl.constexpr, VECTORS: tl.constexpr,
    CHAINED_STEPS: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_CHAINED: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[image, K] = w[K, C] · x[image, C], with no tensor cores; C is at most CHUNKS × BLOCK_C.

    Its time is latency, so the weights are in registers before the input is ready. With a chained product,
    every program of an image computes all of y for itself, and then its own share of `chained_y`.
    """
    C, K, image = c_units * C_UNIT, k_units * K_UNIT, tl.program_id(1)
    first = tl.program_id(0) * BLOCK_N if chained_y is None else 0
    channel = first + tl.arange(0, BLOCK_N)
    along = tl.arange(0, BLOCK_C)[None, :]
    bank = ()
    for chunk in tl.static_range(CHUNKS):
        at = chunk * BLOCK_C + along
        bank += (tl.load(w + channel[:, None] * C + at, (channel[:, None] < K) & (at < C), 0.0),)
    shift = tl.load(bias + channel, channel < K, 0.0).to(tl.float32)
    if chained_y is not None:
        share = tl.program_id(0) * BLOCK_CHAINED + tl.arange(0, BLOCK_CHAINED)
        mask = (share[:, None] < chained_k) & (channel[None, :] < K)
        chained_bank = tl.load(chained_w + share[:, None] * K + channel[None, :], mask, 0.0)
        chained_shift = tl.load(chained_bias + share, share < chained_k, 0.0).to(tl.float32)
    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)

    products = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        at = tl.broadcast_to(chunk * BLOCK_C + along, (BLOCK_N, BLOCK_C))
        products += bank[chunk].to(tl.float32) * tl.load(x + image * C + at, at < C, 0.0).to(tl.float32)
    result = epilogue(tl.sum(products, 1) + shift, None, vectors, numbers, y, channel, K, STEPS, VECTORS)
    tl.store(y + image * K + channel, result, (channel < K) & (first == tl.program_id(0) * BLOCK_N))
    if chained_y is not None:
        total = tl.sum(chained_bank.to(tl.float32) * tl.where(channel < K, result, 0.0)[None, :], 1)
        total = epilogue(
            total + chained_shift, None, None, chained_numbers, y, share, chained_k, CHAINED_STEPS, 0
        )
        tl.store(chained_y + image * chained_k + share, total, share < chained_k)
