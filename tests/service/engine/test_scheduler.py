import threading

import numpy as np
import pytest

from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest
from gpu.runtime import finite
from gpu.runtime import model as loaded_model
from service.ipc import counters
from service.ipc.engine_messages import ShapesReleased
from tests.devices import network_of
from tests.onnx_models import Builder, reference, relative_error, skip_network
from tests.service.engine.harness import scheduled


def client_of(device, model, shapes=(), precision="tf32", **options):
    request = ModelRequest("model", network_of(model, [1, 2], shapes), Precision(precision))
    return scheduled(device, [request], **options)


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
    assert (bad.outcome, fine.outcome, counters.BATCH_SIZE.count(client.counts[0])) == ("invalid", "ok", 1)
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
            assert client.counts[0][counters.NON_FINITE] == count
    assert "NaN or infinity" in caplog.text


def test_a_large_later_shape_gives_its_memory_back_once_idle_and_a_small_one_stays(device, monkeypatch):
    monkeypatch.setattr(loaded_model, "_LARGE_BYTES", 4096)
    b = Builder()
    model = b.model(b.Relu(b.input("N", 1, "H", "W"), name="y"))
    with client_of(device, model, [((1, 1, 1, 1),)], idle_shape_seconds=0.2) as client:
        arena = client.session.context.activation_arena
        before = arena.nbytes
        for side in (2, 90, 90):
            client.send(x := np.random.default_rng(side).random((1, 1, side, side), "float32"))
            assert relative_error(client.replies(1)[0].outputs["y"], reference(model, {"x": x})["y"]) < 1e-5
            if side == 90:
                grown = client.planned[-1].memory.activation_bytes
                while not isinstance(released := client.reports.get(timeout=60), ShapesReleased):
                    pass
                assert released.shapes == [(x.shape,)]
                assert released.memory.activation_bytes < 4096 < grown
                assert arena.nbytes <= before + 4096
        assert client.session.instances["model"].find(((1, 1, 2, 2),))
