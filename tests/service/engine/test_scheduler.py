"""A scheduler over a real device and real shared memory, without the processes around it."""

import itertools
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from gpu.runtime import finite
from gpu.runtime.executor import open_executor
from service.engine.batcher import BatchLimits
from service.engine.runners import GpuRunner
from service.engine.scheduler import ScheduledModel, Scheduler, ThreadInbox
from service.ipc import counters
from service.ipc.engine_messages import ShapePlanned
from service.ipc.memory import SharedMemory, SharedTensor
from service.ipc.view import ModelKey
from service.ipc.wire import Infer
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, reference, relative_error, skip_network

_PLACE_BYTES = 1 << 20


class Client:
    def __init__(self, device, memory, planner):
        self.planner, self.counts, self._memory = planner, np.zeros(128), memory
        self._ids, self._replies, self._reports = itertools.count(), queue.Queue(), []
        self.scheduler = Scheduler(
            device,
            memory,
            np.zeros(1).data,
            np.zeros(6).data,
            self._receive,
            self._reports.append,
            ThreadInbox(),
        )

    @property
    def planned(self):
        return [report for report in self._reports if isinstance(report, ShapePlanned)]

    def send(self, x, output_shape=None):
        """With a shape, the output has a place in shared memory, and this returns it."""
        start = (index := next(self._ids)) * _PLACE_BYTES
        tensor = SharedTensor(x.dtype.name, x.shape, start, x.nbytes)
        self._memory.view(tensor)[...] = x
        y = output_shape and SharedTensor(
            "float32", output_shape, start + x.nbytes, 4 * np.prod(output_shape)
        )
        self.scheduler.submit(Infer(index, 0, len(x), {"x": tensor}, {"y": y}))
        return y and self._memory.view(y)

    def replies(self, count):
        return [self._replies.get(timeout=120) for _ in range(count)]

    def _receive(self, replies):
        for reply in replies:
            self._replies.put(reply)


@contextmanager
def client_of(device, model, shapes=(), delay=0, precision="tf32"):
    with os.fdopen(os.memfd_create("test"), "wb") as file:
        file.truncate(16 * _PLACE_BYTES)
        memory = SharedMemory(file.fileno())
    with (
        session_of(device, network_of(model, [1, 2], shapes), precision) as session,
        device.page_locked(memory.bytes),
        open_executor((instance := session.instances["model"]).context) as executor,
        ThreadPoolExecutor(1) as planner,
        closing((client := Client(device, memory, planner)).scheduler) as scheduler,
    ):
        runner = GpuRunner(instance, session.l2, executor, planner)
        scheduler.add(
            ScheduledModel(ModelKey("model", "1"), runner, client.counts.data), BatchLimits(2, delay)
        )
        yield client


def image(rows, height, width):
    return np.random.default_rng(width).standard_normal((rows, 3, height, width), "float32")


@pytest.fixture
def client(device):
    with client_of(device, skip_network(), [((1, 3, 2, 2),)]) as opened:
        yield opened


def test_a_planned_shape_is_answered_while_a_new_one_waits_for_the_planner(client):
    busy = threading.Event()
    client.planner.submit(busy.wait, 120)
    inputs = [image(1, 2, 4), image(1, 2, 2), image(1, 2, 4)]
    for x in inputs:
        client.send(x)
    replies = client.replies(1)
    busy.set()
    replies += client.replies(2)
    assert [reply.id for reply in replies] == [1, 0, 2]
    assert len(client.planned) == 1
    for reply in replies:
        assert (
            relative_error(reply.outputs["y"], reference(skip_network(), {"x": inputs[reply.id]})["y"]) < 5e-3
        )


def test_a_request_that_is_split_gets_all_its_rows_back_in_order(client):
    client.send(x := image(5, 2, 4))
    [reply] = client.replies(1)
    assert relative_error(reply.outputs["y"], reference(skip_network(), {"x": x})["y"]) < 5e-3
    assert [shape.program.batch for shape in client.planned] == [2, 1]


def test_a_size_that_the_model_cannot_take_is_refused_and_the_scheduler_goes_on(client):
    client.send(image(3, 3, 2))
    [refused] = client.replies(1)
    assert refused.outcome == "invalid"
    assert "cannot take x [3, 3, 3, 2]: at the Concat node 'join'" in refused.message
    client.send(image(1, 2, 2))
    assert [reply.outcome for reply in client.replies(1)] == ["ok"]


def test_batches_that_overlap_keep_their_own_inputs_and_outputs(device):
    b = Builder()
    model = b.model(b.conv(b.input("N", 8, 8, 8), 8, 8, 1, name="y"))
    inputs = [np.random.default_rng(n).standard_normal((1 + n % 5, 8, 8, 8), "float32") for n in range(12)]
    with client_of(device, model) as client:
        with device.lock:
            outputs = [client.send(x, x.shape) for x in inputs]
        assert [(reply.outcome, reply.outputs) for reply in client.replies(12)] == [("ok", {})] * 12
    for x, y in zip(inputs, outputs, strict=True):
        assert relative_error(y, reference(model, {"x": x})["y"]) < 5e-3


def test_one_callers_bad_index_does_not_fail_the_other_in_its_batch(device):
    b = Builder()
    model = b.model(b.Relu(b.Gather(b.normal(5, 3), b.input("N", 8, dtype="int64")), name="y"))
    with client_of(device, model, delay=60) as client:
        client.send(np.full((1, 8), 99))
        client.send(good := np.full((1, 8), 4))
        bad, fine = client.replies(2)
    assert (bad.outcome, fine.outcome, counters.BATCH_SIZE.count(client.counts)) == ("invalid", "ok", 1)
    np.testing.assert_array_equal(fine.outputs["y"], reference(model, {"x": good})["y"])


@pytest.mark.parametrize("min_bytes", [0, finite.MIN_SCANNED_BYTES], ids=["on the device", "on the host"])
def test_non_finite_outputs_are_counted_only_where_the_inputs_were_finite(
    device, caplog, monkeypatch, min_bytes
):
    monkeypatch.setattr(finite, "MIN_SCANNED_BYTES", min_bytes)
    b = Builder()
    model = b.model(b.Conv(b.input("N", 8, 1, 2), np.ones((8, 8, 1, 1)), name="y"))
    with client_of(device, model, precision="fp16") as client:
        for value, count in [(1, 0), (np.nan, 0), (6e4, 1)]:
            client.send(np.full((1, 8, 1, 2), value, "float32"))
            client.replies(1)
            assert client.counts[counters.NON_FINITE] == count
    assert "NaN or infinity" in caplog.text
