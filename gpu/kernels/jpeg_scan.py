"""The launch that checks whether JPEGs' scans are whole, and the table that it reads."""

import struct
from functools import cache
from typing import NamedTuple

from gpu.kernels.launch import Launch, describe
from gpu.kernels.problems import Operand

MAX_FILE_BYTES = 512 << 10
_ENTRIES, _LANES = 4096, 256
# This bounds a launch's time. A photo of 500×375 takes a tenth of it.
_MAX_SYMBOLS = 16384


class Scan(NamedTuple):
    """Where a baseline JPEG's one scan lies in its file, and what it must hold. It has no markers.

    `selectors` has four bits for each block of an MCU: the numbers of its DC table and of its AC table, among
    the four whose offsets follow.
    """

    start: int
    end: int
    blocks: int
    mcu_blocks: int
    selectors: int
    dc_0: int
    dc_1: int
    ac_0: int
    ac_1: int


# A row of the table has the offsets of a file and of its scratch memory, and then its Scan.
FIELDS = 2 + len(Scan._fields)
ROW = struct.Struct(f"{FIELDS}i")


def scratch_bytes(scan: Scan) -> int:
    """The memory for a file's four lookup tables, its bits, and the words that are read past them."""
    return 8 * _ENTRIES + scan.end - scan.start + 16


@cache
def launch(count: int) -> Launch:
    operands = {"buffer": "uint8", "table": "int32", "counts": "int32"}
    return describe(
        "jpeg_scan",
        ".jpeg_scan.count_blocks",
        (count,),
        {role: Operand((0,), dtype) for role, dtype in operands.items()},
        {},
        {"FIELDS": FIELDS, "ENTRIES": _ENTRIES, "LANES": _LANES, "MAX_SYMBOLS": _MAX_SYMBOLS},
        warps=_LANES // 32,
        rereads=True,
    )
