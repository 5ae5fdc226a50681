"""The activation arena: buffers that are never alive together share addresses.

    offset ▲
           │ ┌──────────── input ─────────────┐
           │    ┌─ b ─┐     ┌─ d ─┐
           │ ┌─ a ─┐  ┌──── c ────┐  ┌ output ┐
           └──────────────────────────────────▶ step

The largest buffer is placed first, each at the lowest offset that is free for its whole life.
"""

import bisect
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")

# What cuMemAlloc guarantees, and so the most that a library kernel can assume.
ALIGNMENT_BYTES = 256


class Lifetime(NamedTuple):
    nbytes: int
    first_step: int
    last_step: int


def align(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def lay_out(buffers: Mapping[_Key, Lifetime]) -> tuple[dict[_Key, int], int]:
    """Each buffer's offset, and the size of the arena."""
    offsets: dict[_Key, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # start, end, first step and last step, the lowest first
    for key, (nbytes, first, last) in sorted(buffers.items(), key=lambda item: -item[1].nbytes):
        offset = 0
        for start, end, its_first, its_last in placed:
            if its_first <= last and first <= its_last:
                if offset + nbytes <= start:
                    break
                offset = max(offset, end)
        offsets[key] = offset
        bisect.insort(placed, (offset, offset + align(nbytes), first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)
