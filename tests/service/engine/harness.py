"""A scheduler over a real device and real shared memory, without the processes around it."""

import itertools
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.progress import silent
from gpu.runtime.executor import open_executor
from gpu.runtime.preprocessor import kernels_for, open_preprocessor
from service.engine.batcher import BatchLimits
from service.engine.batches import ScheduledModel
from service.engine.inbox import ThreadInbox
from service.engine.runners import GpuRunner
from service.engine.scheduler import DeviceSchedule, Scheduler
from service.ipc.engine_messages import ShapePlanned
from service.ipc.memory import SharedMemory, SharedTensor
from service.ipc.view import ModelKey
from service.ipc.wire import Infer
from tests.service.tasks.test_jpeg import decoder_of

_PLACE_BYTES, _PLACES = 1 << 16, 256


class Client:
    """Models are numbered in the order of their requests, and `counts` has a row for each."""

    def __init__(self, device, session, memory, planner, schedule):
        self.session, self.planner, self.counts, self._memory = session, planner, np.zeros((8, 128)), memory
        self._ids, self._replies, self.reports = itertools.count(), queue.Queue(), queue.Queue()
        self.heartbeat = np.zeros(1)
        self.scheduler = Scheduler(
            device,
            memory,
            self.heartbeat.data,
            np.zeros(6).data,
            self._receive,
            self.reports.put,
            ThreadInbox(),
            schedule,
        )

    @property
    def planned(self):
        return [report for report in self.reports.queue if isinstance(report, ShapePlanned)]

    def send(self, x, output_shape=None, model=0):
        """With a shape, the output has a place in shared memory, and this returns it."""
        start = (index := next(self._ids)) % _PLACES * _PLACE_BYTES
        tensor = SharedTensor(x.dtype.name, x.shape, start, x.nbytes)
        self._memory.view(tensor)[...] = x
        y = output_shape and SharedTensor(
            "float32", output_shape, start + x.nbytes, 4 * np.prod(output_shape)
        )
        self.scheduler.submit(Infer(index, model, len(x), {"x": tensor}, {"y": y}))
        return y and self._memory.view(y)

    def send_jpeg(self, image):
        start = (index := next(self._ids)) % _PLACES * _PLACE_BYTES
        tensor = SharedTensor("float32", image.shape, start, image.jpeg.nbytes)
        self._memory.raw(tensor)[:] = image.jpeg
        self.scheduler.submit(Infer(index, 0, 1, {"x": tensor}, {"y": None}, image.crop, scan=image.scan))

    def replies(self, count):
        return [self._replies.get(timeout=120) for _ in range(count)]

    def _receive(self, replies):
        for reply in replies:
            self._replies.put(reply)


@contextmanager
def scheduled(
    device,
    requests,
    delay=0,
    idle_shape_seconds=600,
    wrap=lambda executor: executor,
    preprocessing=None,
    **options,
):
    """A client of these models. Each stream's executor is passed through `wrap`. With `preprocessing`, they
    take JPEGs."""
    with os.fdopen(os.memfd_create("test"), "wb") as file:
        file.truncate(_PLACES * _PLACE_BYTES)
        memory = SharedMemory(file.fileno())
    with ExitStack() as stack:
        options = Options(**{"l2_mode": "off", "check": False} | options)
        session = stack.enter_context(open_session(device, requests, options))
        stack.enter_context(device.page_locked(memory.bytes))
        executors = [wrap(stack.enter_context(open_executor(context))) for context in session.contexts]
        for executor, context in zip(executors, session.contexts, strict=True) if preprocessing else ():
            device.require(kernels_for(preprocessing), silent)
            decoder = stack.enter_context(decoder_of(device, context.upload_stream))
            executor.preprocessor = stack.enter_context(open_preprocessor(context, decoder))
        planner = stack.enter_context(ThreadPoolExecutor(1))
        schedule = DeviceSchedule(len(executors), session.context.reservations.pager, idle_shape_seconds)
        client = Client(device, session, memory, planner, schedule)
        stack.enter_context(closing(client.scheduler))
        for serial, request in enumerate(requests):
            runner = GpuRunner(session.instances[request.name], session.l2, executors, planner, preprocessing)
            model = ScheduledModel(ModelKey(request.name, "1", serial), runner, client.counts[serial].data)
            client.scheduler.add(model, BatchLimits(max(request.network.buckets), delay))
        yield client
