"""Widening only the layers that make a model fail its check."""

import numpy as np
import pytest

from gpu.load import layer_precision
from gpu.plan.report import plan_document
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, reference, relative_error


def with_one_sensitive_layer():
    """The layer "difference" subtracts channels that are nearly equal, and so magnifies their rounding."""
    b = Builder()
    x = b.input("N", 16, 4, 4)
    for index in range(4):
        x = b.Relu(b.conv(x, 16, 16, name=f"before{index}"))
    x = b.Conv(x, b.normal(16, 16, 1, 1) / 4, np.full(16, 512.0), name="offset")
    x = b.Conv(x, (np.eye(16) - np.roll(np.eye(16), 1, 0))[..., None, None], name="difference")
    for index in range(4):
        x = b.conv(b.Relu(x), 16, 16, name=f"after{index}")
    return b.model(b.Identity(x, name="y"))


def with_one_overflow():
    b = Builder()
    x = b.input("N", 16, 4, 4)
    for index in range(3):
        x = b.Relu(b.conv(x, 16, 16, name=f"before{index}"))
    x = b.Conv(
        b.Relu(b.Conv(x, 1e6 * b.normal(16, 16, 1, 1), name="up")), b.normal(16, 16, 1, 1) / 1e6, name="down"
    )
    return b.model(b.conv(b.Relu(x), 16, 16, name="y"))


def loaded(device, model, **options):
    network = network_of(model, [1, 2])
    with session_of(device, network, "fp16", check=True, **options) as session:
        actual = session.instances["model"].program_for(1).infer(network.probe.inputs)["y"]
        return plan_document(session.plan("model")), relative_error(
            actual, reference(model, network.probe.inputs)["y"]
        )


@pytest.mark.parametrize(
    ("network", "widened"),
    [
        (with_one_sensitive_layer, {"offset": "fp32", "difference": "fp32"}),
        (with_one_overflow, {"up": "tf32", "down": "tf32"}),
    ],
)
def test_only_the_layers_that_cause_the_error_are_widened(device, caplog, network, widened):
    plan, error = loaded(device, network())
    maths = {step["name"]: step["math"] for step in plan["programs"][0]["steps"] if step["op"] == "Conv"}
    assert (plan["precision"], error < 1e-2) == ("fp16", True)
    assert {name for name, math in maths.items() if math != "fp16"} == widened.keys()
    assert plan["layer_precisions"] == {
        n: {"precision": p, "reason": "sensitive"} for n, p in widened.items()
    }
    assert "2 of its layers run in" in caplog.text


@pytest.mark.parametrize("frozen", [False, True])
def test_a_later_load_takes_the_layers_from_the_store(interpreter, tmp_path, monkeypatch, frozen):
    first, _ = loaded(interpreter, with_one_sensitive_layer(), store=tmp_path)
    monkeypatch.delattr(layer_precision, "_attempts")
    second, _ = loaded(interpreter, with_one_sensitive_layer(), store=tmp_path, frozen=frozen)
    assert (second["layer_precisions"], second["programs"]) == (first["layer_precisions"], first["programs"])
    assert [len(plan["precision_checks"]) for plan in (first, second)] == [2, 1]


def test_a_frozen_store_with_no_such_record_widens_the_whole_model_as_it_did_when_it_was_tuned(
    interpreter, tmp_path
):
    plan, _ = loaded(interpreter, with_one_overflow(), store=tmp_path, frozen=True)
    assert (plan["precision"], plan["layer_precisions"]) == ("tf32", {})
