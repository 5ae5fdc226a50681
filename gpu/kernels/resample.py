"""The launch that turns decoded images into a model's input, and the table that it reads."""

import struct
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpu.graph.tensors import Array, Dims
from gpu.kernels.jpeg_scan import Scan
from gpu.kernels.launch import Launch, ceil_div, describe
from gpu.kernels.problems import Operand

# How many pixels each filter reaches to either side, where it does not shrink.
FILTERS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
FIELDS = 23
ROW = struct.Struct(f"{FIELDS}d")
MAX_PIXELS = 4096 * 4096
_BLOCK = 128
# By EXIF orientation: whether the axes swap, and whether the stored rows and columns then run backwards.
_ORIENTATIONS = {
    1: (False, False, False), 2: (False, False, True), 3: (False, True, True), 4: (False, True, False),
    5: (True, False, False), 6: (True, True, False), 7: (True, True, True), 8: (True, False, True),
}  # fmt: skip


@dataclass(frozen=True)
class Preprocessing:
    """How a decoded image becomes a model's input. A level of 0 to 255 becomes `level * factor + shift`.
    `padding` has each channel's value outside the image."""

    dtype: str
    channels: int
    channels_last: bool
    bgr: bool
    filter: str
    factors: tuple[float, ...]
    shifts: tuple[float, ...]
    antialias: bool = True
    padding: tuple[float, ...] = (0.0,)

    @cached_property
    def channel_fields(self) -> tuple[float, ...]:
        """The end of each row of the table: three factors, three shifts and three values for padding."""
        return (self.factors * 3)[:3] + (self.shifts * 3)[:3] + (self.padding * 3)[:3]


class Crop(NamedTuple):
    """An image's stored size and EXIF orientation, the box that is kept of it once it is upright, and the
    window of the input that this box fills."""

    width: int
    height: int
    orientation: int
    left: float
    top: float
    right: float
    bottom: float
    window_left: int
    window_top: int
    window_width: int
    window_height: int

    @property
    def nbytes(self) -> int:
        return 3 * self.width * self.height


@dataclass(eq=False, slots=True)
class JpegImage:
    """A JPEG file at `address`, in place of a one-row input of this `shape`. It has a `scan` if that is yet
    to be checked. If decoding `failed`, the row is black."""

    jpeg: Array
    address: int
    crop: Crop
    shape: Dims
    scan: Scan | None = None
    failed: bool = False


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if _ORIENTATIONS[orientation][0] else (width, height)


def table_row(preprocessing: Preprocessing, crop: Crop, offset: int, row: int) -> bytes:
    """The table's entry for the image at `offset` among the pixels, which becomes that `row` of the input."""
    width, height, orientation, left, top, right, bottom, x, y, window_width, window_height = crop
    (swapped, rows_flipped, columns_flipped), pitch = _ORIENTATIONS[orientation], 3 * width
    offset += rows_flipped * (height - 1) * pitch + columns_flipped * (pitch - 3)
    rows, columns = (height, -pitch if rows_flipped else pitch), (width, -3 if columns_flipped else 3)
    down, across = (columns, rows) if swapped else (rows, columns)
    return ROW.pack(
        offset, row,
        *down, top, (bottom - top) / window_height, y, window_height,
        *across, left, (right - left) / window_width, x, window_width,
        *preprocessing.channel_fields,
    )  # fmt: skip


@lru_cache(1024)
def launch(preprocessing: Preprocessing, count: int, size: tuple[int, int]) -> Launch:
    operands = {"pixels": "uint8", "table": "float64", "y": preprocessing.dtype}
    constants = {
        "FILTER": preprocessing.filter,
        "REACH": FILTERS[preprocessing.filter],
        "ANTIALIAS": preprocessing.antialias,
        "CHANNELS": preprocessing.channels,
        "CHANNELS_LAST": preprocessing.channels_last,
        "REVERSED": preprocessing.bgr and preprocessing.channels == 3,
        "FIELDS": FIELDS,
        "BLOCK": _BLOCK,
    }
    return describe(
        "resample",
        ".resample.resample",
        (ceil_div(size[0] * size[1], _BLOCK), count),
        {role: Operand((0,), dtype) for role, dtype in operands.items()},
        {"height": size[0], "width": size[1]},
        constants,  # type: ignore[arg-type]
        rereads=True,
    )
