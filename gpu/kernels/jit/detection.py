"""The kernels of a detector's head: non-maximum suppression and RoiAlign."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, maximum, start_next


@jit
def non_max_suppression(
    boxes: tl.tensor, candidates: tl.tensor, y: tl.tensor,
    length: tl.tensor, classes: tl.tensor, kept: tl.tensor, threshold_bits: tl.tensor,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Greedy suppression for one image and class. boxes is [images, length, 4], the low corner first.

    `candidates` is [images, classes, length], the best first and then -1. y is [images, classes, kept], and
    likewise. A block of candidates is compared with all that are selected, and then walked in order.
    """
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    threshold = tl.cast(threshold_bits, tl.int32).to(tl.float32, bitcast=True)
    boxes += tl.program_id(0) // classes * length * 4
    candidates += tl.program_id(0) * length
    y += tl.program_id(0) * kept
    lane = tl.arange(0, BLOCK)
    start, count = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while (start < length) & (count < kept):
        index = tl.load(candidates + start + lane, start + lane < length, -1)
        alive = index >= 0
        start = tl.where(tl.min(index) < 0, length, start + BLOCK)
        own = boxes + 4 * tl.maximum(index, 0)
        for first in range(0, count, BLOCK):
            selected = tl.load(y + first + lane, first + lane < count, 0, volatile=True)
            hits = _overlap(own[:, None], boxes + 4 * selected[None, :], threshold)
            alive &= tl.max((hits & (first + lane < count)[None, :]).to(tl.int32), 1) == 0
        best = tl.min(tl.where(alive, lane, BLOCK))
        while (best < BLOCK) & (count < kept):
            chosen = tl.sum(tl.where(lane == best, index, 0))
            tl.store(y + count, chosen)
            count += 1
            alive &= (lane > best) & ~_overlap(own, boxes + 4 * chosen, threshold)
            best = tl.min(tl.where(alive, lane, BLOCK))
        tl.debug_barrier()  # one thread stored what all will load
    for first in range(count, kept, BLOCK):
        tl.store(y + first + lane, -1, first + lane < kept)


@jit
def _overlap(a: tl.tensor, b: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Whether the intersection over union of the boxes at these pointers is above the threshold."""
    shared, area_a, area_b = 1.0, 1.0, 1.0
    for axis in tl.static_range(2):
        low_a, high_a = tl.load(a + axis), tl.load(a + axis + 2)
        low_b, high_b = tl.load(b + axis), tl.load(b + axis + 2)
        shared *= tl.maximum(tl.minimum(high_a, high_b) - tl.maximum(low_a, low_b), 0.0)
        area_a, area_b = area_a * (high_a - low_a), area_b * (high_b - low_b)
    return (shared > 0) & (tl.div_rn(shared, area_a + area_b - shared) > threshold)


@jit
def roi_align(
    x: tl.tensor, bins: tl.tensor, images: tl.tensor, y: tl.tensor,
    count: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor, pitch: tl.tensor,
    out_height: tl.tensor, out_width: tl.tensor, samples: tl.tensor,
    MAX: tl.constexpr, BLOCK_C: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """One bin of one region, from `count` NHWC images to NHWC.

    `bins` is [regions, 4]: the region's left and top, and a bin's width and height, in pixels. A bin has
    `samples` bilinear samples each way, or with 0 about one for each pixel.
    """
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    line = tl.program_id(0) // out_width
    region, row, column = line // out_height, line % out_height, tl.program_id(0) % out_width
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    image = tl.load(images + region)
    wanted = (channel < channels) & (image >= 0) & (image < count)
    x += image.to(tl.int32) * height * width * pitch + channel
    left, wide, across = _bin(bins + 4 * region, column, samples, width)
    top, high, down = _bin(bins + 4 * region + 1, row, samples, height)
    total = tl.full((BLOCK_C,), float("-inf") if MAX else 0.0, tl.float32)
    for sample in range(down * across):
        rows, row_weights, has_row = _taps(top + (sample // across + 0.5) * high / down, height)
        columns, column_weights, has_column = _taps(left + (sample % across + 0.5) * wide / across, width)
        for tap in tl.static_range(4):
            at = (rows[tap // 2] * width + columns[tap % 2]) * pitch
            value = tl.load(x + at, wanted & (has_row * has_column > 0), 0.0).to(tl.float32)
            value *= row_weights[tap // 2] * column_weights[tap % 2]
            total = maximum(total, value) if MAX else total + value
    total = tl.where(down * across > 0, total if MAX else total / (down * across), 0.0)
    tl.store(y + tl.program_id(0) * channels + channel, total, channel < channels)


@jit
def _bin(fields: tl.tensor, at: tl.tensor, samples: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """Along one axis, a bin's start, its size, and its samples. Those are bounded, whatever the data."""
    size = tl.load(fields + 2)
    needed = tl.where(size > 0, tl.minimum(tl.ceil(size), 2.0 * length), 0.0).to(tl.int32)
    return tl.load(fields) + at * size, size, tl.where(samples > 0, samples, needed)


@jit
def _taps(at: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two pixels around a coordinate, their weights, and 1 if it is within a pixel of the image."""
    inside = (at >= -1.0) & (at <= length)
    at = tl.where(inside, tl.minimum(tl.maximum(at, 0.0), length - 1.0), 0.0)
    low = at.to(tl.int32)
    return (low, tl.minimum(low + 1, length - 1)), (1.0 - (at - low), at - low), tl.where(inside, 1, 0)
