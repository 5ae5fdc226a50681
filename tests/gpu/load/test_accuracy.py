"""The check against ONNX Runtime at load."""

from dataclasses import replace

import numpy as np
import pytest

from gpu.errors import RejectedModelError
from gpu.graph.host import HostModel
from gpu.graph.probe import probe_shapes
from gpu.plan.report import plan_document
from gpu.runtime.loaded_program import LoadedProgram
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, mobile_network, reference, relative_error


def checked(device, model, sample=None, precision="fp16", **options):
    """The plan's document, and the true error on the probe."""
    network = network_of(model, [1, 2], sample=sample)
    with session_of(device, network, precision, check=True, **options) as session:
        actual = session.instances["model"].program_for(1).infer(network.probe.inputs)["y"]
        return plan_document(session.plan("model")), relative_error(
            actual, reference(model, network.probe.inputs)["y"]
        )


def amplifier(gain, bias=0.0):
    """Its middle is `gain` times as large as its ends."""
    b = Builder()
    x = b.Relu(b.Conv(b.input("N", 8, 2, 2), gain * b.normal(8, 8, 1, 1), np.full(8, bias), name="wide"))
    return b.model(b.Conv(x, b.normal(8, 8, 1, 1) / gain, name="y"))


def test_the_plan_has_the_error_that_was_measured(device):
    plan, error = checked(device, mobile_network())
    [check] = plan["precision_checks"]
    assert (plan["precision"], check["passed"], check["on_sample"]) == ("fp16", True, False)
    assert check["error"] == pytest.approx(error, rel=0.3)


@pytest.mark.parametrize(
    ("model", "cause"), [(amplifier(1e6), "off by inf"), (amplifier(1, 1e6), "'wide' are too large")]
)
def test_a_model_that_overflows_fp16_moves_to_tf32_and_says_so(device, caplog, model, cause):
    plan, error = checked(device, model)
    failed, passed = plan["precision_checks"]
    assert (failed["precision"], failed["passed"], failed["error"]) == ("fp16", False, None)
    assert (plan["precision"], passed["passed"]) == ("tf32", True)
    assert error < 5e-3
    assert cause in caplog.text
    assert "runs in tf32 instead" in caplog.text


def test_the_users_sample_finds_what_noise_does_not(device):
    model, sample = amplifier(1e3), {"x": np.full((1, 8, 2, 2), 255, "float32")}
    assert checked(device, model)[0]["precision"] == "fp16"
    plan, _ = checked(device, model, sample)
    assert (plan["precision"], plan["precision_checks"][0]["on_sample"]) == ("tf32", True)


def test_a_model_that_fails_in_every_precision_is_refused_with_the_layer(device):
    with pytest.raises(RejectedModelError, match=r"in fp32.*first at the Conv node 'wide'"):
        checked(device, amplifier(1), precision="tf32", tolerance=1e-12)


def test_tf32_that_fails_moves_to_fp32(device):
    b = Builder()
    plan, error = checked(
        device, b.model(b.conv(b.input("N", 64, 4, 4), 64, 64, name="y")), None, "tf32", tolerance=5e-6
    )
    assert [(check["precision"], check["passed"]) for check in plan["precision_checks"]] == [
        ("tf32", False),
        ("fp32", True),
    ]
    assert error < 5e-6


def test_every_named_shape_is_checked(device):
    """The sum overflows fp16 only at the larger one."""
    b = Builder()
    total = b.ReduceSum(b.Conv(b.input("N", 8, "H", "W"), np.full((8, 8, 1, 1), 500.0)), np.array([2, 3]))
    model, shapes = (
        b.model(b.Conv(total, b.normal(8, 8, 1, 1) / 100, name="y")),
        [((1, 8, 2, 2),), ((1, 8, 8, 8),)],
    )
    network = network_of(model, [1], shapes)
    others = probe_shapes(HostModel(model), network.signature, shapes[1:])
    with session_of(device, replace(network, other_probes=tuple(others)), "fp16", check=True) as session:
        failed, passed = session.plan("model").checks
    assert ("1x8x8x8" in failed.detail, passed.precision) == (True, "tf32")


def test_a_kernel_that_is_wrong_only_in_the_last_row_is_found(device, monkeypatch):
    infer = LoadedProgram.infer

    def spoilt(self, inputs, rows=None):
        outputs = infer(self, inputs, rows)
        next(iter(outputs.values()))[3:] = 0
        return outputs

    monkeypatch.setattr(LoadedProgram, "infer", spoilt)
    with (
        pytest.raises(RejectedModelError, match="in the last row of 4x8x2x2"),
        session_of(device, network_of(amplifier(1), [1, 4]), check=True),
    ):
        pass


def test_near_ties_that_rounding_decides_do_not_fail_a_model(device):
    b = Builder()
    x = b.input("N", 8, 4, 4)
    scores = b.Flatten(b.Conv(x, b.normal(8, 8, 1, 1) / 1e4, np.ones(8)))
    best = b.TopK(scores, np.array([9]), outputs=2)[1]
    plan, error = checked(device, b.model(b.GatherElements(b.Flatten(x), best, axis=1, name="y")))
    [check] = plan["precision_checks"]
    assert (check["precision"], check["passed"], error > 0.1) == ("fp16", True, True)


def test_a_mobile_nets_thin_layers_lose_nothing_to_tf32(device):
    b = Builder()
    x = b.Conv(b.conv(b.input("N", 3, 5, 5), 3, 24), b.normal(24, 1, 3, 3), group=24)
    plan, error = checked(
        device, b.model(b.Conv(x, b.normal(8, 24, 1, 1), 9 * b.normal(8), name="y")), precision="tf32"
    )
    assert error < 1e-5
    assert "tf32x3" in [step["math"] for step in plan["programs"][0]["steps"]]
