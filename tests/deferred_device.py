"""The interpreter with streams that put their work off until something waits for it.

A missing wait then gives a wrong result every time, where a GPU would give one only now and then.
"""

import random
import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial

from gpu.device.interpreter import InterpreterDevice, InterpreterStream
from gpu.device.streams import Event


class DeferredDevice(InterpreterDevice):
    """As on a GPU, freeing memory or shrinking an arena waits for every stream, and an eviction does not."""

    def __init__(self):
        super().__init__()
        self.running, self.luck, self._streams = threading.RLock(), random.Random(0), []

    def stream(self):
        self._streams.append(stream := DeferredStream(self))
        return nullcontext(stream)

    def synchronize(self):
        for stream in self._streams:
            stream.synchronize()

    @contextmanager
    def page_locked(self, host):
        try:
            yield
        finally:
            self.synchronize()

    def _free(self, address):
        self.synchronize()
        super()._free(address)

    @contextmanager
    def _reserve(self):
        with super()._reserve() as arena:
            shrink = arena.shrink

            def shrink_when_idle(nbytes):
                self.synchronize()
                shrink(nbytes)

            arena.shrink = shrink_when_idle
            yield arena


class DeferredStream(InterpreterStream):
    def __init__(self, device):
        self.device, self.queue, self.queued, self.done = device, deque(), 0, 0

    def put(self, call, *arguments):
        with self.device.running:
            self.queue.append(partial(call, *arguments))
            self.queued += 1

    def run_until(self, count):
        with self.device.running:
            while self.done < count:
                self.queue.popleft()()
                self.done += 1

    def write(self, address, array):
        self.put(super().write, address, array.copy())

    def read(self, address, array):
        self.put(super().read, address, array)

    def copy(self, copies):
        self.put(super().copy, list(copies))

    def fill(self, address, byte, nbytes):
        self.put(super().fill, address, byte, nbytes)

    def bind_launch(self, launch, addresses):
        return partial(self.put, super().bind_launch(launch, addresses))

    def synchronize(self):
        self.run_until(self.queued)

    def record_event(self):
        return DeferredEvent(self, self.queued)

    def wait_event(self, event):
        self.put(event.synchronize)


class DeferredEvent(Event):
    def __init__(self, stream, count):
        self._stream, self._count = stream, count

    def synchronize(self):
        self._stream.run_until(self._count)

    def query(self):
        """Each look may let the stream do one more call."""
        stream = self._stream
        stream.run_until(min(self._count, stream.done + stream.device.luck.randrange(2)))
        return stream.done >= self._count
