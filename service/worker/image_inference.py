"""Runs a model on a request's image files."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array
from gpu.kernels.resample import JpegImage
from service.config.units import format_size
from service.ipc import counters
from service.ipc.view import ServedModel
from service.protocol.encoded_images import check_count
from service.protocol.errors import RequestError, UndecodableError, over_limit
from service.protocol.requests import ParsedRequest
from service.tasks.geometry import Geometry
from service.tasks.preprocess import companions
from service.worker.image_decoding import ImageDecoder, PreparedImage
from service.worker.inference import InferenceRequest
from service.worker.state import LONG_WORK_BYTES, WorkerState

T = TypeVar("T")
Tensors = dict[str, Array]
# Takes an image's index, its outputs and its geometry. The outputs are valid until it returns.
Consumer = Callable[[int, Tensors, Geometry], Awaitable[None]]
# A request's images are prepared in groups whose tensors take no more than this.
_GROUP_BYTES = 64 << 20


class ImageInference:
    """One request's images on their way through a model. `request` has everything but the inputs, and
    `options` go to `InferenceRequest.infer`. Raises InputError if the model takes no images."""

    def __init__(
        self,
        state: WorkerState,
        inference: InferenceRequest,
        model: ServedModel,
        request: ParsedRequest,
        **options: Any,
    ) -> None:
        self._state, self._inference, self._model, self._request = state, inference, model, request
        self._decoder, self._options = ImageDecoder(state, model), options

    async def run_one(self, file: memoryview) -> tuple[Tensors, Geometry]:
        """The outputs for one image, and its geometry."""
        return await self._run_one(self._inference, file, await self._decoder.prepare(file))

    async def run_as_rows(self, files: Sequence[memoryview]) -> Tensors:
        """The outputs for these images as the rows of one input. Several are all decoded on the CPU."""
        if len(files) == 1:
            return (await self.run_one(files[0]))[0]
        layouts, target = await self._layouts(files), self._decoder.target
        if not target.batch or _batch_axis(self._model, target.name) not in (-1, len(files)):
            raise InputError(
                f"the model does not take {len(files)} images at once; send one, or use /predict"
            )
        self._require_one_size(layouts)
        nbytes, limit_bytes = (
            sum(map(self._decoder.tensor_bytes, layouts)),
            4 * self._state.settings.max_body_size,
        )
        if nbytes > limit_bytes:
            what = f"the images take {format_size(nbytes)} as tensors"
            raise over_limit(
                what, format_size(limit_bytes), "four times --max-body-size", "send fewer, or use /predict"
            )
        self._inference.charge(nbytes)
        images = await self._each(self._decoder.decode, files, range(len(files)))
        self._require_one_size([image.geometry for image in images])
        return await self._run_tensors(self._inference, images)

    async def run_each(self, files: Sequence[memoryview], consume: Consumer) -> None:
        """Gives each image's outputs to `consume`, in any order. Images of one size run in batches, and each
        batch's memory is free before the next group is prepared."""
        if len(files) == 1:
            await consume(0, *await self.run_one(files[0]))
            return
        for indices in self._groups(await self._layouts(files)):
            images = dict(zip(indices, await self._each(self._decoder.prepare, files, indices), strict=True))
            batches: defaultdict[object, dict[int, PreparedImage]] = defaultdict(dict)
            for index, image in images.items():
                # The engine batches JPEGs, each of which is a request of its own.
                is_alone = isinstance(image.value, JpegImage) or not self._model.mergeable
                batches[index if is_alone else image.geometry.size][index] = image
            await _together(self._run_batch(files, batch, consume) for batch in batches.values())

    async def _run_batch(
        self, files: Sequence[memoryview], batch: Mapping[int, PreparedImage], consume: Consumer
    ) -> None:
        with self._inference.part() as part:
            if len(batch) == 1:
                [(index, image)] = batch.items()
                with _naming(index):
                    await consume(index, *await self._run_one(part, files[index], image))
                return
            outputs = await self._run_tensors(part, list(batch.values()))
            for row, (index, image) in enumerate(batch.items()):
                with _naming(index):
                    await consume(
                        index, {name: y[row : row + 1] for name, y in outputs.items()}, image.geometry
                    )

    async def _run_one(
        self, inference: InferenceRequest, file: memoryview, image: PreparedImage
    ) -> tuple[Tensors, Geometry]:
        if isinstance(image.value, JpegImage):
            with suppress(UndecodableError):
                outputs = await self._infer(inference, self._inputs(image))
                inference.count(counters.GPU_IMAGES)
                return outputs, image.geometry
            image = await self._decoder.decode(file)
        return await self._run_tensors(inference, [image]), image.geometry

    async def _run_tensors(self, inference: InferenceRequest, images: Sequence[PreparedImage]) -> Tensors:
        inference.count(counters.CPU_IMAGES, len(images))
        first, *others = rows = list(map(self._inputs, images))

        def joined() -> dict[str, Any]:
            return {name: np.concatenate([inputs[name][:1] for inputs in rows]) for name in first}

        return await self._infer(inference, await self._state.compute(joined) if others else first)

    def _inputs(self, image: PreparedImage) -> dict[str, Any]:
        target = self._decoder.target
        return {target.name: image.value, **companions(target, image.geometry)}

    async def _infer(self, inference: InferenceRequest, inputs: Mapping[str, Array | JpegImage]) -> Tensors:
        inputs = {**self._model.interface.config.defaults, **inputs, **self._request.inputs}
        return await inference.infer(self._model, replace(self._request, inputs=inputs), **self._options)

    async def _layouts(self, files: Sequence[memoryview]) -> list[Geometry]:
        """Reads every file's header, so that a request is refused before any of its images is decoded."""
        check_count(len(files), self._state.settings.max_request_images)

        def layout(index: int) -> Geometry:
            with _naming(index):
                return self._decoder.layout(files[index])

        is_long = sum(map(len, files)) > LONG_WORK_BYTES
        return await self._state.compute(lambda: list(map(layout, range(len(files)))), is_long=is_long)

    def _groups(self, layouts: Sequence[Geometry]) -> Iterator[list[int]]:
        """The images' indices in groups of at most a batch, with those of one size together."""
        group, nbytes = list[int](), 0
        for index in sorted(range(len(layouts)), key=lambda index: layouts[index].size):
            own_bytes = self._decoder.tensor_bytes(layouts[index])
            if group and (len(group) >= self._model.max_rows or nbytes + own_bytes > _GROUP_BYTES):
                yield group
                group, nbytes = [], 0
            group.append(index)
            nbytes += own_bytes
        yield group

    @staticmethod
    async def _each(
        prepare: Callable[[memoryview], Awaitable[PreparedImage]],
        files: Sequence[memoryview],
        indices: Iterable[int],
    ) -> list[PreparedImage]:
        async def one(index: int) -> PreparedImage:
            with _naming(index):
                return await prepare(files[index])

        return await _together(map(one, indices))

    @staticmethod
    def _require_one_size(layouts: Sequence[Geometry]) -> None:
        if len(sizes := dict.fromkeys(f"{each.x.size}×{each.y.size}" for each in layouts)) > 1:
            first, second, *_ = sizes
            raise InputError(
                f"the images become inputs of {first} and of {second}, which cannot be rows of one tensor; "
                "send each alone, or use /predict"
            )


def _batch_axis(model: ServedModel, name: str) -> int:
    return next((spec.dims or (0,))[0] for spec in model.interface.signature.inputs if spec.name == name)


@contextmanager
def _naming(index: int) -> Iterator[None]:
    """Says in an error which of several images it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"image {index}: {error}") from None
    except RequestError as error:
        raise RequestError(error.status, f"image {index}: {error}", error.outcome) from None


async def _together(jobs: Iterable[Coroutine[None, None, T]]) -> list[T]:
    """Runs the jobs at once. The first error cancels the others, and is raised once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def run_request(
    state: WorkerState, inference: InferenceRequest, model: ServedModel, parsed: ParsedRequest, **options: Any
) -> Tensors:
    """Runs a request for tensors, whose image input may have come as files."""
    if parsed.images:
        return await ImageInference(state, inference, model, parsed, **options).run_as_rows(parsed.images)
    return await inference.infer(model, parsed, **options)
