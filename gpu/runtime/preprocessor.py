"""Decoding JPEGs on the device, straight into rows of a program's input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from gpu.device.streams import Event
from gpu.kernels import resample
from gpu.kernels.resample import MAX_PIXELS, JpegImage, Preprocessing
from gpu.plan.memory import align
from gpu.runtime.context import ExecutionContext

_PIXEL_BYTES = 3 * MAX_PIXELS
_MAX_GROUP = 256
_TABLE_BYTES = _MAX_GROUP * resample.FIELDS * 8


class JpegDecoder(Protocol):
    def decode(self, images: Sequence[JpegImage], addresses: Sequence[int]) -> bool:
        """Decodes all of them to interleaved RGB, or none. The upload stream waits for that work, but that
        work does not wait for the stream."""


class GpuPreprocessor:
    """Decodes and resizes JPEGs on the GPU. Large batches go in groups, since one buffer holds the pixels."""

    def __init__(self, context: ExecutionContext, decoder: JpegDecoder, address: int) -> None:
        self._context, self._decoder = context, decoder
        self._table, self._pixels = address, address + _TABLE_BYTES
        self._buffer_free = Event()

    def decode(self, preprocessing: Preprocessing, images: Mapping[int, JpegImage], address: int) -> None:
        """Queues the writing of those rows of the input at `address`. Hold the device's lock."""
        group: dict[int, tuple[JpegImage, int]] = {}
        end = 0
        for row, image in images.items():
            if end + image.crop.nbytes > _PIXEL_BYTES or len(group) == _MAX_GROUP:
                self._decode_group(preprocessing, group, address)
                group, end = {}, 0
            group[row] = image, end
            end += align(image.crop.nbytes)
        self._decode_group(preprocessing, group, address)

    def _decode_group(
        self, preprocessing: Preprocessing, group: Mapping[int, tuple[JpegImage, int]], address: int
    ) -> None:
        stream, upload = self._context.stream, self._context.upload_stream
        images = [image for image, _ in group.values()]
        places = [self._pixels + offset for _, offset in group.values()]
        self._buffer_free.synchronize()
        if not self._decoder.decode(images, places):
            for image, place in zip(images, places, strict=True):
                image.failed = not self._decoder.decode([image], [place])
        _, first, second, third = images[0].shape
        size = (first, second) if preprocessing.channels_last else (second, third)
        table = [resample.table_row(preprocessing, p.crop, offset, row) for row, (p, offset) in group.items()]
        stream.wait_event(upload.record_event())
        stream.write(self._table, np.array(table, np.float64))
        addresses = {"pixels": self._pixels, "table": self._table, "y": address}
        stream.bind_launch(resample.launch(preprocessing, len(table), size), addresses)()
        self._buffer_free = stream.record_event()


@contextmanager
def open_preprocessor(context: ExecutionContext, decoder: JpegDecoder) -> Iterator[GpuPreprocessor]:
    with context.device.memory(_TABLE_BYTES + _PIXEL_BYTES) as address:
        yield GpuPreprocessor(context, decoder, address)
