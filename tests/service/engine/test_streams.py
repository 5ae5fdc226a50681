import queue
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from gpu.device.streams import Event
from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest
from service.engine.streams import BatchTraits, StreamChooser
from tests.devices import network_of
from tests.onnx_models import Builder, reference, relative_error
from tests.service.engine.harness import scheduled

A, B = BatchTraits(0, 4, streams=2), BatchTraits(1, 4, streams=2)
LONG = A._replace(is_long=True)


@pytest.mark.parametrize(
    ("queues", "offered", "streams"),
    [
        ([[], []], [A], [1]),
        ([[], []], [A._replace(streams=1)], [0]),
        ([[], [A]], [A], [0]),
        ([[], [LONG]], [LONG], [1]),
        ([[], [LONG, LONG]], [LONG, B], [None, 0]),
        ([[A], [B]], [B], [1]),
        ([[A], [A]], [B, A], [None, None]),
        ([[A], []], [B._replace(streams=1), A], [None, 1]),
        ([[A]], [B], [0]),
        ([[A]], [A._replace(rows=1)], [None]),
        ([[A]], [A._replace(rows=1, is_full=True)], [0]),
        ([[A._replace(overlaps=False)]], [A], [None]),
        ([[A], []], [B._replace(isolated=True), A], [None, None]),
        ([[A._replace(isolated=True)], []], [B], [None]),
    ],
)
def test_a_batch_goes_where_it_keeps_no_other_model_waiting(queues, offered, streams):
    chooser = StreamChooser(queues)
    assert [chooser.stream if chooser.accepts(batch) else None for batch in offered] == streams


def convolution(seed, streams=2):
    b = Builder(seed=seed)
    model = b.model(b.conv(b.input("N", 8, "H", 2), 8, 8, 1, name="y"))
    network = network_of(model, [1, 2], [((1, 8, 2, 2),)])
    return model, ModelRequest(f"model{seed}", network, Precision.FP32, streams=streams)


def noise(seed, rows=1, height=2):
    return np.random.default_rng(seed).standard_normal((rows, 8, height, 2), "float32")


class LateEvent(Event):
    def __init__(self, real):
        self.real, self.allowed = real, threading.Event()

    def synchronize(self):
        assert self.allowed.wait(60)
        self.real.synchronize()

    def query(self):
        return self.allowed.is_set() and self.real.query()


class Stepper:
    """Makes each batch last until the test lets it finish."""

    def __init__(self):
        self.events = queue.Queue()

    def __call__(self, executor):
        launch = executor.launch

        def launch_late(*arguments):
            pending = launch(*arguments)
            self.events.put(event := LateEvent(pending.finished))
            return replace(pending, finished=event)

        executor.launch = launch_late
        return executor

    def next_batch(self):
        return self.events.get(timeout=60).allowed


def test_every_stream_gives_each_model_and_shape_its_own_answer(device):
    models, requests = zip(*(convolution(seed, streams=3) for seed in range(2)), strict=True)
    inputs = [noise(n, rows=1 + n % 5, height=2 + (n % 7 == 0)) for n in range(20)]
    with scheduled(device, requests) as client:
        with device.lock:
            outputs = [client.send(x, x.shape, model=n % 2) for n, x in enumerate(inputs)]
        assert {reply.outcome for reply in client.replies(len(inputs))} == {"ok"}
        contexts = {
            loaded.context.activations
            for each in client.session.instances["model0"].copies
            for loaded in each.values()
        }
        assert len(contexts | {client.session.context.activations}) == client.session.memory.streams == 3
    for n, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
        assert relative_error(y, reference(models[n % 2], {"x": x})["y"]) < 1e-5


def test_a_model_is_answered_while_anothers_batches_still_run(device):
    with scheduled(device, [convolution(0)[1], convolution(1)[1]], wrap=(stepper := Stepper())) as client:
        client.send(noise(0, rows=4))
        long_batches = [stepper.next_batch(), stepper.next_batch()]
        stuck_since = client.heartbeat[0]
        client.send(noise(1), model=1)
        stepper.next_batch().set()
        assert [reply.id for reply in client.replies(1)] == [1]
        assert client.heartbeat[0] == stuck_since
        for batch in long_batches:
            batch.set()
        assert [reply.id for reply in client.replies(1)] == [0]


def test_a_request_on_two_streams_is_answered_in_order_once_both_have_finished(device):
    model, request = convolution(0)
    with scheduled(device, [request], wrap=(stepper := Stepper())) as client:
        client.send(x := noise(0, rows=3))
        first, second = stepper.next_batch(), stepper.next_batch()
        second.set()
        time.sleep(0.05)
        first.set()
        assert relative_error(client.replies(1)[0].outputs["y"], reference(model, {"x": x})["y"]) < 1e-5
