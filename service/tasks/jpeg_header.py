"""A baseline JPEG's segments, as far as the GPU needs them to check its scan."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Array
from gpu.kernels.jpeg_scan import MAX_FILE_BYTES, Scan
from gpu.kernels.launch import ceil_div

# A camera writes about a dozen segments before the scan, and a few more for a large profile or depth map.
_MAX_SEGMENTS, _MAX_HEADER_BYTES = 128, 1 << 20
_BASELINE, _HUFFMAN, _QUANTIZATION, _RESTARTS, _METADATA = 0xC0, 0xC4, 0xDB, 0xDD, 0xE1
_SCAN, _END = 0xDA, 0xD9
# A comment, and the application segments.
_HARMLESS = {0xFE, *range(0xE0, 0xF0)}
# A Huffman table's class and number, in the order of a Scan's four.
_SLOTS = (0x00, 0x01, 0x10, 0x11)
_MAX_DC_BITS = 15
# The GPU's threads cannot find their place within a flat area, so a file with much of that is slow there.
_MIN_BLOCK_BYTES = 3


class Header(NamedTuple):
    """The segments before a scan. `frame` and `scan` are the contents of SOF0 and SOS, and `huffman` has
    where each DHT's contents start and end."""

    frame: bytes
    scan: bytes
    scan_start: int
    huffman: list[tuple[int, int]]
    quantization: set[int]
    has_restarts: bool
    has_metadata: bool


def baseline_header(data: memoryview) -> Header | None:
    """Returns None unless the file is baseline, with 8-bit samples and tables, and all its components in the
    first scan. Raises IndexError or ValueError if it is cut off."""
    huffman: list[tuple[int, int]] = []
    frame, quantization, has_restarts, has_metadata, end = b"", set[int](), False, False, 2
    for _ in range(_MAX_SEGMENTS if bytes(data[:2]) == b"\xff\xd8" else 0):
        if data[end] != 0xFF or end >= _MAX_HEADER_BYTES:
            break
        marker, start, end = data[end + 1], end + 4, end + 2 + (data[end + 2] << 8 | data[end + 3])
        if marker == _SCAN:
            header = Header(
                frame, bytes(data[start:end]), end, huffman, quantization, has_restarts, has_metadata
            )
            return header if frame[0] == 8 and header.scan[0] == frame[5] else None
        if marker == _BASELINE:
            frame = bytes(data[start:end])
        elif marker == _HUFFMAN:
            huffman.append((start, end))
        elif marker == _QUANTIZATION and max(numbers := data[start:end:65]) < 16:
            quantization.update(numbers)
        elif marker == _RESTARTS:
            has_restarts = True
        elif marker in _HARMLESS:
            has_metadata |= marker == _METADATA
        else:
            break
    return None


def scan_to_check(file: Array, header: Header) -> Scan | None:
    """The scan, if it is one that the GPU checks, and if all but its codes are in order."""
    frame, scan, start = header.frame, header.scan, header.scan_start
    if len(file) > MAX_FILE_BYTES or header.has_restarts or not header.quantization.issuperset(frame[8::3]):
        return None
    if not (mcu := _mcu(frame[6:], scan)) or not (tables := _tables(file, header, scan[2:-3:2])):
        return None
    after = np.flatnonzero(file[start:-1] == 0xFF) + (start + 1)
    if not len(markers := after[file[after] != 0]) or file[markers[0]] != _END:
        return None
    across, down, mcu_blocks, selectors = mcu
    end, height, width = int(markers[0]) - 1, int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    blocks = mcu_blocks * ceil_div(height, 8 * down) * ceil_div(width, 8 * across)
    is_dense = end - start >= _MIN_BLOCK_BYTES * blocks
    return Scan(start, end, blocks, mcu_blocks, selectors, *tables) if is_dense else None


@lru_cache(64)
def _mcu(components: bytes, scan: bytes) -> tuple[int, int, int, int] | None:
    """An MCU's luma blocks across and down, all its blocks, and a Scan's selectors."""
    luma, *chroma = components[1::3]
    is_sequential = scan[-3:] == b"\0\x3f\0" and scan[1:-3:2] == components[::3]
    if not is_sequential or luma not in ((0x11, 0x21, 0x22) if chroma == [0x11, 0x11] else (0x11,)):
        return None
    across, down = divmod(luma, 16)
    tables = scan[2:3] * (across * down) + scan[4:-3:2]
    if any(each & 0xEE for each in tables) or any(each != 0x11 for each in chroma):
        return None
    selectors = sum((each >> 4 | (2 + each % 16) << 2) << 4 * block for block, each in enumerate(tables))
    return across, down, len(tables), selectors


def _tables(file: Array, header: Header, used: bytes) -> list[int] | None:
    """The offsets of a Scan's four tables. Any table stands in for one that is not `used`."""
    data, offsets = file.data, {}
    for at, end in header.huffman:
        while at < end:
            if not (count := _code_count(bytes(data[at + 1 : at + 17]))):
                return None
            if data[at] in _SLOTS[:2] and max(data[at + 17 : at + 17 + count]) > _MAX_DC_BITS:
                return None
            offsets[data[at]], at = at + 1, at + 17 + count
    if not all(each >> 4 in offsets and 0x10 + each % 16 in offsets for each in used):
        return None
    return [offsets.get(slot, header.huffman[0][0] + 1) for slot in _SLOTS]


@lru_cache(64)
def _code_count(lengths: bytes) -> int:
    """How many codes a table has, from its count for each length, or 0 if they do not fit."""
    return sum(lengths) * (sum(count << 15 - index for index, count in enumerate(lengths)) < 1 << 16)
