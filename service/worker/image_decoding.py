"""Turns an image file into a model's inputs: a JPEG for the GPU to decode, or a tensor that is made on the
CPU within the worker's budget of memory."""

import asyncio
import math
from contextvars import copy_context
from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage
from service.config.image import ImageLimits, ImageSettings
from service.config.units import format_size
from service.ipc.view import ServedModel
from service.protocol.errors import over_limit
from service.tasks import jpeg
from service.tasks.answers import image_input_of
from service.tasks.geometry import Geometry, fit
from service.tasks.images import ImageFile
from service.tasks.preprocess import ImageInput, prepared, tensor_shape
from service.worker.state import LONG_WORK_BYTES, WorkerState

# An image that needs no more than this is decoded at once. The number of threads bounds those.
_SMALL_BYTES = 32 << 20
# Checking this much JPEG takes a millisecond or two: too long for the event loop.
_LARGE_JPEG_BYTES = 200_000


class PreparedImage(NamedTuple):
    """The value of a model's image input, and where the image lies in it."""

    value: Array | JpegImage
    geometry: Geometry


class ImageDecoder:
    """Prepares one request's images for a model. Raises InputError if the model takes none."""

    def __init__(self, state: WorkerState, model: ServedModel) -> None:
        self._state, self._limits, self._uses_gpu = state, state.settings.image_limits, model.decodes_jpeg
        self.target, self._settings = image_input_of(model.description), model.description.image

    async def prepare(self, data: memoryview) -> PreparedImage:
        """Leaves a JPEG to the GPU where that can decode it, and otherwise decodes the file here."""
        if self._uses_gpu and (
            found := await self._state.compute(
                lambda: jpeg.for_gpu(data, self.target, self._settings, self._limits),
                len(data) > _LARGE_JPEG_BYTES,
            )
        ):
            return PreparedImage(*found)
        return await self.decode(data)

    async def decode(self, data: memoryview) -> PreparedImage:
        """Decodes and preprocesses a file. It is judged by its header first, and a large one waits for
        memory."""
        state, budget = self._state, self._state.image_budget

        def image_or_cost() -> PreparedImage | int:
            file, _, nbytes = self._judged(data)
            return (
                nbytes if nbytes > _SMALL_BYTES else _decoded(file, self.target, self._settings, self._limits)
            )

        if not isinstance(
            nbytes := await state.compute(image_or_cost, is_long=len(data) > LONG_WORK_BYTES), int
        ):
            return nbytes
        await budget.acquire(nbytes)
        loop = asyncio.get_running_loop()
        job = state.long_threads.submit(
            copy_context().run,
            lambda: _decoded(ImageFile(bytes(data), self._limits), self.target, self._settings, self._limits),
        )
        # The memory is in use until the thread ends, even if the request is cancelled sooner.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(budget.release, nbytes))
        return await asyncio.wrap_future(job)

    def layout(self, data: memoryview) -> Geometry:
        """The geometry that a file's header gives. Raises as `decode` does for all but damaged pixels."""
        return self._judged(data)[1]

    def tensor_bytes(self, geometry: Geometry) -> int:
        return math.prod(tensor_shape(self.target, geometry.size)) * np.dtype(self.target.dtype).itemsize

    def _judged(self, data: memoryview) -> tuple[ImageFile, Geometry, int]:
        """Opens a file. Its cost is the memory for the decoded image, for it with its rows resized, and for
        the tensor and its pixels. Raises a 413 if that is over the budget."""
        file, capacity_bytes = ImageFile(bytes(data), self._limits), self._state.image_budget.capacity_bytes
        height, width = (geometry := fit(file.size, self.target.size, self._settings, self._limits)).size
        tensors = 1 if geometry.window[2:] == (width, height) else 2
        nbytes = file.decoding_bytes + 4 * width * file.size[1] + 10 * height * width
        if (nbytes := nbytes + tensors * self.tensor_bytes(geometry)) > capacity_bytes:
            what = f"decoding the image of {file.size[0]}×{file.size[1]} takes {format_size(nbytes)}"
            advice = "send a smaller one, or a baseline JPEG"
            raise over_limit(what, format_size(capacity_bytes), "--image-memory", advice)
        return file, geometry, nbytes


def _decoded(
    file: ImageFile, target: ImageInput, settings: ImageSettings, limits: ImageLimits
) -> PreparedImage:
    file.load()
    geometry = fit(file.size, target.size, settings, limits)
    return PreparedImage(prepared(file, geometry, target, settings), geometry)
