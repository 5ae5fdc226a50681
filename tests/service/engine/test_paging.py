"""Models that do not fit together. Evicted weights are NaN in the interpreter, and fault on a GPU."""

import random
import threading

import numpy as np
import pytest

from gpu.errors import ModelError, OutOfMemoryError
from gpu.kernels.precision import Precision
from gpu.load.memory_limit import requirements_of
from gpu.plan.budget import PAGE_BYTES, footprint
from gpu.plan.planner import ModelRequest, plan_model
from gpu.progress import silent
from gpu.providers.limits import Limits
from service.ipc import counters
from tests.devices import network_of
from tests.onnx_models import Builder, reference, relative_error
from tests.service.engine.harness import scheduled


class Models:
    """Some models of one page of weights each, and a limit that holds only a few of them."""

    def __init__(self, device, count, room, streams=1, build=None):
        self.files = [(build or self.convolution)(Builder(seed=seed)) for seed in range(count)]
        networks = (network_of(model, [1, 4], [((1, 8, 2, 2),)]) for model in self.files)
        self.requests = [
            ModelRequest(f"model{n}", network, Precision.FP32, streams=streams, pages_weights=True)
            for n, network in enumerate(networks)
        ]
        plans = [plan_model(request, device.target(Limits())) for request in self.requests]
        self.limit = footprint(requirements_of(plans)).total_bytes - (count - room) * PAGE_BYTES

    @staticmethod
    def convolution(b):
        return b.model(b.conv(b.input("N", 8, "H", "W"), 8, 8, 1, name="y"))

    def ask(self, client, models, size=2):
        """Sends a request to each of these models at once, and checks the answers."""
        inputs = [np.random.default_rng(n).random((1, 8, size, size), "float32") for n in range(len(models))]
        for model, x in zip(models, inputs, strict=True):
            client.send(x, model=model)
        replies = sorted(client.replies(len(models)), key=lambda reply: reply.id)
        for model, x, reply in zip(models, inputs, replies, strict=True):
            assert reply.outcome == "ok", reply.message
            assert relative_error(reply.outputs["y"], reference(self.files[model], {"x": x})["y"]) < 1e-5


def resident(client):
    return set(np.flatnonzero(client.counts[:, counters.RESIDENT]))


def page_ins(client):
    return [counters.PAGE_IN_SECONDS.count(row) for row in client.counts]


def test_the_least_recently_used_weights_make_room_and_come_back(device):
    models = Models(device, 4, room=2)
    with scheduled(device, models.requests, memory_limit=models.limit, check=True) as client:
        assert client.session.memory.total_bytes == models.limit
        assert resident(client) == {2, 3}
        for model, expected in [(0, {0, 3}), (3, {0, 3}), (1, {1, 3}), (0, {0, 1})]:
            models.ask(client, [model])
            assert resident(client) == expected
        assert page_ins(client)[:4] == [2, 1, 0, 0]


@pytest.mark.parametrize(("room", "streams", "l2_mode"), [(1, 1, "off"), (2, 2, "on"), (3, 3, "auto")])
def test_thrashing_gives_right_answers_in_larger_batches(device, room, streams, l2_mode):
    models, order = Models(device, 5, room, streams), random.Random(0)
    with scheduled(device, models.requests, memory_limit=models.limit, l2_mode=l2_mode) as client:
        for _ in range(2):
            models.ask(client, order.choices(range(5), weights=[8, 4, 2, 1, 1], k=40))
            assert len(resident(client)) <= room
        assert sum(page_ins(client)) <= sum(map(counters.BATCH_SIZE.count, client.counts)) < 60


def test_a_model_that_always_has_requests_lets_an_evicted_one_in(device):
    models, x = Models(device, 2, room=1), np.ones((1, 8, 2, 2), "float32")
    with scheduled(device, models.requests, memory_limit=models.limit) as client:
        for model in [1] * 20 + [0]:
            client.send(x, model=model)
        answered = 0
        while (answered := answered + 1) < 200 and client.replies(1)[0].id != 20:
            client.send(x, model=1)
        assert answered < 200
        client.replies(20)


def with_tables(b):
    """Each of its shapes has constants of its own."""
    x = b.conv(b.input("N", 8, "H", "W"), 8, 8, 1)
    return b.model(b.GlobalAveragePool(b.Resize(x, "", np.array([1.0, 1, 2, 2]), mode="linear"), name="y"))


def test_later_shapes_take_their_room_from_the_weights_of_models_that_wait_for_the_planner(device):
    models, busy = Models(device, 2, room=2, build=with_tables), threading.Event()
    with scheduled(device, models.requests, memory_limit=models.limit + (1 << 20)) as client:
        client.planner.submit(busy.wait, 0.5)
        models.ask(client, [0, 1], size=3)
        assert client.session.memory.fits
        assert len(resident(client)) == 1


def test_a_page_in_that_finds_the_device_full_fails_its_own_requests_and_is_tried_again(device, monkeypatch):
    models = Models(device, 2, room=1)

    def full():
        raise OutOfMemoryError("the GPU is full")

    with scheduled(device, models.requests, memory_limit=models.limit) as client:
        with monkeypatch.context() as patch:
            patch.setattr(client.session.instances["model0"].model.paged.range, "map", full)
            client.send(np.ones((1, 8, 2, 2), "float32"))
            [reply] = client.replies(1)
            assert (reply.outcome, reply.message) == (
                "unavailable",
                "the weights of model0 cannot be paged in: the GPU is full",
            )
            models.ask(client, [1])
        models.ask(client, [0])


def test_models_are_loaded_and_unloaded_beside_paged_ones_up_to_the_hosts_limit(device):
    models = Models(device, 4, room=1)
    limits = {"memory_limit": models.limit, "host_limit": 3 * PAGE_BYTES, "l2_mode": "on"}
    with scheduled(device, models.requests[:2], **limits) as client:
        added = client.session.add(models.requests[2:3], silent)
        with pytest.raises(ModelError, match=r"8 MiB of page-locked memory.* 6 MiB.*--host-weight-limit"):
            client.session.add(models.requests[3:], silent)
        models.ask(client, [0, 1])
        client.session.remove(added, silent)
        models.ask(client, [1, 0])
