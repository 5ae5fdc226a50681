"""The activation arena: buffers that are never alive together share addresses.

    offset ▲
           │ ┌──────────── input ─────────────┐
           │    ┌─ b ─┐     ┌─ d ─┐
           │ ┌─ a ─┐  ┌──── c ────┐  ┌ output ┐
           └──────────────────────────────────▶ step

The largest buffer is placed first, each at the lowest offset that is free for its whole life.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# What cuMemAlloc guarantees, and so the most that a library kernel can assume.
ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Lifetime:
    nbytes: int
    first_step: int
    last_step: int

    def overlaps(self, other: "Lifetime") -> bool:
        return self.first_step <= other.last_step and other.first_step <= self.last_step


def align(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def lay_out(buffers: Mapping[int, Lifetime]) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of the arena."""
    offsets: dict[int, int] = {}
    for key in sorted(buffers, key=lambda key: -buffers[key].nbytes):
        buffer, offset = buffers[key], 0
        taken = sorted((offsets[k], buffers[k].nbytes) for k in offsets if buffers[k].overlaps(buffer))
        for start, nbytes in taken:
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, start + align(nbytes))
        offsets[key] = offset
    return offsets, max((offsets[key] + align(buffers[key].nbytes) for key in buffers), default=0)
