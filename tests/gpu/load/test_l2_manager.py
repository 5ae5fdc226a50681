"""What the manager asks of a device, and when. test_l2_pinning.py shows what a GPU makes of it."""

from dataclasses import replace

import pytest

from gpu.device.interpreter import InterpreterDevice
from gpu.kernels.precision import Precision
from gpu.load.l2_pinning import manager
from gpu.load.memory_limit import requirements_of
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.budget import PAGE_BYTES, footprint
from gpu.plan.l2.policy import L2Facts
from gpu.plan.planner import ModelRequest
from tests.devices import network_of, plan_of
from tests.gpu.load.test_l2_pinning import with_gains
from tests.onnx_models import Builder

DEFAULT_BYTES = 1 << 16


class DeviceWithSetAside(InterpreterDevice):
    l2 = L2Facts((9, 0), 1 << 18, 1 << 17, DEFAULT_BYTES, 1 << 20)
    set_aside_bytes, others = DEFAULT_BYTES, 0

    def resize_set_aside(self, nbytes):
        self.set_aside_bytes = -(-nbytes // 4096) * 4096
        return self.set_aside_bytes

    def other_processes(self):
        return self.others


@pytest.fixture
def request_of_one_page(monkeypatch):
    with_gains(monkeypatch, {1: 10})
    b = Builder()
    return ModelRequest("a", network_of(b.model(b.conv(b.input("N", 8, 1, 1), 8, 8, 1))), Precision.FP32)


def run_a_batch(session, name):
    instance = session.instances[name]
    with instance.model.resident(), session.device.lock:
        session.l2.before(instance, instance.program_for(1))
        session.l2.after()


@pytest.mark.parametrize(
    ("mode", "reasons"), [("auto", ["shared_gpu", "measured_gain"]), ("on", ["forced"] * 2)]
)
def test_only_auto_lets_go_for_as_long_as_another_process_is_there(request_of_one_page, mode, reasons):
    with open_session(
        device := DeviceWithSetAside(), [request_of_one_page], Options(l2_mode=mode)
    ) as session:
        assert not session.l2.follow_sharing()
        for device.others, reason in zip((1, 0), reasons, strict=True):
            assert session.l2.follow_sharing() == (mode == "auto")
            run_a_batch(session, "a")
            policy = session.plan("a").l2
            assert (policy.reason, policy.active) == (reason, device.set_aside_bytes != DEFAULT_BYTES)


def test_paged_models_of_high_priority_are_pinned_and_primed_only_while_resident(
    request_of_one_page, monkeypatch
):
    monkeypatch.setattr(manager, "_PRIMED_SECONDS", 0)
    requests = [
        replace(request_of_one_page, name=name, pages_weights=True, l2_priority=int(name == "b"))
        for name in "abcd"
    ]
    plans = [replace(plan_of(each.network, "fp32"), request=each) for each in requests]
    options = Options(
        l2_mode="on", memory_limit=footprint(requirements_of(plans)).total_bytes - 2 * PAGE_BYTES
    )
    with open_session(DeviceWithSetAside(), requests, options) as session:
        assert [share.model for share in session.l2.policy.scheme.shares] == ["b"]
        primed, weights = [], session.instances["b"].model.paged
        [(_, primer)] = session.l2._primers
        monkeypatch.setattr(type(primer), "replay", lambda graph: primed.append(weights.is_resident))
        counts = [run_a_batch(session, name) or len(primed) for name in "acdb"]
        assert (counts, all(primed)) == ([1, 1, 1, 2], True)
