"""Convolution as a matrix product whose left matrix is gathered as it is loaded."""

import triton.language as tl

from gpu.kernels.jit.common import (
    arrives_last,
    await_inputs,
    jit,
    multiply_add,
    operand,
    prefetch,
    start_next,
    wait_for_product,
    within,
)
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import filter_order, in_channel_order, load_padded, pitch_of, zero_sums

_GROUP = tl.constexpr(8)


@jit
def implicit_gemm(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, bias: tl.tensor, vectors: tl.tensor, residual: tl.tensor,
    gate: tl.tensor, y: tl.tensor, shortcut_x: tl.tensor, shortcut_w: tl.tensor, shortcut_bias: tl.tensor,
    workspace: tl.tensor, arrivals: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    c_units: tl.tensor, k_units: tl.tensor, groups: tl.tensor,
    x_units: tl.tensor, residual_units: tl.tensor, y_units: tl.tensor, taps_h: tl.tensor, taps_w: tl.tensor,
    stride_h: tl.tensor, stride_w: tl.tensor, pad_h: tl.tensor, pad_w: tl.tensor,
    dilation_h: tl.tensor, dilation_w: tl.tensor,
    shortcut_units: tl.tensor, shortcut_height: tl.tensor, shortcut_width: tl.tensor,
    shortcut_stride: tl.tensor, early: tl.tensor, x_vectors: tl.tensor, x_numbers: tl.tensor,
    kept: tl.tensor, padding: tl.tensor, w_zero: tl.tensor,
    per_width: tl.tensor, per_height: tl.tensor, per_chunks: tl.tensor, per_taps_w: tl.tensor,
    X_STEPS: tl.constexpr, X_VECTORS: tl.constexpr, PHASES: tl.constexpr,
    C_UNIT: tl.constexpr, K_UNIT: tl.constexpr, GATHER: tl.constexpr, FLAT: tl.constexpr, MEAN: tl.constexpr,
    STEPS: tl.constexpr, VECTORS: tl.constexpr, MATH: tl.constexpr, MAX_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, COMPUTED_W: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = patches[pixels, taps × C] · w[K, taps × C]ᵀ for each group, over NHWC tensors.

    Channel counts and pitches come as multiples of a unit, which tells the compiler how wide a load may be.
    Without GATHER the filter is 1×1 with stride 1, and the patches are x itself.
    FLAT is C and the filter's width, where a step runs on from one tap's channels into the next tap's.
    A shortcut is a 1×1 convolution of a second tensor, and simply makes the product deeper.
    With MEAN or a gate, a tile's rows are of one image. With MEAN they are all of it, and y has their mean.
    X_STEPS is a prologue. With PHASES, y is the interleaved image, of which `kept` is the top, the left, the
    height and the width.
    Outside the image, x is 0 or is read from `padding`. `w_zero` has the zero point of each 8-bit filter.
    The grid's second axis splits the depth; see `_sum_splits`.
    If `early`, the next kernel may start before this one's product instead of after it.
    """
    C, K = c_units * C_UNIT, k_units * K_UNIT
    x_pitch = pitch_of(x_units, C_UNIT, x)
    if residual is not None:
        residual_pitch = pitch_of(residual_units, K_UNIT, residual)
    depth, chunks, tiles_m, tiles_n = C, tl.cdiv(C, BLOCK_K), tl.cdiv(pixels, BLOCK_M), tl.cdiv(K, BLOCK_N)
    own_steps = chunks
    if GATHER:
        depth = taps_h * taps_w * C
        own_steps = taps_h * taps_w * chunks if FLAT is None else tl.cdiv(depth, BLOCK_K)
    if MEAN or gate is not None:
        plane, tiles_each = height * width, tl.cdiv(height * width, BLOCK_M)
        tiles_m = pixels // plane * tiles_each
    tile_m, tile_n = _walk_in_groups(tiles_m, tiles_n if groups is None else tiles_n * groups)
    lane = tl.arange(0, BLOCK_M)[:, None]
    if MEAN or gate is not None:
        own_image, place = tile_m // tiles_each, tile_m % tiles_each * BLOCK_M + lane
        pixel, real = own_image * plane + place, place < plane
    else:
        pixel = tile_m * BLOCK_M + lane
        real = pixel < pixels
    base = (tile_n if groups is None else tile_n % tiles_n) * BLOCK_N
    channel, own_filter = base + tl.arange(0, BLOCK_N)[None, :], base + filter_order(BLOCK_N, y)
    wanted, has_filter = (channel < K) | (K_UNIT == BLOCK_N), (own_filter < K) | (K_UNIT == BLOCK_N)
    if groups is not None:
        group = tile_n // tiles_n
        x, channel, own_filter, K = x + group * C, group * K + channel, group * K + own_filter, groups * K

    if GATHER or shortcut_x is not None or PHASES is not None:
        out_line = _divide(pixel, per_width)
        image = _divide(out_line, per_height)
        out_row, out_column = out_line - image * out_height, pixel - out_line * out_width
    if GATHER:
        top, left = out_row * stride_h - pad_h, out_column * stride_w - pad_w
        corner = ((image * height + top) * width + left) * x_pitch
    else:
        corner = pixel * x_pitch
    steps = own_steps
    # Float32 biases would take too many registers from an 8-bit product.
    LATE_BIAS: tl.constexpr = w.dtype.element_ty == tl.int8 and BLOCK_M * BLOCK_N > 4096
    if not LATE_BIAS:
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
    EARLY_RESIDUAL: tl.constexpr = residual is not None and BLOCK_M * BLOCK_N <= 8192 and PHASES is None
    early_added = None
    if EARLY_RESIDUAL:
        early_added = tl.load(residual + pixel * residual_pitch + channel, real & wanted)
    total, x_sums = zero_sums(BLOCK_M, BLOCK_N, w), zero_sums(BLOCK_M, 1, w)
    along = tl.arange(0, BLOCK_K)
    for step in range(first, last):
        start, at, inside, filter_at = step * BLOCK_K, corner, real, own_filter * depth
        source, filters, channels = x, w, C
        if FLAT is not None:
            index = start + along[None, :]
            down, right = index // FLAT[0] // FLAT[1] * dilation_h, index // FLAT[0] % FLAT[1] * dilation_w
            at += (down * width + right) * x_pitch + index % FLAT[0]
            inside &= within(top + down, height) & within(left + right, width)
            deep = start + along < depth
        else:
            if GATHER:
                tap = _divide(step, per_chunks)
                tap_row = _divide(tap, per_taps_w)
                down, right = tap_row * dilation_h, (tap - tap_row * taps_w) * dilation_w
                start = (step - tap * chunks) * BLOCK_K
                at += (down * width + right) * x_pitch
                inside &= within(top + down, height) & within(left + right, width)
                filter_at += tap * C
            if shortcut_x is not None:
                own = step < own_steps
                start = tl.where(own, start, (step - own_steps) * BLOCK_K)
                source, filters = tl.where(own, x, shortcut_x), tl.where(own, w, shortcut_w)
                at = tl.where(own, at, shortcut_corner)
                filter_at = tl.where(own, filter_at, own_filter * shortcut_c)
                inside, channels = tl.where(own, inside, real), tl.where(own, C, shortcut_c)
            source, at = source + start, at + along[None, :]
            deep = (start + along < channels) | (C_UNIT == BLOCK_K)
        a = load_padded(source + at, inside & deep[None, :], padding)
        b = tl.load(filters + start + (filter_at + along[:, None]), has_filter & deep[:, None], 0.0)
        if X_STEPS is not None:
            a = epilogue(
                a.to(tl.float32), None, x_vectors, x_numbers, x, start + along[None, :], C, X_STEPS, X_VECTORS
            ).to(a.dtype)
        if gate is not None:
            a *= tl.load(gate + own_image * C + start + along[None, :], deep[None, :], 0.0)
        if COMPUTED_W:  # constant weights were rounded when they were packed
            b = operand(b, MATH)
        if w_zero is not None:
            x_sums += tl.sum(tl.where(deep[None, :], a.to(tl.int32), 0), 1, keep_dims=True)
        total = multiply_add(operand(a, MATH), b, total, MATH)
        if MATH == "tf32":
            total = wait_for_product(total)
    start_next(DEPENDENT)

    if w_zero is not None:
        total -= x_sums * tl.load(w_zero + own_filter, has_filter)
    total = in_channel_order(total, y)
    if MEAN:
        total = tl.sum(tl.where(real, total, 0.0), 0, keep_dims=True) / plane
        pixel = tl.full((1, 1), 0, tl.int32) + tile_m
        real = pixel >= 0
    finished = True
    if workspace is not None:
        total, finished = _sum_splits(total, real, workspace, arrivals, MAX_SPLITS)
    if finished:
        sums = total.to(tl.float32)
        if scale is not None:
            sums *= tl.load(scale + channel, wanted)
        if LATE_BIAS:
            shift = tl.load(bias + channel, wanted)
        added = early_added
        target, own_channel, stored = pixel, channel, real & wanted
        if PHASES is not None:
            each = k_units // (PHASES[0] * PHASES[1]) * K_UNIT
            phase, own_channel = channel // each, channel % each
            row = out_row * PHASES[0] + (phase // PHASES[1] - kept[0])
            column = out_column * PHASES[1] + (phase % PHASES[1] - kept[1])
            target = (image * kept[2] + row) * kept[3] + column
            stored &= within(row, kept[2]) & within(column, kept[3])
        if residual is not None and not EARLY_RESIDUAL:
            added = tl.load(residual + target * residual_pitch + own_channel, stored)
        result = epilogue(sums + shift, added, vectors, numbers, y, channel, K, STEPS, VECTORS)
        tl.store(y + target * pitch_of(y_units, K_UNIT, y) + own_channel, result, stored)


@jit
def _walk_in_groups(tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile. Programs that run together cover a few rows of tiles, for reuse in the L2."""
    group, place = tl.program_id(0) // (_GROUP * tiles_n), tl.program_id(0) % (_GROUP * tiles_n)
    rows = tl.minimum(tiles_m - group * _GROUP, _GROUP)
    return group * _GROUP + place % rows, place // rows


@jit
def _sum_splits(
    part: tl.tensor, real: tl.tensor, workspace: tl.tensor, arrivals: tl.tensor, MAX_SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The split-K reduction: each split stores its part, and the last to arrive adds them in a fixed order.
    Returns the sum, and whether this program is that last one."""
    ROWS: tl.constexpr = part.shape[0]
    COLUMNS: tl.constexpr = part.shape[1]
    tile, splits = tl.program_id(0), tl.num_programs(1)
    cells = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    parts = workspace + tile * splits * (ROWS * COLUMNS) + cells
    tl.store(parts + tl.program_id(1) * (ROWS * COLUMNS), part, real, cache_modifier=".cg")
    is_last = arrives_last(arrivals + tile, splits)
    total = tl.zeros((ROWS, COLUMNS), part.dtype)
    if is_last:
        for split in tl.static_range(MAX_SPLITS):
            total += tl.load(
                parts + split * (ROWS * COLUMNS), real & (split < splits), 0.0, cache_modifier=".cg"
            )
    return total, is_last


@jit
def _divide(value: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Divides by a `launch.reciprocal`, in one multiplication instead of twenty instructions."""
    doubled, multiplier = (
        tl.cast(value, tl.uint32) * 2,
        tl.cast(reciprocal[0], tl.int32).to(tl.uint32, bitcast=True),
    )
    return (tl.umulhi(doubled, multiplier) >> tl.cast(reciprocal[1], tl.uint32)).to(tl.int32)
