"""Turns an image file into an input tensor on the CPU, within the worker's budget of memory."""

import asyncio
from contextvars import copy_context

import numpy as np
from PIL import Image

from gpu.graph.tensors import Array
from service.config.image import ImageLimits, ImageSettings
from service.config.units import format_size
from service.protocol.errors import over_limit
from service.tasks.images import ImageFile
from service.tasks.preprocess import ImageInput, crop_box, normalised
from service.worker.state import LONG_WORK_BYTES, WorkerState

# An image that needs no more than this is decoded at once. The number of threads bounds those.
_SMALL_BYTES = 32 << 20


async def image_tensor(
    state: WorkerState, data: memoryview, target: ImageInput, settings: ImageSettings
) -> Array:
    """Decodes and preprocesses an image. It is judged by its header first, and a large one waits for
    memory."""
    limits, budget = state.settings.image_limits, state.image_budget

    def tensor_or_cost() -> Array | int:
        file = ImageFile(bytes(data), limits)
        if (nbytes := _peak_bytes(file, target, settings, limits)) > budget.capacity_bytes:
            what = f"decoding the image of {file.size[0]}×{file.size[1]} takes {format_size(nbytes)}"
            advice = "send a smaller one, or a baseline JPEG"
            raise over_limit(what, format_size(budget.capacity_bytes), "--image-memory", advice)
        return nbytes if nbytes > _SMALL_BYTES else _tensor(file, target, settings, limits)

    if not isinstance(
        nbytes := await state.compute(tensor_or_cost, is_long=len(data) > LONG_WORK_BYTES), int
    ):
        return nbytes
    await budget.acquire(nbytes)
    loop = asyncio.get_running_loop()
    job = state.long_threads.submit(
        copy_context().run, lambda: _tensor(ImageFile(bytes(data), limits), target, settings, limits)
    )
    # The memory is in use until the thread ends, even if the request is cancelled sooner.
    job.add_done_callback(lambda _: loop.call_soon_threadsafe(budget.release, nbytes))
    return await asyncio.wrap_future(job)


def _peak_bytes(file: ImageFile, target: ImageInput, settings: ImageSettings, limits: ImageLimits) -> int:
    """The memory for the decoded image, for it with its rows resized, and for the tensor and its pixels."""
    (height, width), _ = crop_box(file.size, target, settings, limits)
    tensor_bytes = target.batch * target.channels * height * width * np.dtype(target.dtype).itemsize
    return file.decoding_bytes + 4 * width * file.size[1] + 10 * height * width + tensor_bytes


def _tensor(file: ImageFile, target: ImageInput, settings: ImageSettings, limits: ImageLimits) -> Array:
    file.load()
    (height, width), box = crop_box(file.size, target, settings, limits)
    resample, mode = Image.Resampling[settings.resample.upper()], "L" if target.channels == 1 else "RGB"
    return normalised(file.resized((width, height), resample, box, mode), target, settings)
