"""Convolution as a matrix product whose left matrix is gathered as it is loaded."""

import triton.language as tl

from gpu.kernels.jit.common import activate, await_inputs, jit, locate, operand, prefetch, start_next, within

_GROUP = tl.constexpr(8)


@jit
def implicit_gemm(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor,
    shortcut_x: tl.tensor, shortcut_w: tl.tensor, shortcut_bias: tl.tensor,
    workspace: tl.tensor, arrivals: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    c_units: tl.tensor, k_units: tl.tensor, taps_h: tl.tensor, taps_w: tl.tensor,
    stride_h: tl.tensor, stride_w: tl.tensor, pad_h: tl.tensor, pad_w: tl.tensor,
    dilation_h: tl.tensor, dilation_w: tl.tensor,
    shortcut_units: tl.tensor, shortcut_height: tl.tensor, shortcut_width: tl.tensor,
    shortcut_stride: tl.tensor, early: tl.tensor,
    C_UNIT: tl.constexpr, K_UNIT: tl.constexpr, GATHER: tl.constexpr, MEAN: tl.constexpr,
    ACTIVATION: tl.constexpr, MATH: tl.constexpr, MOST_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = patches[pixels, taps × C] · w[K, taps × C]ᵀ, over NHWC tensors of any size.

    Channel counts come as multiples of a unit, which tells the compiler how wide a load may be.
    Without GATHER the filter is 1×1 with stride 1, and the patches are x itself.
    A shortcut is a 1×1 convolution of a second tensor, and simply makes the product deeper.
    With MEAN a tile's rows are one image, and y has their mean.
    The grid's second axis splits the depth; see `_sum_splits`.
    If `early`, the next kernel may start before this one's product instead of after it.
    """
    C, K = c_units * C_UNIT, k_units * K_UNIT
    depth, chunks, rows_each = C, tl.cdiv(C, BLOCK_K), BLOCK_M
    own_steps = chunks
    if GATHER:
        depth, own_steps = taps_h * taps_w * C, taps_h * taps_w * chunks
    if MEAN:
        rows_each = height * width
    tile_m, tile_n = _walk_in_groups(tl.cdiv(pixels, rows_each), tl.cdiv(K, BLOCK_N))
    lane = tl.arange(0, BLOCK_M)[:, None]
    pixel = tile_m * rows_each + lane
    real = (pixel < pixels) & (lane < rows_each)
    channel = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    wanted = (channel < K) | (K_UNIT == BLOCK_N)

    if GATHER or shortcut_x is not None:
        image, out_row, out_column = locate(pixel, out_height, out_width)
    if GATHER:
        top, left = out_row * stride_h - pad_h, out_column * stride_w - pad_w
        corner = ((image * height + top) * width + left) * C
        per_chunks, per_taps_w = _reciprocal(chunks), _reciprocal(taps_w)
    else:
        corner = pixel * C
    steps = own_steps
    shift = tl.load(bias + channel, wanted).to(tl.float32)
    if shortcut_x is not None:
        shortcut_c = shortcut_units * C_UNIT
        steps += tl.cdiv(shortcut_c, BLOCK_K)
        line = image * shortcut_height + out_row * shortcut_stride
        shortcut_corner = (line * shortcut_width + out_column * shortcut_stride) * shortcut_c
        shift += tl.load(shortcut_bias + channel, wanted).to(tl.float32)
    first, last = 0, steps
    if workspace is not None:
        first = tl.program_id(1) * steps // tl.num_programs(1)
        last = (tl.program_id(1) + 1) * steps // tl.num_programs(1)

    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    if early:
        start_next(DEPENDENT)
    # A small tile has the registers to hold its residual while the product runs.
    EARLY_RESIDUAL: tl.constexpr = residual is not None and BLOCK_M * BLOCK_N <= 8192
    if EARLY_RESIDUAL:
        added = tl.load(residual + pixel * K + channel, real & wanted)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    along = tl.arange(0, BLOCK_K)
    for step in range(first, last):
        start, at, inside, filter_at = step * BLOCK_K, corner, real, channel * depth
        if GATHER:
            tap = _divide(step, per_chunks)
            tap_row = _divide(tap, per_taps_w)
            down, right = tap_row * dilation_h, (tap - tap_row * taps_w) * dilation_w
            start = (step - tap * chunks) * BLOCK_K
            at += (down * width + right) * C
            inside &= within(top + down, height) & within(left + right, width)
            filter_at += tap * C
        source, filters, channels = x, w, C
        if shortcut_x is not None:
            own = step < own_steps
            start = tl.where(own, start, (step - own_steps) * BLOCK_K)
            source, filters = tl.where(own, x, shortcut_x), tl.where(own, w, shortcut_w)
            at, filter_at = tl.where(own, at, shortcut_corner), tl.where(own, filter_at, channel * shortcut_c)
            inside, channels = tl.where(own, inside, real), tl.where(own, C, shortcut_c)
        deep = (start + along < channels) | (C_UNIT == BLOCK_K)
        a = tl.load(source + start + (at + along[None, :]), inside & deep[None, :], 0.0)
        b = tl.load(filters + start + (filter_at + along[:, None]), wanted & deep[:, None], 0.0)
        total = tl.dot(operand(a, MATH), b, total, input_precision=MATH)
    start_next(DEPENDENT)

    if MEAN:
        total = tl.sum(tl.where(real, total, 0.0), 0, keep_dims=True) / rows_each
        pixel = tl.full((1, 1), 0, tl.int32) + tile_m
        real = pixel >= 0
    finished = True
    if workspace is not None:
        total, finished = _sum_splits(total, real, workspace, arrivals, MOST_SPLITS)
    if finished:
        if scale is not None:
            total *= tl.load(scale + channel, wanted)
        total += shift
        if residual is not None:
            if not EARLY_RESIDUAL:
                added = tl.load(residual + pixel * K + channel, real & wanted)
            total += added.to(tl.float32)
        tl.store(y + pixel * K + channel, activate(total, ACTIVATION), real & wanted)


@jit
def _walk_in_groups(tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Programs that run together cover a few rows of tiles, so both matrices are reused from the L2."""
    group, place = tl.program_id(0) // (_GROUP * tiles_n), tl.program_id(0) % (_GROUP * tiles_n)
    rows = tl.minimum(tiles_m - group * _GROUP, _GROUP)
    return group * _GROUP + place % rows, place // rows


@jit
def _sum_splits(
    part: tl.tensor, real: tl.tensor, workspace: tl.tensor, arrivals: tl.tensor, MOST_SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each split stores its part. The last to arrive adds them all, in an order that does not depend on
    who came when, and puts the tile's counter back to zero. Returns the sum, and whether this is that one."""
    ROWS: tl.constexpr = part.shape[0]
    COLUMNS: tl.constexpr = part.shape[1]
    tile, splits = tl.program_id(0), tl.num_programs(1)
    cells = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    parts = workspace + tile * splits * (ROWS * COLUMNS) + cells
    tl.store(parts + tl.program_id(1) * (ROWS * COLUMNS), part, real, cache_modifier=".cg")
    # One thread counts for the program, so all the others must have stored first.
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == splits - 1
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if is_last:
        tl.store(arrivals + tile, 0)
        for split in tl.static_range(MOST_SPLITS):
            total += tl.load(
                parts + split * (ROWS * COLUMNS), real & (split < splits), 0.0, cache_modifier=".cg"
            )
    return total, is_last


@jit
def _reciprocal(divisor: tl.tensor) -> tl.tensor:
    return tl.cdiv(1 << 30, divisor)


@jit
def _divide(value: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """One multiplication where a division takes twenty instructions. Exact while value × divisor < 2³⁰."""
    return tl.umulhi(tl.cast(value * 4, tl.int32), reciprocal)
