"""A convolution with one filter for each channel. It has no use for tensor cores."""

import triton.language as tl

from gpu.kernels.jit.common import arrives_last, await_inputs, jit, prefetch, start_next, within
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import to_float


@jit
def depthwise(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, bias: tl.tensor, vectors: tl.tensor, residual: tl.tensor,
    y: tl.tensor, mean_y: tl.tensor, workspace: tl.tensor, arrivals: tl.tensor, padding: tl.tensor,
    ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor,
    height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    pad_h: tl.tensor, pad_w: tl.tensor, c_units: tl.tensor, x_units: tl.tensor, residual_units: tl.tensor,
    y_units: tl.tensor, tiles: tl.tensor,
    UNIT: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr, STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr, STEPS: tl.constexpr,
    VECTORS: tl.constexpr, ROWS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    UNROLL: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A depthwise convolution over NHWC tensors of any size; w is [TAPS_H, TAPS_W, C].

    An image is cut into bands of ROWS output rows, and a lane of the tile is one column of one band. Each
    input that a lane loads serves all the rows of its band that it belongs to. A program takes BLOCK_C
    channels of one image and `tiles` tiles of lanes. Several programs of one image leave their sums for
    `mean_y` in the workspace, and the last to arrive adds them in their order.
    Outside the image, x is 0 or the first element of `padding`. With an 8-bit x, w has whole numbers, whose
    sums in float32 are exact.
    """
    SPAN: tl.constexpr = (ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1
    C = c_units * UNIT
    chunks = tl.cdiv(C, BLOCK_C)
    parts = tl.num_programs(0) // chunks
    image, part, chunk = tl.program_id(1), tl.program_id(0) // chunks, tl.program_id(0) % chunks
    lane = tl.arange(0, BLOCK_P)[:, None]
    own = chunk * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    # Every load has the tile's shape, so that the compiler gives them all one layout.
    channel = tl.broadcast_to(own, (BLOCK_P, BLOCK_C))
    wanted = channel < C
    shift = tl.load(bias + channel, wanted, 0.0).to(tl.float32)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    fill = 0.0 if padding is None else tl.load(padding)
    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    # Weights that were hoisted out of this loop would fill the registers.
    for tile in tl.range(part * tiles, (part + 1) * tiles, disable_licm=True):
        band = (tile * BLOCK_P + lane) // out_width
        out_row, out_column = band * ROWS, tile * BLOCK_P + lane - band * out_width
        top, left = out_row * STRIDE_H - pad_h, out_column * STRIDE_W - pad_w
        corner = ((image * height + top) * width + left) * (x_units * UNIT) + channel
        totals = ()
        for _ in tl.static_range(ROWS):
            totals += (shift if scale is None else tl.zeros_like(shift),)
        for tap_w in tl.range(TAPS_W, loop_unroll_factor=UNROLL):
            inside = wanted & within(left + tap_w * DILATION_W, width) & (out_row < out_height)
            inputs = ()
            for row in tl.static_range(SPAN):
                at = x + (corner + (row * width + tap_w * DILATION_W) * (x_units * UNIT))
                inputs += (to_float(tl.load(at, inside & within(top + row, height), fill)),)
            totals = _add_column(
                totals, inputs, w, tap_w * C + channel, wanted, TAPS_W * C, TAPS_H, STRIDE_H, DILATION_H
            )
        for row in tl.static_range(ROWS):
            pixel = (image * out_height + out_row + row) * out_width + out_column
            stored, total, added = wanted & (out_row + row < out_height), totals[row], None
            if scale is not None:
                total = total * tl.load(scale + channel, wanted) + shift
            if residual is not None:
                added = tl.load(residual + pixel * (residual_units * UNIT) + channel, stored)
            result = epilogue(total, added, vectors, numbers, y, channel, C, STEPS, VECTORS)
            tl.store(y + (pixel * (y_units * UNIT) + channel), result, stored)
            if mean_y is not None:
                sums += tl.where(stored, result, 0.0)
    start_next(DEPENDENT)

    if mean_y is not None:
        mean, finished = tl.sum(sums, 0, keep_dims=True), True
        if workspace is not None:
            shares = workspace + image * parts * C
            tl.store(shares + part * C + own, mean, own < C, cache_modifier=".cg")
            finished = arrives_last(arrivals + image * chunks + chunk, parts)
            if finished:
                sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
                for first in range(0, parts, BLOCK_P):
                    every = shares + (first + lane) * C + channel
                    sums += tl.load(every, wanted & (first + lane < parts), 0.0, cache_modifier=".cg")
                mean = tl.sum(sums, 0, keep_dims=True)
        tl.store(mean_y + image * C + own, mean / (out_height * out_width), finished & (own < C))


@jit
def _add_column(
    totals: tl.tensor, inputs: tl.tensor, w: tl.tensor, first: tl.tensor, wanted: tl.tensor,
    tap_stride: tl.tensor, TAPS_H: tl.constexpr, STRIDE_H: tl.constexpr, DILATION_H: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for tap in tl.static_range(TAPS_H):
        weight = tl.load(w + (first + tap * tap_stride), wanted, 0.0).to(tl.float32)
        added = ()
        for row in tl.static_range(len(totals)):
            added += (totals[row] + inputs[row * STRIDE_H + tap * DILATION_H] * weight,)
        totals = added
    return totals
