"""Decoding JPEGs on the device, straight into rows of a program's input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from gpu.device.streams import Event
from gpu.graph.tensors import Array
from gpu.kernels import jpeg_scan, resample
from gpu.kernels.launch import Kernel
from gpu.kernels.resample import MAX_PIXELS, JpegImage, Preprocessing
from gpu.plan.memory import align
from gpu.runtime.context import ExecutionContext
from gpu.runtime.scan_checker import BUFFER_BYTES, MAX_IMAGES, ScanChecker, bytes_to_check, open_scan_checker

_PIXEL_BYTES = 3 * MAX_PIXELS
_TABLE_BYTES = MAX_IMAGES * resample.ROW.size
# Submitting an image to the decoder takes the host 30 µs. From this many, that repays waking another thread.
MIN_BACKGROUND_IMAGES = 8


def kernels_for(preprocessing: Preprocessing) -> set[Kernel]:
    """The kernels that a preprocessor needs for one model."""
    return {resample.launch(preprocessing, 1, (1, 1)).kernel, jpeg_scan.launch(1).kernel}


class JpegDecoder(Protocol):
    def decode(self, images: Sequence[JpegImage], addresses: Sequence[int]) -> bool:
        """Decodes all of them to interleaved RGB, or none. The upload stream waits for that work, but that
        work does not wait for the stream."""


class GpuPreprocessor:
    """Decodes and resizes JPEGs on the GPU. Large batches go in groups, since one buffer holds the pixels.

    `host_table` is page-locked, and has room for the table that `address` starts with.
    """

    def __init__(
        self,
        context: ExecutionContext,
        decoder: JpegDecoder,
        checker: ScanChecker,
        thread: ThreadPoolExecutor,
        address: int,
        host_table: Array,
    ) -> None:
        self._context, self._decoder, self._checker, self._thread = context, decoder, checker, thread
        self._table, self._pixels, self._host_table = address, address + _TABLE_BYTES, host_table
        self._buffer_free = Event()

    def decode(
        self,
        preprocessing: Preprocessing,
        images: Mapping[int, JpegImage],
        address: int,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Queues the writing of those rows of the input at `address`. Hold the device's lock.

        It keeps calling `meanwhile` while another thread is submitting images to the decoder.
        """
        group: dict[int, tuple[JpegImage, int]] = {}
        end = checked = 0
        for row, image in images.items():
            pixel_bytes, check_bytes = align(image.crop.nbytes), bytes_to_check(image)
            if (
                end + pixel_bytes > _PIXEL_BYTES
                or checked + check_bytes > BUFFER_BYTES
                or len(group) == MAX_IMAGES
            ):
                self._decode_group(preprocessing, group, address, meanwhile)
                group, end, checked = {}, 0, 0
            group[row] = image, end
            end, checked = end + pixel_bytes, checked + check_bytes
        self._decode_group(preprocessing, group, address, meanwhile)

    def _decode_group(
        self,
        preprocessing: Preprocessing,
        group: Mapping[int, tuple[JpegImage, int]],
        address: int,
        meanwhile: Callable[[], None] | None,
    ) -> None:
        stream, upload = self._context.stream, self._context.upload_stream
        images = [image for image, _ in group.values()]
        places = [self._pixels + offset for _, offset in group.values()]
        _, first, second, third = images[0].shape
        size = (first, second) if preprocessing.channels_last else (second, third)
        self._buffer_free.synchronize()
        with self._submitting(images, places) as job, self._checker.checking(images):
            table = b"".join(
                [resample.table_row(preprocessing, p.crop, offset, row) for row, (p, offset) in group.items()]
            )
            self._host_table.data[: len(table)] = table
            stream.write(self._table, self._host_table[: len(table)])
            addresses = {"pixels": self._pixels, "table": self._table, "y": address}
            resize = stream.bind_launch(resample.launch(preprocessing, len(images), size), addresses)
            while job and meanwhile:
                meanwhile()
                if job.done():
                    break
            job.result() if job else self._submit(images, places)
        stream.wait_event(upload.record_event())
        # A failed image's pixels may be another caller's, and its outputs may go to a client's region.
        for image, place in zip(images, places, strict=True):
            if image.failed:
                stream.fill(place, 0, image.crop.nbytes)
        resize()
        self._buffer_free = stream.record_event()

    @contextmanager
    def _submitting(
        self, images: Sequence[JpegImage], places: Sequence[int]
    ) -> Iterator[Future[None] | None]:
        """Has the other thread submit a large group. The files may be freed after the block, even if it
        raises, so that thread has finished by then."""
        if len(images) < MIN_BACKGROUND_IMAGES:
            yield None
            return
        job = self._thread.submit(self._submit, images, places)
        try:
            yield job
        finally:
            job.exception()

    def _submit(self, images: Sequence[JpegImage], places: Sequence[int]) -> None:
        if not self._decoder.decode(images, places):
            for image, place in zip(images, places, strict=True):
                image.failed = not self._decoder.decode([image], [place])


@contextmanager
def open_preprocessor(context: ExecutionContext, decoder: JpegDecoder) -> Iterator[GpuPreprocessor]:
    device = context.device
    with (
        device.memory(_TABLE_BYTES + _PIXEL_BYTES) as address,
        device.host_memory(_TABLE_BYTES) as host_table,
        open_scan_checker(device) as checker,
        ThreadPoolExecutor(1, "jpeg", device.make_current) as thread,
    ):
        yield GpuPreprocessor(context, decoder, checker, thread, address, host_table)
