"""Decoding JPEGs on the device, straight into rows of a program's input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from gpu.kernels import resample
from gpu.kernels.resample import MOST_PIXELS, Picture, Recipe
from gpu.plan.memory import align
from gpu.runtime.device import Device
from gpu.runtime.queues import Mark

_ALIGNMENT_BYTES = 256
_PIXEL_BYTES = 3 * MOST_PIXELS
_MOST_AT_ONCE = 256
_TABLE_BYTES = _MOST_AT_ONCE * resample.FIELDS * 8


class Decoder(Protocol):
    def decode(self, pictures: Sequence[Picture], addresses: Sequence[int]) -> bool:
        """To interleaved RGB, on the inbound queue but not after its earlier work. All or none."""


class Darkroom:
    """One buffer holds the decoded pixels, so a batch of large pictures goes through it in groups."""

    def __init__(self, device: Device, decoder: Decoder, address: int) -> None:
        self._device, self._decoder = device, decoder
        self._table, self._pixels = address, address + _TABLE_BYTES
        self._vacant = Mark()

    def develop(self, recipe: Recipe, pictures: Mapping[int, Picture], address: int) -> None:
        """Queues the writing of those rows of the input at `address`. Call it in a turn."""
        group: dict[int, tuple[Picture, int]] = {}
        end = 0
        for row, picture in pictures.items():
            if end + picture.cut.nbytes > _PIXEL_BYTES or len(group) == _MOST_AT_ONCE:
                self._develop(recipe, group, address)
                group, end = {}, 0
            group[row] = picture, end
            end += align(picture.cut.nbytes, _ALIGNMENT_BYTES)
        self._develop(recipe, group, address)

    def _develop(self, recipe: Recipe, group: Mapping[int, tuple[Picture, int]], address: int) -> None:
        main, inbound, _ = self._device.queues
        pictures = [picture for picture, _ in group.values()]
        places = [self._pixels + offset for _, offset in group.values()]
        self._vacant.wait()
        if not self._decoder.decode(pictures, places):
            for picture, place in zip(pictures, places, strict=True):
                picture.failed = not self._decoder.decode([picture], [place])
        _, first, second, third = pictures[0].shape
        size = (first, second) if recipe.channels_last else (second, third)
        table = [resample.table_row(recipe, p.cut, offset, row, size) for row, (p, offset) in group.items()]
        main.follow(inbound.mark())
        self._device.write(self._table, np.array(table, np.float64))
        addresses = {"pixels": self._pixels, "table": self._table, "y": address}
        self._device.bind_launch(resample.launch(recipe, len(table), size), addresses)()
        self._vacant = main.mark()


@contextmanager
def open_darkroom(device: Device, decoder: Decoder) -> Iterator[Darkroom]:
    with device.memory(_TABLE_BYTES + _PIXEL_BYTES) as address:
        yield Darkroom(device, decoder, address)
