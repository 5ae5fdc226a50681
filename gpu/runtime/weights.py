"""Uploading a model's weights."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from gpu.device.interface import Device
from gpu.plan.weight_arena import WeightArena

_PACKING_THREADS = 4
_MIN_PARALLEL_BYTES = 1 << 20


@contextmanager
def upload_weights(device: Device, arena: WeightArena) -> Iterator[int]:
    """Packs an arena's weights into device memory that lasts until exit, and gives its address."""
    with device.memory(arena.nbytes) as address:
        with device.stream() as stream, ThreadPoolExecutor(_PACKING_THREADS) as pool:
            apply = pool.map if arena.nbytes > _MIN_PARALLEL_BYTES else map
            packed = apply(lambda weight: weight.values(), arena.weights)
            for weight, values in zip(arena.weights, packed, strict=True):
                stream.write(address + arena.places[weight.key].offset, values)
            stream.synchronize()
        yield address
