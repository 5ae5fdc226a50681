"""Opens what running requests needs beyond a session: page-locked memory, JPEG decoders and executors."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from gpu.errors import DeviceError, UserError
from gpu.graph.tensors import Array
from gpu.runtime.context import ExecutionContext
from gpu.runtime.executor import Executor, open_executor
from gpu.runtime.preprocessor import open_preprocessor
from service.config.settings import Settings

if TYPE_CHECKING:
    from gpu.device.cuda.device import CudaDevice

log = logging.getLogger(__name__)


def may_decode_jpegs(settings: Settings, request_memory: Array | None) -> bool:
    """Whether the GPU may decode, which needs `request_memory` to serve from. Under a memory limit, auto does
    not, since nvJPEG's allocations cannot be bounded."""
    if request_memory is None:
        return False
    return settings.jpeg_decoder == "gpu" or (settings.jpeg_decoder == "auto" and not settings.memory_limit)


@contextmanager
def open_executors(
    gpu: "CudaDevice", contexts: Sequence[ExecutionContext], settings: Settings, request_memory: Array | None
) -> Iterator[list[Executor]]:
    """An executor for each context. They take JPEGs only if there is `request_memory` to serve from."""
    with ExitStack() as stack:
        executors, decodes = [], may_decode_jpegs(settings, request_memory)
        if request_memory is not None:
            stack.enter_context(gpu.page_locked(request_memory))
        for context in contexts:
            preprocessor = None
            try:
                if decodes:
                    decoder = stack.enter_context(gpu.jpeg_decoder(context.upload_stream))
                    preprocessor = stack.enter_context(open_preprocessor(context, decoder))
            except DeviceError as error:
                if settings.jpeg_decoder == "gpu":
                    raise UserError(f"--jpeg-decoder is gpu, but {error}") from error
                log.info("JPEGs are decoded on the CPU: %s.", error)
                decodes = False
            executors.append(stack.enter_context(open_executor(context, preprocessor)))
        yield executors
