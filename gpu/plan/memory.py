"""The activation arena: buffers that are never alive together share addresses.

    offset ▲
           │          ┌─ c ─┐
           │    ┌─ a ─┐     ┌─ d ─┐
           │ ┌ input ┐┌──── b ────┐┌ output ┐
           └─────────────────────────────────▶ step

The largest buffer is placed first, each at the lowest offset that is free for its whole life. Where that
leaves the arena well above the peak of live bytes, the buffer that ended up on top goes first instead.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")

# What cuMemAlloc guarantees, and so the most that a library kernel can assume.
ALIGNMENT_BYTES = 256
_GOOD_ENOUGH = 1.02
_MAX_RETRIES = 16
_BLOCK_STEPS = 32


class Lifetime(NamedTuple):
    """A buffer's size, and the first and last steps that use it."""

    nbytes: int
    first_step: int
    last_step: int


def align(nbytes: int, multiple: int = ALIGNMENT_BYTES) -> int:
    return -(-nbytes // multiple) * multiple


def peak_bytes(lifetimes: Iterable[Lifetime]) -> int:
    """The most bytes that are live at one step. No arena can be smaller."""
    changes = sorted(
        change for nbytes, first, last in lifetimes for change in ((first, nbytes), (last + 1, -nbytes))
    )
    return max(itertools.accumulate(nbytes for _, nbytes in changes), default=0)


def lay_out(buffers: Mapping[_Key, Lifetime]) -> tuple[dict[_Key, int], int]:
    """Each buffer's offset, and the size of the arena."""
    order = sorted(buffers, key=lambda key: -buffers[key].nbytes)
    peak = peak_bytes(life._replace(nbytes=align(life.nbytes)) for life in buffers.values())
    offsets, _ = best = _first_fit(buffers, order)
    for _ in range(_MAX_RETRIES):
        if best[1] <= _GOOD_ENOUGH * peak:
            break
        top = max(order, key=lambda key: offsets[key] + buffers[key].nbytes)
        order = [top, *(key for key in order if key != top)]
        offsets, _ = attempt = _first_fit(buffers, order)
        best = min(best, attempt, key=lambda layout: layout[1])
    return best


def _first_fit(buffers: Mapping[_Key, Lifetime], order: Sequence[_Key]) -> tuple[dict[_Key, int], int]:
    offsets: dict[_Key, int] = {}
    # For each block of steps: the start, end, first step and last step of the buffers that are alive in it.
    placed: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    for key in order:
        (nbytes, first, last), offset = buffers[key], 0
        blocks = [placed[index] for index in range(first // _BLOCK_STEPS, last // _BLOCK_STEPS + 1)]
        alive = {each for block in blocks for each in block if each[2] <= last and first <= each[3]}
        for start, end, _, _ in sorted(alive):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        for block in blocks:
            block.append((offset, offset + align(nbytes), first, last))
    return offsets, max((offsets[key] + align(buffers[key].nbytes) for key in order), default=0)
