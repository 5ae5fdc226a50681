"""Packing a model's weights, for the device or for page-locked memory on the host."""

import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from gpu.device.interface import Device
from gpu.graph.tensors import Array
from gpu.plan.weight_arena import WeightArena

_PACKING_THREADS = 4
_MIN_PARALLEL_BYTES = 1 << 20


@contextmanager
def upload_weights(device: Device, arena: WeightArena) -> Iterator[int]:
    """Packs an arena's weights into device memory that lasts until exit, and gives its address."""
    with device.memory(arena.nbytes) as address:
        with device.stream() as stream:
            for offset, values in _packed(arena):
                stream.write(address + offset, values)
            stream.synchronize()
        yield address


@contextmanager
def page_locked_weights(device: Device, arena: WeightArena) -> Iterator[Array]:
    """Packs an arena's weights into bytes on the host, which are page-locked until exit."""
    pages = np.frombuffer(mmap.mmap(-1, max(1, arena.nbytes)), np.uint8)
    for offset, values in _packed(arena):
        pages[offset : offset + values.nbytes] = values.reshape(-1).view(np.uint8)
    with device.page_locked(pages):
        yield pages


def _packed(arena: WeightArena) -> Iterator[tuple[int, Array]]:
    with ThreadPoolExecutor(_PACKING_THREADS) as pool:
        apply = pool.map if arena.nbytes > _MIN_PARALLEL_BYTES else map
        packed = apply(lambda weight: weight.values(), arena.weights)
        for weight, values in zip(arena.weights, packed, strict=True):
            yield arena.places[weight.key].offset, values
