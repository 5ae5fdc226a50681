"""The executor, which launches batches without waiting, so that one's copies overlap another's kernels.

    upload stream      upload 1    upload 2          upload 3
    stream                     in, graph 1, out  in, graph 2, out
    download stream                              download 1        download 2

A graph overwrites the activation arena, which holds its inputs and outputs. So what is copied meanwhile lies
in a staging buffer, and "in" and "out" are copies on the device.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gpu.device.streams import Event
from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage, Preprocessing
from gpu.plan.program import staging_bytes
from gpu.runtime.context import ExecutionContext
from gpu.runtime.finite import scan_outputs
from gpu.runtime.loaded_program import BatchCopy, BatchItem, LoadedProgram, to_device, to_host, with_starts
from gpu.runtime.preprocessor import GpuPreprocessor

MAX_IN_FLIGHT = 2


@dataclass(frozen=True)
class PendingBatch:
    """A batch that has been launched. Its inputs and outputs must stay where they are until it finishes."""

    finished: Event
    non_finite: Array | None = None

    def wait(self) -> bool:
        """Waits for the outputs, and returns whether they are known to be finite."""
        self.finished.synchronize()
        return self.non_finite is not None and not self.non_finite[0]


class Executor:
    """Launches batches in one execution context. `flags` is page-locked, for the scans of their outputs."""

    def __init__(self, context: ExecutionContext, flags: Array, preprocessor: GpuPreprocessor | None) -> None:
        self._context, self.preprocessor = context, preprocessor
        self._flags = itertools.cycle([flags[index : index + 1] for index in range(MAX_IN_FLIGHT)])
        self._input_staging_free = self._output_staging_free = Event()

    def launch(
        self,
        loaded: LoadedProgram,
        batch: Sequence[BatchItem],
        preprocessing: Preprocessing | None,
        is_behind: bool,
        meanwhile: Callable[[], None] | None = None,
    ) -> PendingBatch:
        """Queues a batch's upload, graph and download. Hold the device's lock.

        Only a batch that `is_behind` another has anything to overlap its upload with. While it would
        otherwise wait for the JPEG decoder, it calls `meanwhile`, which must launch nothing.
        """
        program, stream = loaded.program, self._context.stream
        if is_behind and staging_bytes(program.inputs):
            self._upload_staged(loaded.uploads(batch))
        else:
            stream.copy(to_device(loaded.uploads(batch)))
        self._decode_images(preprocessing, loaded, batch, meanwhile)
        downloads = loaded.downloads(batch, loaded.execute(batch))
        flag, rows = None, sum(item.rows or 0 for item in batch) or None
        if scan_outputs(loaded, rows):
            flag = next(self._flags)
            stream.copy([(flag.ctypes.data, loaded.context.workspace_address, flag.nbytes)])
        if staging_bytes(program.outputs):
            return PendingBatch(self._download_staged(downloads), flag)
        stream.copy(to_host(downloads))
        return PendingBatch(stream.record_event(), flag)

    def _decode_images(
        self,
        preprocessing: Preprocessing | None,
        loaded: LoadedProgram,
        batch: Sequence[BatchItem],
        meanwhile: Callable[[], None] | None,
    ) -> None:
        for name, port in loaded.program.inputs.items():
            rows = ((start, item.inputs[name]) for start, item in with_starts(batch))
            images = {row: x for row, x in rows if isinstance(x, JpegImage)}
            if images and preprocessing and self.preprocessor and port.place:
                self.preprocessor.decode(preprocessing, images, loaded.address(port.place), meanwhile)
                continue
            for image in images.values():
                image.failed = True

    def _upload_staged(self, copies: Sequence[BatchCopy]) -> None:
        stream, upload = self._context.stream, self._context.upload_stream
        if pairs := _staged(copies, self._context.input_staging.address):
            upload.wait_event(self._input_staging_free)
            upload.copy(to_device(staged for _, staged in pairs))
            stream.wait_event(upload.record_event())
            stream.copy([(real.address, staged.address, real.nbytes) for real, staged in pairs])
            self._input_staging_free = stream.record_event()

    def _download_staged(self, copies: Sequence[BatchCopy]) -> Event:
        stream, download = self._context.stream, self._context.download_stream
        pairs = _staged(copies, self._context.output_staging.address)
        stream.wait_event(self._output_staging_free)
        stream.copy([(staged.address, real.address, real.nbytes) for real, staged in pairs])
        download.wait_event(stream.record_event())
        download.copy(to_host(staged for _, staged in pairs))
        self._output_staging_free = download.record_event()
        return self._output_staging_free


@contextmanager
def open_executor(
    context: ExecutionContext, preprocessor: GpuPreprocessor | None = None
) -> Iterator[Executor]:
    with context.device.host_memory(4 * MAX_IN_FLIGHT) as flags:
        yield Executor(context, flags.view(np.int32), preprocessor)


def _staged(copies: Sequence[BatchCopy], address: int) -> list[tuple[BatchCopy, BatchCopy]]:
    """Each copy that has anything to move, and the same at its place in a staging buffer."""
    moving = [copy for copy in copies if copy.parts]
    places = itertools.accumulate((copy.nbytes for copy in moving), initial=address)
    return [(real, BatchCopy(place, real.parts)) for real, place in zip(moving, places, strict=False)]
