"""Checking JPEGs' scans on the device, while its JPEG engines decode them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gpu.device.interface import Device
from gpu.device.streams import Stream
from gpu.kernels import jpeg_scan
from gpu.kernels.resample import JpegImage
from gpu.plan.memory import align

MAX_IMAGES, BUFFER_BYTES = 256, 12 << 20
_COUNTS_BYTES, _TABLE_BYTES = 4 * MAX_IMAGES, 4 * MAX_IMAGES * jpeg_scan.FIELDS


def bytes_to_check(image: JpegImage) -> int:
    """An image's share of BUFFER_BYTES."""
    return align(image.scan.end) + align(jpeg_scan.scratch_bytes(image.scan)) if image.scan else 0


class ScanChecker:
    """Finds the JPEGs whose scans are short or have an invalid code, on a stream of its own. nvJPEG reports
    neither, and leaves an earlier image's pixels where the data has run out."""

    def __init__(self, stream: Stream, address: int) -> None:
        self._stream, self._counts, self._table = stream, address, address + _COUNTS_BYTES
        self._buffer = self._table + _TABLE_BYTES

    @contextmanager
    def checking(self, images: Sequence[JpegImage]) -> Iterator[None]:
        """Checks those that have a `scan` while the block runs, and then marks the damaged ones as failed."""
        stream, scans = self._stream, [(image, image.scan) for image in images if image.scan]
        table, copies, end = [], [], 0
        for image, scan in scans:
            table.append((end, end + align(scan.end), *scan))
            copies.append((self._buffer + end, image.address, scan.end))
            end += bytes_to_check(image)
        if scans:
            stream.write(self._table, np.array(table, np.int32))
            stream.copy(copies)
            addresses = {"buffer": self._buffer, "table": self._table, "counts": self._counts}
            stream.bind_launch(jpeg_scan.launch(len(scans)), addresses)()
        yield
        if scans:
            stream.read(self._counts, counts := np.empty(len(scans), np.int32))
            stream.synchronize()
            for (image, scan), count in zip(scans, counts.tolist(), strict=True):
                image.failed |= count < scan.blocks


@contextmanager
def open_scan_checker(device: Device) -> Iterator[ScanChecker]:
    with device.memory(_COUNTS_BYTES + _TABLE_BYTES + BUFFER_BYTES) as address, device.stream() as stream:
        yield ScanChecker(stream, address)
