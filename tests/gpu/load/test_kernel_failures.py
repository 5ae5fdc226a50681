"""Kernels that fail at load: the next candidate is taken, and at last the host."""

import pytest

from gpu.errors import DeviceError, RejectedModelError
from tests.devices import assert_matches_reference, network_of, session_of
from tests.onnx_models import Builder


def model():
    b = Builder()
    x = b.Relu(b.conv(b.input("N", 16, 4, 4), 16, 16, name="conv"))
    return b.model(b.MaxPool(x, kernel_shape=[2, 2], name="pool"))


def algorithms(device, **options):
    return {step.name: step.choice for step in assert_matches_reference(device, model(), **options)}


@pytest.fixture(params=["compile", "launch"])
def spoil(request, device, monkeypatch):
    """Makes the kernels that a function picks fail, at one stage or the other."""
    with device.stream() as stream:
        streams = type(stream)
    prepare, bind = device.prepare, streams.bind_launch

    def spoil(is_bad):
        def failing_prepare(kernels, *rest):
            return prepare(kernels, *rest) | {k: ("uncompilable", "spoilt") for k in kernels if is_bad(k)}

        def failing_bind(self, launch, addresses):
            if is_bad(launch.kernel):
                raise DeviceError("spoilt")
            return bind(self, launch, addresses)

        if request.param == "compile":
            monkeypatch.setattr(device, "prepare", failing_prepare)
        else:
            monkeypatch.setattr(streams, "bind_launch", failing_bind)

    return spoil


def test_a_convolution_takes_its_next_candidate(device, spoil, caplog):
    first = algorithms(device, deny=("eng*",))["conv"]
    spoil(lambda kernel: kernel == first.launch.kernel)
    second = algorithms(device, deny=("eng*",))["conv"]
    assert (second.provider, second.algorithm != first.algorithm) == ("triton", True)
    assert f"{first.algorithm} failed: spoilt. It takes the next candidate" in caplog.text


def test_a_step_with_no_candidate_left_runs_on_the_host_with_the_reason(device, spoil, caplog):
    spoil(lambda kernel: kernel.function == ".pool.pool")
    [pool] = [step for step in assert_matches_reference(device, model()) if step.runs_on_host]
    assert (pool.name, "spoilt" in pool.problem.reason) == ("pool", True)
    assert "It runs on the host" in caplog.text


def test_a_model_with_no_working_kernel_is_rejected(device, spoil):
    spoil(lambda kernel: True)
    with pytest.raises(RejectedModelError, match="spoilt"), session_of(device, network_of(model())):
        pass
