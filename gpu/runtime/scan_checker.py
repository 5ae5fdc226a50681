"""Checking JPEGs' scans on the device, while its JPEG engines decode them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gpu.device.interface import Device
from gpu.device.streams import Stream
from gpu.graph.tensors import Array
from gpu.kernels import jpeg_scan
from gpu.kernels.resample import JpegImage
from gpu.plan.memory import align

MAX_IMAGES, BUFFER_BYTES = 256, 12 << 20
_COUNTS_BYTES, _TABLE_BYTES = 4 * MAX_IMAGES, MAX_IMAGES * jpeg_scan.ROW.size


def bytes_to_check(image: JpegImage) -> int:
    """An image's share of BUFFER_BYTES: its file, and then the kernel's scratch."""
    return align(image.scan.end) + align(jpeg_scan.scratch_bytes(image.scan)) if image.scan else 0


class ScanChecker:
    """Finds the JPEGs whose scans are short or have an invalid code, on a stream of its own. nvJPEG reports
    neither, and leaves an earlier image's pixels where the data has run out.

    `host` is page-locked, and has room for the counts and the table that `address` starts with.
    """

    def __init__(self, stream: Stream, address: int, host: Array) -> None:
        self._stream, self._counts, self._table = stream, address, address + _COUNTS_BYTES
        self._buffer = self._table + _TABLE_BYTES
        self._host_counts, self._host_table = host[:_COUNTS_BYTES].view(np.int32), host[_COUNTS_BYTES:]

    @contextmanager
    def checking(self, images: Sequence[JpegImage]) -> Iterator[None]:
        """Checks those that have a `scan` while the block runs, and then marks the damaged ones as failed."""
        stream, scans = self._stream, [(image, image.scan) for image in images if image.scan]
        if not scans:
            yield
            return
        rows, copies, end = [], [], 0
        for image, scan in scans:
            rows.append(jpeg_scan.ROW.pack(end, end + align(scan.end), *scan))
            copies.append((self._buffer + end, image.address, scan.end))
            end += bytes_to_check(image)
        table = b"".join(rows)
        self._host_table.data[: len(table)] = table
        stream.copy([*copies, (self._table, self._host_table.ctypes.data, len(table))])
        addresses = {"buffer": self._buffer, "table": self._table, "counts": self._counts}
        stream.bind_launch(jpeg_scan.launch(len(scans)), addresses)()
        stream.read(self._counts, counts := self._host_counts[: len(scans)])
        try:
            yield
        finally:
            stream.synchronize()
        for (image, scan), count in zip(scans, counts.tolist(), strict=True):
            image.failed |= count < scan.blocks


@contextmanager
def open_scan_checker(device: Device) -> Iterator[ScanChecker]:
    with (
        device.memory(_COUNTS_BYTES + _TABLE_BYTES + BUFFER_BYTES) as address,
        device.host_memory(_COUNTS_BYTES + _TABLE_BYTES) as host,
        device.stream() as stream,
    ):
        yield ScanChecker(stream, address, host)
