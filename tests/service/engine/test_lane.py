"""A lane over a real device and real shared memory, without the processes around it."""

import itertools
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from gpu.runtime import finite
from service.engine.batcher import Limits
from service.engine.lane import Lane
from service.engine.launcher import create_shared_memory
from service.engine.messages import BatchRan, Infer, ShapePlanned
from service.engine.runners import GpuRunner
from service.engine.shared_memory import SharedMemory, SharedTensor
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, reference, relative_error, skip_network


class Client:
    def __init__(self, lane, planner, memory, messages):
        self.lane, self.planner, self._memory, self._messages = lane, planner, memory, messages
        self._ids, self.planned, self.batches = itertools.count(), [], []

    def send(self, x):
        tensor = SharedTensor(x.dtype.name, x.shape, (index := next(self._ids)) << 16, x.nbytes)
        self._memory.view(tensor)[...] = x
        self.lane.submit(Infer(index, "model", len(x), {"x": tensor}, {"y": None}))

    def replies(self, count):
        found = []
        while len(found) < count:
            message = self._messages.get(timeout=120)
            self.planned += [message] if isinstance(message, ShapePlanned) else []
            self.batches += [message] if isinstance(message, BatchRan) else []
            found += getattr(message, "replies", [])
        return found


@contextmanager
def client_of(device, model, shapes=(), delay=0, precision="tf32"):
    descriptor, messages = create_shared_memory(1), queue.Queue()
    memory = SharedMemory(descriptor)
    os.close(descriptor)
    with (
        session_of(device, network_of(model, [1, 2], shapes), precision) as session,
        ThreadPoolExecutor(1) as planner,
        closing(Lane(device, memory, messages.put)) as lane,
    ):
        lane.add("model", GpuRunner(session.residents["model"].cache, session.l2, planner), Limits(2, delay))
        yield Client(lane, planner, memory, messages)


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


def test_a_size_that_the_model_cannot_take_is_refused_and_the_lane_goes_on(client):
    client.send(image(3, 3, 2))
    [refused] = client.replies(1)
    assert refused.outcome == "invalid"
    assert "cannot take x [3, 3, 3, 2]: at the Concat node 'join'" in refused.message
    client.send(image(1, 2, 2))
    assert [reply.outcome for reply in client.replies(1)] == ["ok"]


def test_one_callers_bad_index_does_not_fail_the_other_in_its_batch(device):
    b = Builder()
    model = b.model(b.Relu(b.Gather(b.normal(5, 3), b.input("N", 8, dtype="int64")), name="y"))
    with client_of(device, model, delay=60) as client:
        client.send(np.full((1, 8), 99))
        client.send(good := np.full((1, 8), 4))
        bad, fine = client.replies(2)
    assert (bad.outcome, fine.outcome, client.batches[0].rows) == ("invalid", "ok", 2)
    np.testing.assert_array_equal(fine.outputs["y"], reference(model, {"x": good})["y"])


@pytest.mark.parametrize("least_bytes", [0, finite.LEAST_BYTES], ids=["on the device", "on the host"])
def test_non_finite_outputs_are_counted_only_where_the_inputs_were_finite(
    device, caplog, monkeypatch, least_bytes
):
    monkeypatch.setattr(finite, "LEAST_BYTES", least_bytes)
    b = Builder()
    model = b.model(b.Conv(b.input("N", 8, 1, 2), np.ones((8, 8, 1, 1)), name="y"))
    with client_of(device, model, precision="fp16") as client:
        for value in (1, np.nan, 6e4):
            client.send(np.full((1, 8, 1, 2), value, "float32"))
            client.replies(1)
    assert [batch.non_finite for batch in client.batches] == [0, 0, 1]
    assert "NaN or infinity" in caplog.text
